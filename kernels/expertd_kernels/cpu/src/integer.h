// Integer dot products with int8 and int4 matrices, whose layout `integers.py` describes.
//
// A span of 512 columns has 16 groups, and a group is what one 32-bit lane sees of the span. So a lane sums
// its whole group in integers, exactly, and one multiplication scales a vector of groups. Rows of x are
// quantised in the same groups: to 16 bits for int8, which costs nothing more, and to 8 for int4.
#pragma once

#include "simd.h"

namespace expertd {
namespace {

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Pairs __attribute__((vector_size(4 * kLanes)));

// Each lane gets the sum of its two products of 16 bits.
EXPERTD_INLINE Ints dot_shorts(Shorts a, Shorts b) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  return ((Ints)a >> 16) * ((Ints)b >> 16) + ((Ints)((Words)a << 16) >> 16) * ((Ints)((Words)b << 16) >> 16);
#endif
}

EXPERTD_INLINE Shorts low_bytes(Pairs bytes) { return (Shorts)(bytes << 8) >> 8; }
EXPERTD_INLINE Shorts high_bytes(Pairs bytes) { return (Shorts)bytes >> 8; }

// The same for unsigned bytes a and signed bytes b, which must be too small to overflow.
EXPERTD_INLINE Shorts dot_bytes(Pairs a, Pairs b) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
  return (Shorts)(a & 0xff) * low_bytes(b) + (Shorts)(a >> 8) * high_bytes(b);
#endif
}

// Running sums of a format's products. They are exact, so VNNI, which adds as it multiplies, changes no bit.
#ifdef __AVX512VNNI__
template <Format F>
struct Sums {
  Ints lanes;
  EXPERTD_INLINE void add(Pairs w, Pairs x) {
    if constexpr (F == Format::int8) lanes = (Ints)_mm512_dpwssd_epi32((__m512i)lanes, (__m512i)w, (__m512i)x);
    else lanes = (Ints)_mm512_dpbusd_epi32((__m512i)lanes, (__m512i)w, (__m512i)x);
  }
  EXPERTD_INLINE Ints whole() const { return lanes; }
};
#else
template <Format F>
struct Sums {
  Ints lanes;
  EXPERTD_INLINE void add(Pairs w, Pairs x) { lanes += dot_shorts((Shorts)w, (Shorts)x); }
  EXPERTD_INLINE Ints whole() const { return lanes; }
};

template <>
struct Sums<Format::int4> {
  Shorts lanes;  // 16 products of 15 by 127 fit
  EXPERTD_INLINE void add(Pairs w, Pairs x) { lanes += dot_bytes(w, x); }
  EXPERTD_INLINE Ints whole() const { return dot_shorts(lanes, Shorts{} + 1); }
};
#endif

// A span of a quantised row of x.
struct Span {
  float scales[kGroups];
  int32_t offsets[kGroups];  // what the weights' bias adds to each group's sum: int4's 8, or the 128 of int8's even columns
  union {
    int16_t wide[kSpan / kRun][2][kRun / 2];  // each run's even columns, then its odd ones
    int8_t narrow[kSpan / kRun][kRun];
  };
};

constexpr int64_t spans_stride(int64_t width) { return pieces(width, kSpan) * sizeof(Span) / sizeof(float); }

template <Format F>
void quantise_span(const float* __restrict x, Span& __restrict out) {
  constexpr float levels = F == Format::int8 ? 32767 : 127;
  int32_t sizes[kRun] = {}, sums[kRun] = {};  // compared as bits, so that a NaN wins, and spoils the scale
  for (int k = 0; k < kSpan; k += kRun) {
    for (int i = 0; i < kRun; ++i) {
      const int32_t size = load<int32_t>(x + k + i) & 0x7fffffff;
      sizes[i] = size > sizes[i] ? size : sizes[i];
    }
  }
  float peaks[kGroups], inverses[kRun];
  for (int g = 0; g < kGroups; ++g) {
    const int32_t *own = sizes + 4 * g, a = own[0] > own[1] ? own[0] : own[1], b = own[2] > own[3] ? own[2] : own[3];
    store(peaks + g, a > b ? a : b);
  }
  for (int g = 0; g < kGroups; ++g) {
    out.scales[g] = peaks[g] * (1 / levels);
    const float inverse = levels / (peaks[g] > 1e-30f ? peaks[g] : 1e-30f);
    for (int i = 0; i < 4; ++i) inverses[4 * g + i] = inverse;
  }
  for (int run = 0; run < kSpan / kRun; ++run) {
    int32_t q[kRun];
    for (int i = 0; i < kRun; ++i) {
      const float shifted = x[run * kRun + i] * inverses[i] + 0x1.8p23f;  // the nearest integer, in the low bits
      q[i] = static_cast<int16_t>(load<int32_t>(&shifted));
    }
    if constexpr (F == Format::int8) {
      for (int i = 0; i < kRun / 2; ++i) out.wide[run][0][i] = q[2 * i], out.wide[run][1][i] = q[2 * i + 1];
    } else {
      for (int i = 0; i < kRun; ++i) out.narrow[run][i] = q[i];
    }
    for (int i = 0; i < kRun; ++i) sums[i] += q[i];
  }
  for (int g = 0; g < kGroups; ++g) {
    const int32_t* own = sums + 4 * g;
    out.offsets[g] = F == Format::int8 ? 128 * (own[0] + own[2]) : 8 * (own[0] + own[1] + own[2] + own[3]);
  }
}

