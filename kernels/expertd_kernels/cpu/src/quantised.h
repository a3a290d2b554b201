// Decodes a task's rows of a quantised matrix. They stay in the processor's cache for the product.
#pragma once

#include "simd.h"

namespace expertd {
namespace {

typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
typedef uint8_t Nibbles __attribute__((vector_size(kLanes / 2)));
typedef uint32_t HalfPairs __attribute__((vector_size(2 * kLanes)));

// Both formats become a float16 by shifts alone, and then differ from it by a power of two.
EXPERTD_INLINE Floats from_float8(const char* from) {
  const Halves bits = __builtin_convertvector(load<Bytes>(from), Halves);
  return from_float16((bits << 8 & 0x8000) | (bits << 7 & 0x3f80)) * 256.f;
}

EXPERTD_INLINE Floats from_float4(const char* from) {
  const HalfPairs bytes = __builtin_convertvector(load<Nibbles>(from), HalfPairs), both = bytes | bytes << 12;
  return from_float16((Halves)((both << 12 & 0x80008000) | (both << 9 & 0x0e000e00))) * 16384.f;
}

EXPERTD_INLINE float power_of_two(uint8_t biased) {
  const uint32_t bits = biased ? uint32_t{biased} << 23 : 1 << 22;
  return load<float>(&bits);
}

// `stored` starts at row `first`. `out` takes `count` rows of floats.
void decode_rows(const Matrix& w, const char* stored, int64_t first, int64_t count, float* out) {
  const int64_t blocks = pieces(w.cols, w.block_cols), whole = w.cols / kLanes * kLanes;
  for (int64_t r = first; r < first + count; ++r, stored += row_bytes(w), out += w.cols) {
    const int64_t scales = r / w.block_rows * blocks;
    for (int64_t b = 0; b < blocks; ++b) {
      const int64_t begin = b * w.block_cols, end = least(begin + w.block_cols, w.cols);
      if (w.format == Format::mxfp4) {
        const float scale = power_of_two(static_cast<const uint8_t*>(w.scales)[scales + b]);
        for (int64_t k = begin; k < end; k += kLanes) store(out + k, from_float4(stored + k / 2) * scale);
        continue;
      }
      const float scale = static_cast<const float*>(w.scales)[scales + b];
      for (int64_t k = begin; k < least(end, whole); k += kLanes) store(out + k, from_float8(stored + k) * scale);
      if (end > whole) {
        char tail[kLanes] = {};
        std::memcpy(tail, stored + whole, end - whole);
        store_some(out + whole, from_float8(tail) * scale, end - whole);
      }
    }
  }
}

}  // namespace
}  // namespace expertd
