// Products with the block formats, straight from their stored or repacked bytes.
//
// Each lane adds its groups in order, and then the lanes are summed, so one row of x and many get the same bits.
#pragma once

#include "codebooks.h"
#include "panel.h"
#include "repacked.h"
#include "scales.h"
#include "superblocks.h"

namespace expertd {
namespace {

constexpr int kBlockRows = 8;  // of weights, in a tile

// Up to kBlockRows rows of a matrix. It widens their scales, and pads rows that are shorter than a superblock.
template <Format F, bool Repacked>
class BlockRows {
  static constexpr int64_t kBytes = kSuperblockColumns / traits(F).values * traits(F).bytes;
  static constexpr int64_t kUnit = kGroupColumns / Blocks<F>::kHalves, kLead = kSuperblockColumns / kUnit;
  static constexpr bool kMayOverlap = traits(F).values < kSuperblockColumns;

 public:
  const int64_t superblocks;

  explicit BlockRows(const Matrix& w)
      : superblocks(pieces(w.cols, kSuperblockColumns)), w_(w), cols_(w.cols), pitch_(row_bytes(w)), stride_(kLead + expanded_size(w.cols, kUnit)) {
    if constexpr (traits(F).scales_apart) {
      scales_ = scratch(Scratch::scales, 2 * kBlockRows * stride_) + kLead;
      for (int c = 0; pitch_ < kBytes && c < 2 * kBlockRows; ++c) std::memset(scales_ + c * stride_ - kLead, 0, kLead * sizeof(float));
      if (w.scaling.zeros) zeros_ = scales_ + kBlockRows * stride_;
    }
  }

  // Makes that row of the matrix row c.
  EXPERTD_INLINE void take(int c, int64_t row) {
    rows_[c] = w_.data + row * pitch_;
    if (kMayOverlap && !Repacked && pitch_ < kBytes) {
      std::memset(padded_[c], 0, kBytes);
      rows_[c] = static_cast<char*>(std::memcpy(padded_[c] + kBytes - pitch_, rows_[c], pitch_));
    }
    if constexpr (traits(F).scales_apart) {
      expand_scales(w_, row, kUnit, Blocks<F>::kScaleFactor, scales_ + c * stride_);
      if (zeros_) expand_zeros(w_, row, kUnit, zeros_ + c * stride_);
    }
  }

  EXPERTD_INLINE int64_t first_column(int64_t superblock) const { return least(superblock * kSuperblockColumns, w_.cols - kSuperblockColumns); }

  EXPERTD_INLINE Unpacked unpack(int c, int64_t superblock) const {
    Stored stored{rows_[c], nullptr, nullptr, w_.codebook};
    if constexpr (traits(F).scales_apart) {
      const int64_t at = c * stride_ + least(superblock * kLead, w_.cols / kUnit - kLead);
      stored.scales = scales_ + at, stored.zeros = zeros_ ? zeros_ + at : nullptr;
    }
    Unpacked out;
    if constexpr (Repacked) {
      unpack_repacked<F>(stored, {cols_, superblock}, out);
    } else {
      stored.bytes += kMayOverlap ? least(superblock * kBytes, pitch_ - kBytes) : superblock * kBytes;
      unpack_stored<F>(stored, out);
    }
    return out;
  }

  // Fetches a superblock's worth of bytes. The compiler must not bunch these, since a processor drops those of a burst.
  static EXPERTD_INLINE const char* prefetch(const char* from) {
    EXPERTD_UNROLL for (int at = 0; at < kBytes; at += 64) __builtin_prefetch(from + at);
    asm volatile("");
    return from + kBytes;
  }

