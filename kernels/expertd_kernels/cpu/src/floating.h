// Products of float32 rows with weights in float32, float16, bfloat16 or FP8.
#pragma once

#include "panel.h"
#include "scales.h"

namespace expertd {
namespace {

constexpr int kStep = 2 * kLanes;  // columns of x in one turn of the inner loop
constexpr int kFloat8Unit = 16;    // columns that share one of FP8's widened scales

// A packed row holds each step's even columns, then its odd ones, and is padded with zeros. The
// spare cache line keeps the rows of a tile out of each other's cache sets.
constexpr int64_t packed_stride(int64_t width) { return round_up(width, kStep) + 16; }

inline void pack(const float* row, int64_t width, float* packed) {
  for (int64_t k = 0; k < width; k += kStep) {
    const Floats a = load_some(row + k, width - k), b = load_some(row + k + kLanes, width - k - kLanes);
    store(packed + k, even(a, b));
    store(packed + k + kLanes, odd(a, b));
  }
}

// The scales of the even columns of the step that starts at column k, which are those of its odd ones too.
EXPERTD_INLINE Floats step_scales(const float* scales, int64_t k) {
  const float* own = scales + k / kFloat8Unit;
#ifdef __AVX512F__
  return _mm512_mask_blend_ps(0xff00, splat(own[0]), splat(own[1]));
#else
  return splat(own[0]);
#endif
}

template <Format F, int Rows, int Cols, bool Odd>
EXPERTD_INLINE void half_step(const char* const* w, int64_t offset, const float* const* scales, const float* const* x, int64_t k,
                              Floats (&acc)[Rows * Cols]) {
  Floats weights[Cols];
  EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) {
    if constexpr (traits(F).scales_apart) weights[c] = small_float8<Odd>(w[c] + offset) * step_scales(scales[c], k);
    else weights[c] = widen_alternate<F, Odd>(w[c] + offset);
  }
  EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
    const Floats v = load(x[r] + k + Odd * kLanes);
    EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) {
      acc[r * Cols + c] = fma(weights[c], v, acc[r * Cols + c]);
    }
  }
  // Without this the compiler keeps the stored words for the other half, and spills accumulators.
  asm volatile("" ::: "memory");
}

// sums[r * Cols + c] = x[r] . w[c]. What lies `ahead` bytes after each weight is prefetched.
template <Format F, int Rows, int Cols>
EXPERTD_INLINE void float_tile(const char* const* w, const float* const* scales, const float* const* x, int64_t width, int64_t ahead,
                               float* sums) {
  constexpr int64_t size = bytes_of(F);
  Floats acc[Rows * Cols];
  EXPERTD_UNROLL for (int i = 0; i < Rows * Cols; ++i) acc[i] = Floats{};

  // A last partial step goes first, from a padded copy, so that no call interrupts the registers.
  const int64_t whole = width / kStep * kStep;
  if (whole < width) {
    char tails[Cols][kStep * size] = {};
    const char* tail[Cols];
    EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) {
      tail[c] = static_cast<char*>(std::memcpy(tails[c], w[c] + whole * size, (width - whole) * size));
    }
    half_step<F, Rows, Cols, false>(tail, 0, scales, x, whole, acc);
    half_step<F, Rows, Cols, true>(tail, 0, scales, x, whole, acc);
  }
  for (int64_t k = 0; k < whole; k += kStep) {
    EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) __builtin_prefetch(w[c] + k * size + ahead);
    half_step<F, Rows, Cols, false>(w, k * size, scales, x, k, acc);
    half_step<F, Rows, Cols, true>(w, k * size, scales, x, k, acc);
  }
  sum_each(acc, sums);
}

// Points each row of an FP8 chunk at its widened scales, which include the factor that `small_float8` leaves out.
void widen_float8_scales(const Matrix& w, const float** of_row) {
  const int64_t stride = expanded_size(w.cols, kFloat8Unit);
  float* scales = scratch(Scratch::scales, w.rows * stride) - stride;
  for (int64_t row = 0; row < w.rows; ++row) {
    if (row == 0 || block_row(w, row) != block_row(w, row - 1)) expand_scales(w, row, kFloat8Unit, kFloat8Factor, scales += stride);
    of_row[row] = scales;
  }
}

// A chunk of at most kChunk rows, in float32.
template <Format F>
void widen_floats(const Matrix& w, float* out) {
  constexpr int64_t size = bytes_of(F);
  const float* scales[kChunk];
  if constexpr (traits(F).scales_apart) widen_float8_scales(w, scales);
  for (int64_t row = 0; row < w.rows; ++row, out += w.cols) {
    const char* stored = w.data + row * w.cols * size;
    const auto widened = [&](const char* from, int64_t k) {
      if constexpr (traits(F).scales_apart) return widen<F>(from) * (1 / kFloat8Factor) * scales[row][k / kFloat8Unit];
      else return widen<F>(from);
    };
    int64_t k = 0;
    for (; k + kLanes <= w.cols; k += kLanes) store(out + k, widened(stored + k * size, k));
    if (k == w.cols) continue;
    char tail[kLanes * size] = {};
    std::memcpy(tail, stored + k * size, (w.cols - k) * size);
    store_some(out + k, widened(tail, k), w.cols - k);
  }
}

}  // namespace
}  // namespace expertd
