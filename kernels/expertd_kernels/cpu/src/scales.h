// Widens the scales that lie apart from their matrix, a row at a time.
#pragma once

#include "simd.h"

namespace expertd {
namespace {

// kLanes scales of any format.
EXPERTD_INLINE Floats widen_scales(Format format, const char* from) {
  if (format == Format::float8_e4m3fn) return widen<Format::float8_e4m3fn>(from);
  if (format == Format::float8_e8m0fnu) return (Floats)(widen_bytes(from) << 23);  // 2^-127 becomes zero
  if (format == Format::bfloat16) return widen<Format::bfloat16>(from);
  return format == Format::float16 ? widen<Format::float16>(from) : load(from);
}

// The floats that `expand` may write.
constexpr int64_t expanded_size(int64_t cols, int64_t unit) { return round_up(pieces(cols, unit), kLanes) + 2 * kLanes; }

// Turns a value for each block of a row into one for each `unit` columns. `read` widens kLanes stored values.
template <class Read>
EXPERTD_INLINE void expand(const Matrix& w, const char* stored, int64_t size, int64_t unit, float* out, const Read& read) {
  const int64_t blocks = w.scaling.across, units = pieces(w.cols, unit), repeats = w.scaling.block_cols / unit;
  for (int64_t first = 0; first < blocks; first += kLanes) {
    const int64_t count = least(kLanes, blocks - first), back = count < kLanes && blocks >= kLanes ? kLanes - count : 0;
    char padded[4 * kLanes];
    const char* from = stored + (first - back) * size;
    if (blocks < kLanes) from = static_cast<char*>(std::memcpy(std::memset(padded, 0, sizeof padded), stored, blocks * size));
    const Floats values = read(from);
    if (repeats == 1) {
      store(out + first - back, values);
      continue;
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t begin = (first + i) * repeats, end = least(begin + repeats, units);
      for (int64_t at = begin; at < end; at += kLanes) store(out + at, splat(values[back + i]));
    }
  }
  store(out + units, Floats{});
}

EXPERTD_INLINE int64_t block_row(const Matrix& w, int64_t row) {
  return w.scaling.block_rows == 1 ? row : (w.scaling.skipped + row) / w.scaling.block_rows;
}

void expand_scales(const Matrix& w, int64_t row, int64_t unit, float factor, float* out) {
  const Scaling& how = w.scaling;
  const char* stored = how.place.data + block_row(w, row) * scale_row_bytes(how);
  expand(w, stored, traits(how.format).bytes, unit, out, [&](const char* from) { return widen_scales(how.format, from) * (how.global * factor); });
}

void expand_zeros(const Matrix& w, int64_t row, int64_t unit, float* out) {
  const char* stored = reinterpret_cast<const char*>(w.scaling.zeros) + block_row(w, row) * w.scaling.across;
  expand(w, stored, 1, unit, out, [](const char* from) { return __builtin_convertvector((Ints)widen_bytes(from), Floats); });
}

}  // namespace
}  // namespace expertd