 private:
  const Matrix& w_;
  const int64_t cols_, pitch_, stride_;
  const char* rows_[kBlockRows];
  float *scales_ = nullptr, *zeros_ = nullptr;
  char padded_[kBlockRows][kBytes];
};

// The row that lies `lead` rows after this one, which may be in the next chunk.
EXPERTD_INLINE const char* row_ahead(const Matrix& w, int64_t pitch, int64_t row, int64_t lead, const char* next) {
  return row + lead < w.rows ? w.data + (row + lead) * pitch : next + (row + lead - w.rows) * pitch;
}

// The rows between those that a tile multiplies and those that it prefetches.
constexpr int64_t lead_rows(int64_t pitch) { return round_up(pieces(kBlockPrefetchBytes, pitch), kBlockRows); }

// A few rows of x. Weights go from memory through registers alone. One row's sums are scaled two rows of weights later,
// when they are ready: instructions that wait for them would fill the processor's scheduler.
template <Format F, bool Repacked, int Rows>
__attribute__((noinline)) void multiply_few(const float* const* x, const Matrix& w, const char* next, float (*out)[kChunk]) {
  using Kind = typename Blocks<F>::Kind;
  constexpr int kLag = Rows == 1 && kLanes > 8 ? 2 : 0;  // AVX2 has no registers to hold them in
  BlockRows<F, Repacked> rows(w);
  const int64_t pitch = row_bytes(w), lead = lead_rows(pitch);
  for (int64_t first = 0; first < w.rows; first += kBlockRows) {
    Reals totals[Rows][kBlockRows] = {};
    for (int c = 0; c < kBlockRows; ++c) rows.take(c, least(first + c, w.rows - 1));
    const char* ahead = row_ahead(w, pitch, first, lead, next);
    for (int64_t s = 0; s < rows.superblocks; ++s) {
      const Superblock* own[Rows];
      EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) own[r] = reinterpret_cast<const Superblock*>(x[r]) + s;
      const auto held = [&](int c) __attribute__((always_inline)) {
        const Unpacked unpacked = rows.unpack(c, s);
        return hold<OneRow, Kind>(unpacked, unpacked);
      };
      Dots<OneRow> sums[kBlockRows][Rows][1];
      EXPERTD_UNROLL for (int c = 0; c < kBlockRows + kLag; ++c) {
        if (c < kBlockRows) {
          ahead = rows.prefetch(ahead);
          const Held<OneRow> levels = held(c);
          dot_tile<OneRow, Kind, 1, Rows>(&levels, own, sums[c]);
        }
        if (c < kLag) continue;
        const Held<OneRow> scales = held(c - kLag);
        EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
          totals[r][c - kLag] = add_scaled<OneRow, Kind>(sums[c - kLag][r][0], scales, *own[r], totals[r][c - kLag]);
        }
      }
    }
    EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) store(out[r] + first, sum_lanes(totals[r]));
  }
}

using HeldRows = Held<Widest>[kBlockRows / Widest::kRows];

// Adds superblock s of each row of x, by that of kBlockRows rows of weights.
template <class Kind>
__attribute__((noinline)) void add_superblock(const HeldRows& w, const Panel& x, int64_t s, Reals (*totals)[kBlockRows]) {
  using V = Widest;
  constexpr bool kOneSum = Kind::kHalves == 1 && Runs<Kind>::kLength % 8 <= 1;  // or else a tile's would not fit the registers
  constexpr int kCols = 2, kMostRows = kLanes < 8 ? 1 : kOneSum || kLanes > 8 ? 4 : 2;
  const auto tile = [&]<int Rows>(int64_t top) __attribute__((always_inline)) {
    const Superblock* own[Rows];
    EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) own[r] = reinterpret_cast<const Superblock*>(x.rows[top + r]) + s;
    _Pragma("GCC unroll 1") for (int first = 0; first < kBlockRows / V::kRows; first += kCols) {
      asm volatile("" ::: "memory");  // or the compiler copies all of x to the stack
      Dots<V> sums[Rows][kCols];
      dot_tile<V, Kind, kCols, Rows>(w + first, own, sums);
      EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
        V::Totals* to = reinterpret_cast<V::Totals*>(totals[top + r]) + first;
        EXPERTD_UNROLL for (int c = 0; c < kCols; ++c) store(to + c, add_scaled<V, Kind>(sums[r][c], w[first + c], *own[r], load<V::Totals>(to + c)));
      }
    }
  };
  const int64_t count = x.count;
  int64_t top = 0;
  for (; top + kMostRows <= count; top += kMostRows) tile.template operator()<kMostRows>(top);
  if (kMostRows > 2 && top + 2 <= count) tile.template operator()<2>(top), top += 2;
  if (kMostRows > 1 && top < count) tile.template operator()<1>(top);
}

