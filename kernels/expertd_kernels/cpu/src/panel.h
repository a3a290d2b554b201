// The pieces that a product is cut into: a panel of rows of x, by a chunk of rows of weights.
#pragma once

#include "simd.h"

namespace expertd {
namespace {

constexpr int kPanelRows = 48, kChunk = 16 * kTileCols;
constexpr int kPrefetchBytes = 1024, kBlockPrefetchBytes = 4096;

// Rows of x, each in the form that the weights' format reads.
struct Panel {
  const float* rows[kPanelRows];
  int64_t count;
};

using Products = float[kPanelRows][kChunk];

// Calls body(first, count) for pieces of even size, none larger than `limit`.
template <class Body>
EXPERTD_INLINE void each_piece(int64_t total, int64_t limit, const Body& body) {
  for (int64_t first = 0, left = pieces(total, limit); left > 0; --left) {
    const int64_t count = pieces(total - first, left);
    body(first, count);
    first += count;
  }
}

// Calls body(first, panel) for `total` rows. row(i) is the i-th.
template <class Row, class Body>
EXPERTD_INLINE void each_panel(int64_t total, const Row& row, const Body& body) {
  each_piece(total, kPanelRows, [&](int64_t first, int64_t count) {
    Panel x;
    x.count = count;
    for (int64_t r = 0; r < count; ++r) x.rows[r] = row(first + r);
    body(first, x);
  });
}

}  // namespace
}  // namespace expertd
