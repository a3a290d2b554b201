// Products of float32 rows with a stored matrix of any format.
//
// Each output is one dot product: a fixed share of it in each lane, then a fixed tree across the lanes. The tile
// that it falls in, and the thread, change nothing in that order. That is why a row gets the same bits alone and
// in any batch.
#pragma once

#include "block_products.h"
#include "floating.h"
#include "integer.h"
#include "norm.h"

namespace expertd {
namespace {

constexpr int kRowsPerTask = 8;  // for work that is linear in the row

// Calls body.operator()<F>() for any format of weights.
template <class Body>
EXPERTD_INLINE void with_weight_format(Format format, const Body& body) {
#define EXPERTD_CASE(name, ...)                                                                \
  case Format::name:                                                                           \
    if constexpr (traits(Format::name).input != Input::none) body.template operator()<Format::name>(); \
    break;
  switch (format) { EXPERTD_FORMATS(EXPERTD_CASE) }
}

// Rows of x, as products with matrices of one format read them.
struct Packed {
  const float* data;
  int64_t stride;

  const float* operator[](int64_t row) const { return data + row * stride; }
};

Packed pack_rows(Team& team, const float* x, int64_t rows, int64_t width, Norm norm, Input input, Scratch buffer = Scratch::packed) {
  const int64_t stride = in_spans(input) ? spans_stride(width) : in_superblocks(input) ? superblocks_stride(width) : packed_stride(width);
  const auto convert = input == Input::wide_spans           ? quantise_row<Format::int8>
                       : input == Input::narrow_spans       ? quantise_row<Format::int4>
                       : input == Input::superblocks        ? quantise_superblocks<false>
                       : input == Input::paired_superblocks ? quantise_superblocks<true>
                                                            : pack;
  float* packed = scratch(buffer, rows * stride);
  team.each(pieces(rows, kRowsPerTask), [&](int64_t task) {
    float* normed = scratch(Scratch::task, width);
    for (int64_t r = task * kRowsPerTask; r < least(rows, (task + 1) * kRowsPerTask); ++r) {
      if (norm.weight) normalize(x + r * width, width, norm, normed);
      convert(norm.weight ? normed : x + r * width, width, packed + r * stride);
    }
  });
  return {packed, stride};
}

const char* end_of(const Matrix& w) { return w.data + w.rows * row_bytes(w); }

// `Rows` rows of x by a chunk. The columns of a tile lie far apart, so that memory is read as several streams.
template <Format F, int Rows>
__attribute__((noinline)) void multiply_tile(const float* const* x, const Matrix& w, const float* const* scales, const char* next,
                                             float (*out)[kChunk]) {
  constexpr int Cols = kLanes == 8 && Rows > 1 && in_spans(traits(F).input) ? 2 : kTileCols;  // an integer product needs a spare register
  const int64_t width = w.cols, count = w.rows, apart = pieces(count, Cols), bytes = row_bytes(w);
  // Short rows make short streams. So they are fetched whole rows ahead, and on into the next chunk.
  const int64_t lead = bytes > 2 * kPrefetchBytes ? 0 : pieces(kPrefetchBytes, bytes);
  const int64_t within = lead ? lead * bytes : kPrefetchBytes, across = next - w.data + (lead - apart) * bytes;
  const float* rows[Rows];
  EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = x[r];
  for (int64_t n = 0; n < apart; ++n) {
    const char* columns[Cols];
    const float* factors[Cols];
    EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) {
      const int64_t row = least(n + c * apart, count - 1);
      columns[c] = w.data + row * bytes, factors[c] = traits(F).scales_apart ? scales[row] : nullptr;
    }
    const int64_t ahead = n + lead < apart ? within : across;
    float sums[round_up(Rows * Cols, kLanes)];
    if constexpr (in_spans(traits(F).input)) integer_tile<F, Rows, Cols>(columns, rows, width, ahead, sums);
    else float_tile<F, Rows, Cols>(columns, factors, rows, width, ahead, sums);
    EXPERTD_UNROLL for (int i = 0; i < Rows * Cols; ++i) out[i / Cols][n + i % Cols * apart] = sums[i];
  }
}

template <Format F>
void multiply_tiles(const Panel& x, const Matrix& w, const char* next, Products& out) {
  const float* scales[kChunk];
  if constexpr (traits(F).scales_apart) {
    if (x.count > 2 * kTileRows) {  // it is widened once for all the tiles, to the same values
      float* widened = scratch(Scratch::widened, w.rows * w.cols);
      widen_floats<F>(w, widened);
      const Matrix plain{{reinterpret_cast<const char*>(widened)}, Format::float32, w.rows, w.cols};
      return multiply_tiles<Format::float32>(x, plain, next, out);
    }
    widen_float8_scales(w, scales);
  }
  each_piece(x.count, kTileRows, [&](int64_t first, int64_t count) {
    with_count<kTileRows>(count, [&]<int Rows>() { multiply_tile<F, Rows>(x.rows + first, w, scales, next, out + first); });
  });
}

// out[r][n] = x[r] . w[n] + bias, for a chunk w. `next` is where this thread's next chunk is likely to start; it is
// only a hint.
__attribute__((noinline)) void multiply(const Panel& x, const Matrix& w, const char* next, Products& out) {
  with_weight_format(w.format, [&]<Format F>() {
    if constexpr (in_superblocks(traits(F).input)) with_packing<F>(w, [&]<bool Repacked>() { multiply_blocks<F, Repacked>(x, w, next, out); });
    else multiply_tiles<F>(x, w, next, out);
  });
  if (!w.bias) return;
  for (int64_t r = 0; r < x.count; ++r) {
    for (int64_t n = 0; n < w.rows; ++n) out[r][n] += w.bias[n];
  }
}

void linear(Team& team, const LinearJob& job) {
  constexpr int64_t kTaskRows = 3 * kPanelRows;  // of x: they stay in the L2 cache
  const Matrix& w = job.weight;
  const Packed packed = pack_rows(team, job.x, job.rows, w.cols, job.norm, traits(w.format).input);
  const int64_t bands = pieces(job.rows, kTaskRows);
  const int64_t size = bands * pieces(w.rows, kChunk) < 4 * team.threads() ? kChunk / 2 : kChunk, chunks = pieces(w.rows, size);
  team.each(bands * chunks, [&](int64_t task) {
    const int64_t band = task / chunks, top = job.rows * band / bands, bottom = job.rows * (band + 1) / bands;
    const int64_t first = task % chunks * size, count = least(size, w.rows - first);
    const Matrix chunk = chunk_of(w, first, count);
    const auto row = [&](int64_t i) { return packed[top + i]; };
    each_panel(bottom - top, row, [&](int64_t at, const Panel& x) {
      Products y;
      multiply(x, chunk, end_of(chunk), y);
      for (int64_t r = 0; r < x.count; ++r) {
        float* out = job.out + (top + at + r) * job.out_stride + first;
        if (job.accumulate) {
          for (int64_t n = 0; n < count; ++n) out[n] += y[r][n] * job.scale;
        } else {
          for (int64_t n = 0; n < count; ++n) out[n] = y[r][n] * job.scale;
        }
      }
    });
  });
}

// In place. False if the matrix has no repacked form.
bool repack(const Matrix& w) {
  bool done = false;
  with_weight_format(w.format, [&]<Format F>() {
    if constexpr (HasCodes<F>) {
      if ((done = may_be_repacked(w))) repack_rows<F>(w);
    }
  });
  return done;
}

void widen_row(const Matrix& w, int64_t row, float scale, float* out) {
  with_weight_format(w.format, [&]<Format F>() {
    if constexpr (in_superblocks(traits(F).input)) with_packing<F>(w, [&]<bool Repacked>() { widen_blocks<F, Repacked>(w, row, out); });
    else if constexpr (in_spans(traits(F).input)) widen_integers<F>(w, row, out);
    else widen_floats<F>(chunk_of(w, row, 1), out);
  });
  for (int64_t k = 0; k < w.cols; ++k) out[k] *= scale;
}

}  // namespace
}  // namespace expertd
