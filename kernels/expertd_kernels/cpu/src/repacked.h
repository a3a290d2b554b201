// Rows of a block format, put into the order of `Unpacked` once, so that a product need not shuffle them.
//
// A row keeps its size. It has the codes of each superblock, in as many vectors as a code has bits, and then its blocks'
// heads. A last superblock of fewer groups has vectors of fewer lanes. The levels are the same, so no result changes.
#pragma once

#include "blocks.h"

namespace expertd {
namespace {

// Codes of 6 bits lie whole in six vectors, whose top bits make up the other two. Shorter ones share bytes in pairs.
template <int Bits>
EXPERTD_INLINE void join_codes(const Lanes (&codes)[8], Lanes (&words)[Bits]) {
  if constexpr (Bits == 8) {
    EXPERTD_UNROLL for (int i = 0; i < 8; ++i) words[i] = codes[i];
  } else if constexpr (Bits == 6) {
    EXPERTD_UNROLL for (int i = 0; i < 6; ++i) words[i] = codes[i] | (codes[6 + i / 3] << (2 + i % 3 * 2) & each_byte(0xc0));
  } else {
    EXPERTD_UNROLL for (int i = 0; i < 4; ++i) words[i] = (codes[i] & kNibbles) | (codes[4 + i] & kNibbles) << 4;
    if constexpr (Bits == 5) {
      words[4] = Lanes{};
      EXPERTD_UNROLL for (int i = 0; i < 8; ++i) words[4] |= (codes[i] >> 4 & each_byte(1)) << i;
    }
  }
}

template <int Bits>
EXPERTD_INLINE void split_codes(const Lanes (&words)[Bits], Lanes (&codes)[8]) {
  if constexpr (Bits == 8) {
    EXPERTD_UNROLL for (int i = 0; i < 8; ++i) codes[i] = words[i];
  } else if constexpr (Bits == 6) {
    codes[6] = codes[7] = Lanes{};
    EXPERTD_UNROLL for (int i = 0; i < 6; ++i) {
      codes[i] = words[i] & each_byte(0x3f);
      codes[6 + i / 3] |= (words[i] ^ codes[i]) >> (2 + i % 3 * 2);
    }
  } else {
    EXPERTD_UNROLL for (int i = 0; i < 8; ++i) {
      codes[i] = words[i % 4] >> i / 4 * 4 & kNibbles;
      if constexpr (Bits == 5) codes[i] |= (i < 4 ? words[4] << (4 - i) : words[4] >> (i - 4)) & each_byte(0x10);
    }
  }
}

// Where a superblock lies in a repacked row. If it overlaps the one before, its first lanes read bytes of no meaning,
// which meet zeros in x, and that one's heads.
template <Format F>
struct RepackedPlace {
  static constexpr int64_t kBits = Blocks<F>::kBits, kHeadBytes = Blocks<F>::kHeadBytes;
  int64_t codes, step = sizeof(Lanes), heads;

  RepackedPlace(int64_t cols, int64_t superblock) {
    const int64_t first = superblock * kSuperblockColumns;
    if constexpr (traits(F).values < kSuperblockColumns) step = least(cols - first, kSuperblockColumns) / 8;
    codes = first / 8 * kBits - (sizeof(Lanes) - step);
    heads = cols / 8 * kBits + (first + 8 * step - kSuperblockColumns) / traits(F).values * kHeadBytes;
  }
};

template <Format F>
EXPERTD_INLINE void unpack_repacked(const Stored& row, const RepackedPlace<F>& at, Unpacked& out) {
  Lanes words[at.kBits];
  EXPERTD_UNROLL for (int i = 0; i < at.kBits; ++i) words[i] = load<Lanes>(row.bytes + at.codes + i * at.step);
  split_codes(words, out.levels);
  Blocks<F>::decode(row, row.bytes + at.heads, at.kHeadBytes, out);
}

// In place.
template <Format F>
void repack_rows(const Matrix& w) {
  using Place = RepackedPlace<F>;
  const int64_t pitch = row_bytes(w), blocks = w.cols / traits(F).values;
  char* stored = reinterpret_cast<char*>(scratch(Scratch::task, pieces(pitch, sizeof(float))));
  for (int64_t r = 0; r < w.rows; ++r) {
    char* row = const_cast<char*>(w.data) + r * pitch;
    std::memcpy(stored, row, pitch);
    // Backwards, since a short vector is stored whole, over the end of the one before it.
    for (int64_t s = pieces(w.cols, kSuperblockColumns) - 1; s >= 0; --s) {
      const Place at(w.cols, s);
      Unpacked unpacked;
      Lanes words[Place::kBits];
      Blocks<F>::codes(stored + least(s * kSuperblockColumns, w.cols - kSuperblockColumns) / traits(F).values * traits(F).bytes, unpacked);
      join_codes(unpacked.levels, words);
      EXPERTD_UNROLL for (int i = Place::kBits - 1; i >= 0; --i) store(row + at.codes + i * at.step, words[i]);
    }
    char* heads = row + Place(w.cols, 0).heads;
    for (int64_t b = 0; b < blocks; ++b) {
      std::memcpy(heads + b * Place::kHeadBytes, stored + b * traits(F).bytes + Blocks<F>::kHeadAt, Place::kHeadBytes);
    }
  }
}

}  // namespace
}  // namespace expertd