template <Format F>
void quantise_row(const float* row, int64_t width, float* out) {
  Span* spans = reinterpret_cast<Span*>(out);
  int64_t k = 0;
  for (; k + kSpan <= width; k += kSpan) quantise_span<F>(row + k, *spans++);
  if (k == width) return;
  float padded[kSpan] = {};
  std::memcpy(padded, row + k, (width - k) * sizeof(float));
  quantise_span<F>(padded, *spans);
}

// Adds one run's products. `at` is the byte of the run at which this vector's lanes start.
template <Format F, int Rows, int Cols, int Half>
EXPERTD_INLINE void integer_step(const char* const* w, int64_t offset, const Span* const* x, int64_t span, int run,
                                 int at, Sums<F> (&sums)[Rows * Cols]) {
  Pairs weights[Cols];
  EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) {
    const Pairs stored = load<Pairs>(w[c] + offset);
    if constexpr (F == Format::int8) weights[c] = (Pairs)(Half ? high_bytes(stored) : (Shorts)((stored & 0xff) ^ 0x80));
    else weights[c] = (Half ? stored >> 4 : stored) & 0x0f0f;
  }
  EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
    const Span& own = x[r][span];
    const Pairs v = F == Format::int8 ? load<Pairs>(own.wide[run][Half] + at / 2) : load<Pairs>(own.narrow[2 * run + Half] + at);
    EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) {
      Sums<F>& sum = sums[r * Cols + c];
      sum.add(weights[c], v);
      keep_in_register(sum.lanes);
    }
  }
  if constexpr (Rows > 2) asm volatile("" ::: "memory");  // as in `half_step`
}

// sums[r * Cols + c] = x[r] . w[c]
template <Format F, int Rows, int Cols>
EXPERTD_INLINE void integer_tile(const char* const* w, const float* const* rows, int64_t width, int64_t ahead,
                                 float* out) {
  constexpr int kRuns = kSpan / kRun / (F == Format::int4 ? 2 : 1);  // of stored bytes, in a span
  const int64_t values = integer_values(F, width), all_runs = values / kRun;
  const Span* x[Rows];
  EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) x[r] = reinterpret_cast<const Span*>(rows[r]);
  Floats acc[Rows * Cols];
  EXPERTD_UNROLL for (int i = 0; i < Rows * Cols; ++i) acc[i] = Floats{};

  for (int64_t span = 0; span * kRuns < all_runs; ++span) {
    const int runs = least(kRuns, all_runs - span * kRuns);
    for (int group = 0; group < kGroups; group += kLanes) {
      Sums<F> sums[Rows * Cols];
      EXPERTD_UNROLL for (int i = 0; i < Rows * Cols; ++i) sums[i] = Sums<F>{};
      int run = 0;
      do {
        const int64_t offset = (span * kRuns + run) * kRun + 4 * group;
        EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) __builtin_prefetch(w[c] + offset + ahead);
        integer_step<F, Rows, Cols, 0>(w, offset, x, span, run, 4 * group, sums);
        integer_step<F, Rows, Cols, 1>(w, offset, x, span, run, 4 * group, sums);
      } while (++run < runs);
      EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) {
        const char* scales = w[c] + values + 2 * (span * kGroups + group);
        __builtin_prefetch(scales + ahead);
        const Floats scale = widen<Format::bfloat16>(scales);
        EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
          const Ints whole = sums[r * Cols + c].whole() - load<Ints>(x[r][span].offsets + group);
          Floats& total = acc[r * Cols + c];
          total = fma(__builtin_convertvector(whole, Floats) * load(x[r][span].scales + group), scale, total);
        }
      }
    }
  }
  sum_each(acc, out);
}

template <Format F>
void widen_integers(const Matrix& w, int64_t row, float* out) {
  const char *stored = w.data + row * row_bytes(w), *scales = stored + integer_values(F, w.cols);
  for (int64_t k = 0; k < w.cols; ++k) {
    const uint32_t bits = uint32_t{load<uint16_t>(scales + 2 * (k / kSpan * kGroups + k % kRun / 4))} << 16;
    const int level = F == Format::int8 ? load<int8_t>(stored + k) : (stored[k / (2 * kRun) * kRun + k % kRun] >> k / kRun % 2 * 4 & 15) - 8;
    out[k] = level * load<float>(&bits);
  }
}

}  // namespace
}  // namespace expertd
