// Products of float32 rows with a stored matrix.
//
// Each output is one dot product: a fixed share of it in each lane, then `sum_each`. The tile that
// it falls in, and the thread, change nothing in that order. That is why a row gets the same bits
// alone and in any batch.
#pragma once

#include "integer.h"
#include "simd.h"

namespace expertd {
namespace {

constexpr int kStep = 2 * kLanes;        // columns of x in one turn of the inner loop
constexpr int kChunk = 16 * kTileCols;   // outputs of a row in one task
constexpr int kRowsPerTask = 16;         // for work that is linear in the row
constexpr int kPrefetchBytes = 1024;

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

void normalize(const float* row, int64_t width, Norm norm, float* out) {
  Floats squares = {};
  for (int64_t k = 0; k < width; k += kLanes) {
    const Floats v = load_some(row + k, width - k);
    squares = fma(v, v, squares);
  }
  const float scale = 1.f / sqrtf(sum(squares) / width + norm.eps);
  for (int64_t k = 0; k < width; ++k) out[k] = row[k] * scale * norm.weight[k];
}

// Rows of x, as products with matrices of one format read them.
struct Packed {
  const float* data;
  int64_t stride;

  const float* operator[](int64_t row) const { return data + row * stride; }
};

Packed pack_rows(Team& team, const float* x, int64_t rows, int64_t width, Norm norm, Format format) {
  const int64_t stride = is_integer(format) ? spans_stride(width) : packed_stride(width);
  float* packed = scratch(Scratch::packed, rows * stride);
  team.each(pieces(rows, kRowsPerTask), [&](int64_t task) {
    float* normed = scratch(Scratch::task, width);
    for (int64_t r = task * kRowsPerTask; r < least(rows, (task + 1) * kRowsPerTask); ++r) {
      if (norm.weight) normalize(x + r * width, width, norm, normed);
      const auto convert = format == Format::int8   ? quantise_row<Format::int8>
                           : format == Format::int4 ? quantise_row<Format::int4>
                                                    : pack;
      convert(norm.weight ? normed : x + r * width, width, packed + r * stride);
    }
  });
  return {packed, stride};
}

template <Format F, int Rows, bool Odd>
EXPERTD_INLINE void half_step(const char* const* w, int64_t offset, const float* const* x, int64_t k,
                              Floats (&acc)[Rows * kTileCols]) {
  Floats weights[kTileCols];
  EXPERTD_UNROLL for (int c = 0; c < kTileCols; ++c) weights[c] = widen_alternate<F, Odd>(w[c] + offset);
  EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
    const Floats v = load(x[r] + k + Odd * kLanes);
    EXPERTD_UNROLL for (int c = 0; c < kTileCols; ++c) {
      acc[r * kTileCols + c] = fma(weights[c], v, acc[r * kTileCols + c]);
    }
  }
  // Without this the compiler keeps the stored words for the other half, and spills accumulators.
  asm volatile("" ::: "memory");
}

// sums[r * kTileCols + c] = x[r] . w[c]. What lies `ahead` bytes after each weight is prefetched.
template <Format F, int Rows>
EXPERTD_INLINE void tile(const char* const* w, const float* const* x, int64_t width, int64_t ahead, float* sums) {
  constexpr int64_t size = bytes_of(F);
  Floats acc[Rows * kTileCols];
  EXPERTD_UNROLL for (int i = 0; i < Rows * kTileCols; ++i) acc[i] = Floats{};

  // A last partial step goes first, from a padded copy, so that no call interrupts the registers.
  const int64_t whole = width / kStep * kStep;
  if (whole < width) {
    char tails[kTileCols][kStep * size] = {};
    const char* tail[kTileCols];
    EXPERTD_UNROLL for (int c = 0; c < kTileCols; ++c) {
      tail[c] = static_cast<char*>(std::memcpy(tails[c], w[c] + whole * size, (width - whole) * size));
    }
    half_step<F, Rows, false>(tail, 0, x, whole, acc);
    half_step<F, Rows, true>(tail, 0, x, whole, acc);
  }
  for (int64_t k = 0; k < whole; k += kStep) {
    EXPERTD_UNROLL for (int c = 0; c < kTileCols; ++c) __builtin_prefetch(w[c] + k * size + ahead);
    half_step<F, Rows, false>(w, k * size, x, k, acc);
    half_step<F, Rows, true>(w, k * size, x, k, acc);
  }
  sum_each(acc, sums);
}

// Up to kTileRows packed rows.
struct RowTile {
  const float* rows[kTileRows];
  int64_t count;
};

// Calls body(first, tile) for `count` rows, in tiles of even height. row(i) is the i-th packed row.
template <class Row, class Body>
EXPERTD_INLINE void each_tile(int64_t count, const Row& row, const Body& body) {
  for (int64_t first = 0, tiles = pieces(count, kTileRows); tiles > 0; --tiles) {
    RowTile x;
    x.count = pieces(count - first, tiles);
    for (int64_t r = 0; r < x.count; ++r) x.rows[r] = row(first + r);
    body(first, x);
    first += x.count;
  }
}

using Products = float[kTileRows][kChunk];

// Rows [first, first + count) of a matrix. Its data is null if it lies in a file.
Matrix chunk_of(const Matrix& w, int64_t first, int64_t count) {
  return {w.data ? w.data + first * row_bytes(w) : nullptr, w.format, count, w.cols, w.bias ? w.bias + first : nullptr};
}

const char* end_of(const Matrix& w) { return w.data + w.rows * row_bytes(w); }

// out[r][n] = x[r] . w[n] + bias, for a chunk w. The columns of a tile lie far apart, so that memory is
// read as kTileCols streams. `next` is where this thread's next chunk is likely to start; it is only a hint.
__attribute__((noinline)) void multiply(const RowTile& x, const Matrix& w, const char* next, Products& out) {
  const auto products = [&]<Format F>() {
    with_count<kTileRows>(x.count, [&]<int Rows>() {
      const int64_t width = w.cols, count = w.rows, apart = pieces(count, kTileCols), bytes = row_bytes(w);
      // Short rows make short streams. So they are fetched whole rows ahead, and on into the next chunk.
      const int64_t lead = bytes > 2 * kPrefetchBytes ? 0 : pieces(kPrefetchBytes, bytes);
      const int64_t within = lead ? lead * bytes : kPrefetchBytes, across = next - w.data + (lead - apart) * bytes;
      const float* rows[Rows];
      EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = x.rows[r];
      for (int64_t n = 0; n < apart; ++n) {
        const char* columns[kTileCols];
        EXPERTD_UNROLL for (int c = 0; c < kTileCols; ++c) {
          columns[c] = w.data + least(n + c * apart, count - 1) * bytes;
        }
        const int64_t ahead = n + lead < apart ? within : across;
        float sums[round_up(Rows * kTileCols, kLanes)];
        if constexpr (is_integer(F)) integer_tile<F, Rows>(columns, rows, width, ahead, sums);
        else tile<F, Rows>(columns, rows, width, ahead, sums);
        EXPERTD_UNROLL for (int i = 0; i < Rows * kTileCols; ++i) {
          out[i / kTileCols][n + i % kTileCols * apart] = sums[i];
        }
      }
    });
  };
  if (w.format == Format::int8) products.template operator()<Format::int8>();
  else if (w.format == Format::int4) products.template operator()<Format::int4>();
  else with_format(w.format, products);
  if (!w.bias) return;
  for (int64_t r = 0; r < x.count; ++r) {
    for (int64_t n = 0; n < w.rows; ++n) out[r][n] += w.bias[n];
  }
}

void linear(Team& team, const LinearJob& job) {
  constexpr int64_t kPanel = 20 * kTileRows;  // rows of x in one task: they stay in the L2 cache
  const Matrix& w = job.weight;
  const Packed packed = pack_rows(team, job.x, job.rows, w.cols, job.norm, w.format);
  const int64_t chunks = pieces(w.rows, kChunk);
  team.each(pieces(job.rows, kPanel) * chunks, [&](int64_t task) {
    const int64_t top = task / chunks * kPanel;
    const int64_t first = task % chunks * kChunk, count = least(kChunk, w.rows - first);
    const Matrix chunk = chunk_of(w, first, count);
    const auto row = [&](int64_t i) { return packed[top + i]; };
    each_tile(least(kPanel, job.rows - top), row, [&](int64_t at, const RowTile& x) {
      Products y;
      multiply(x, chunk, end_of(chunk), y);
      for (int64_t r = 0; r < x.count; ++r) {
        float* out = job.out + (top + at + r) * w.rows + first;
        if (job.accumulate) {
          for (int64_t n = 0; n < count; ++n) out[n] += y[r][n] * job.scale;
        } else {
          for (int64_t n = 0; n < count; ++n) out[n] = y[r][n] * job.scale;
        }
      }
    });
  });
}

void widen_row(const Matrix& w, int64_t row, float scale, float* out) {
  if (w.format == Format::int8) return widen_int8_row(w, row, scale, out);
  with_format(w.format, [&]<Format F>() {
    constexpr int64_t size = bytes_of(F);
    for (int64_t k = 0; k < w.cols; k += kLanes) {
      char stored[kLanes * size] = {};
      std::memcpy(stored, w.data + (row * w.cols + k) * size, least(kLanes, w.cols - k) * size);
      store_some(out + k, widen<F>(stored) * scale, w.cols - k);
    }
  });
}

}  // namespace
}  // namespace expertd