// Any rows of x. Each superblock of weights is unpacked once, and all of them meet it.
template <Format F, bool Repacked>
void multiply_many(const Panel& x, const Matrix& w, const char* next, Products& out) {
  using Kind = typename Blocks<F>::Kind;
  using V = Widest;
  BlockRows<F, Repacked> rows(w);
  alignas(64) Reals totals[kPanelRows][kBlockRows];
  const int64_t pitch = row_bytes(w), lead = lead_rows(pitch), count = x.count;
  for (int64_t first = 0; first < w.rows; first += kBlockRows) {
    for (int c = 0; c < kBlockRows; ++c) rows.take(c, least(first + c, w.rows - 1));
    std::memset(totals, 0, count * sizeof totals[0]);
    const char* ahead = row_ahead(w, pitch, first, lead, next);
    for (int64_t s = 0; s < rows.superblocks; ++s) {
      HeldRows held;
      _Pragma("GCC unroll 1") for (int c = 0; c < kBlockRows; c += V::kRows) {
        Unpacked unpacked[V::kRows];
        EXPERTD_UNROLL for (int i = 0; i < V::kRows; ++i) ahead = rows.prefetch(ahead), unpacked[i] = rows.unpack(c + i, s);
        held[c / V::kRows] = hold<V, Kind>(unpacked[0], unpacked[V::kRows - 1]);
      }
      add_superblock<Kind>(held, x, s, totals);
    }
    for (int64_t r = 0; r < count; ++r) store(out[r] + first, sum_lanes(totals[r]));
  }
}

// Calls body.operator()<Repacked>().
template <Format F, class Body>
EXPERTD_INLINE void with_packing(const Matrix& w, const Body& body) {
  if constexpr (HasCodes<F>) {
    if (w.repacked) return body.template operator()<true>();
  }
  body.template operator()<false>();
}

template <Format F, bool Repacked>
void multiply_blocks(const Panel& x, const Matrix& w, const char* next, Products& out) {
  // For the others it would gain little, and be slow to compile.
  constexpr int kFew = kLanes < 8 || traits(F).codebook_bytes ? 0 : !Repacked ? 1 : kLanes > 8 ? 2 : 4;
  if constexpr (kFew > 0) {
    if (x.count <= (kFew == 4 ? 2 * kFew : kFew)) {
      return each_piece(x.count, kFew, [&](int64_t first, int64_t count) {
        with_count<kFew>(count, [&]<int Rows>() { multiply_few<F, Repacked, Rows>(x.rows + first, w, next, out + first); });
      });
    }
  }
  multiply_many<F, Repacked>(x, w, next, out);
}

template <Format F, bool Repacked>
void widen_blocks(const Matrix& w, int64_t row, float* out) {
  using Kind = typename Blocks<F>::Kind;
  BlockRows<F, Repacked> rows(w);
  rows.take(0, row);
  for (int64_t s = 0; s < rows.superblocks; ++s) {
    const Unpacked unpacked = rows.unpack(0, s);
    const int64_t first = rows.first_column(s);
    for (int64_t k = s * kSuperblockColumns - first; k < kSuperblockColumns; ++k) {
      const int g = k / kGroupColumns, at = level_of<traits(F).input == Input::paired_superblocks>(k % kGroupColumns);
      const int half = at * Kind::kHalves / kGroupColumns, level = unpacked.levels[at / 4][g] >> at % 4 * 8 & 0xff;
      out[first + k] = unpacked.scales[half][g] * (level - Kind::kZero - (Kind::kZeroPoints ? unpacked.zero_points[g] : 0));
      if constexpr (Kind::kMins) out[first + k] -= unpacked.mins[half][g];
    }
  }
}

}  // namespace
}  // namespace expertd
