// RMSNorm of one row.
#pragma once

#include "simd.h"

namespace expertd {
namespace {

void normalize(const float* row, int64_t width, Norm norm, float* out) {
  Floats squares = {};
  for (int64_t k = 0; k < width; k += kLanes) {
    const Floats v = load_some(row + k, width - k);
    squares = fma(v, v, squares);
  }
  const float scale = 1.f / sqrtf(sum(squares) / width + norm.eps);
  for (int64_t k = 0; k < width; ++k) out[k] = row[k] * scale * norm.weight[k];
}

}  // namespace
}  // namespace expertd
