// Unpacks each block format into one form, which `block_products.h` multiplies.
//
// That form covers a superblock: 256 columns of a row, in eight groups of 32. Lane g of every vector belongs to
// group g, and `levels[i]` has a byte for each of the group's columns 4i to 4i + 3. So a lane sums a whole group
// in integers, and one multiplication scales all eight. A weight is `scale * (level - zero) - min`.
#pragma once

#include "lanes.h"

namespace expertd {
namespace {

constexpr int kGroupColumns = 32, kSuperblockColumns = 256;

struct Unpacked {
  Lanes levels[8];
  Reals scales[2], mins[2];  // the second is for a group's second half, if that has its own
  Reals zero_points;         // added to `Zero`
};

// `Zero` is 0 or a power of two. A group has `Halves` scales, which is 1 or 2.
template <int Highest, int Zero, int Halves = 1, bool Mins = false, bool ZeroPoints = false>
struct Levels {
  using Kind = Levels;
  static constexpr int kHighest = Highest, kZero = Zero, kHalves = Halves;
  static constexpr bool kMins = Mins, kZeroPoints = ZeroPoints;
};

// A superblock's bytes, and what else its format needs.
struct Stored {
  const char* bytes;
  const float *scales, *zeros;  // that lie apart, widened. The zero points may be null.
  const int8_t* codebook;
};

// Each specialisation is a `Levels` with `unpack(const Stored&, Unpacked&)`, or else a `Coded` one.
template <Format F>
struct Blocks;

// A format whose block is a code of `Bits` for each column, and a head with its scales. It unpacks in two steps, so that
// `repacked.h` can do the first one ahead: `codes(bytes, out)` fills the levels with codes, and `decode(in, heads, stride, out)`
// does the rest.
template <int Bits, int HeadBytes = 0, int HeadAt = 0>
struct Coded {
  static constexpr int kBits = Bits, kHeadBytes = HeadBytes, kHeadAt = HeadAt;
};

template <Format F>
concept HasCodes = requires { Blocks<F>::kBits; };

template <Format F>
EXPERTD_INLINE void unpack_stored(const Stored& in, Unpacked& out) {
  if constexpr (HasCodes<F>) {
    Blocks<F>::codes(in.bytes, out);
    Blocks<F>::decode(in, in.bytes + Blocks<F>::kHeadAt, traits(F).bytes, out);
  } else {
    Blocks<F>::unpack(in, out);
  }
}

constexpr uint32_t kNibbles = each_byte(0x0f);

// Each group is 16 bytes, whose low halves are its first 16 columns.
EXPERTD_INLINE void unpack_nibbles(const char* from, int64_t stride, Unpacked& out) {
  Lanes words[4];
  transpose(from, stride, words);
  EXPERTD_UNROLL for (int i = 0; i < 4; ++i) out.levels[i] = words[i] & kNibbles, out.levels[4 + i] = words[i] >> 4 & kNibbles;
}

// Each group is 32 bytes.
EXPERTD_INLINE void unpack_bytes(const char* from, int64_t stride, Unpacked& out) {
  transpose(from, stride, out.levels);
  transpose(from + 16, stride, out.levels + 4);
}

// Replaces each level by its entry in a table of signed values, plus `zero`.
EXPERTD_INLINE void translate(const int8_t (&values)[16], int zero, Unpacked& out) {
  LaneBytes table;
  EXPERTD_UNROLL for (int i = 0; i < 32; ++i) table[i] = static_cast<int8_t>(values[i % 16] + zero);
  EXPERTD_UNROLL for (Lanes& levels : out.levels) levels = look_up((Lanes)table, levels);
}

constexpr int8_t kDoubledFloat4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// The formats of safetensors checkpoints. Their scales lie apart, and are multiplied by `kScaleFactor` as they widen.

// Each byte has two neighbouring columns. So levels[2i] gets the even ones of eight, and x is paired to match.
EXPERTD_INLINE void unpack_pairs(const char* from, Unpacked& out) {
  Lanes words[4];
  transpose(from, 16, words);
  EXPERTD_UNROLL for (int i = 0; i < 4; ++i) out.levels[2 * i] = words[i] & kNibbles, out.levels[2 * i + 1] = words[i] >> 4 & kNibbles;
}

template <>
struct Blocks<Format::mxfp4> : Levels<28, 16>, Coded<4> {
  static constexpr float kScaleFactor = 0.5;
  static EXPERTD_INLINE void codes(const char* bytes, Unpacked& out) { unpack_pairs(bytes, out); }
  static EXPERTD_INLINE void decode(const Stored& in, const char*, int64_t, Unpacked& out) {
    translate(kDoubledFloat4, kZero, out);
    out.scales[0] = load<Reals>(in.scales);
  }
};

template <>
struct Blocks<Format::nvfp4> : Levels<28, 16, 2>, Coded<4> {
  static constexpr float kScaleFactor = 0.5;
  static EXPERTD_INLINE void codes(const char* bytes, Unpacked& out) { unpack_pairs(bytes, out); }
  static EXPERTD_INLINE void decode(const Stored& in, const char*, int64_t, Unpacked& out) {
    translate(kDoubledFloat4, kZero, out);
    const char* scales = reinterpret_cast<const char*>(in.scales);
    const Lanes a = load_two(scales, scales + 32), b = load_two(scales + 16, scales + 48);
    out.scales[0] = (Reals)pick<0, 2, 0, 2>(a, b), out.scales[1] = (Reals)pick<1, 3, 1, 3>(a, b);
  }
};

template <>
struct Blocks<Format::uint4> : Levels<15, 0, 1, false, true>, Coded<4> {
  static constexpr float kScaleFactor = 1;
  static EXPERTD_INLINE void codes(const char* bytes, Unpacked& out) { unpack_pairs(bytes, out); }
  static EXPERTD_INLINE void decode(const Stored& in, const char*, int64_t, Unpacked& out) {
    out.scales[0] = load<Reals>(in.scales);
    out.zero_points = in.zeros ? load<Reals>(in.zeros) : Reals{} + 8;
  }
};

template <>
struct Blocks<Format::uint8> : Levels<255, 128, 1, false, true> {
  static constexpr float kScaleFactor = 1;
  static EXPERTD_INLINE void unpack(const Stored& in, Unpacked& out) {
    unpack_bytes(in.bytes, 32, out);
    out.scales[0] = load<Reals>(in.scales);
    out.zero_points = in.zeros ? load<Reals>(in.zeros) - kZero : Reals{};
  }
};

// GGUF's blocks of 32: a float16 scale, perhaps a float16 to add, perhaps a fifth bit for each column, and levels.

template <int Bits, bool Adds>
struct SmallBlocks : Levels<(1 << Bits) - 1, Adds ? 0 : 1 << (Bits - 1), 1, Adds>, Coded<Bits, Adds ? 4 : 2> {
  static EXPERTD_INLINE void codes(const char* bytes, Unpacked& out) {
    constexpr int head = Adds ? 4 : 2, stride = head + 4 * Bits;
    unpack_nibbles(bytes + stride - 16, stride, out);
    if constexpr (Bits == 5) {
      const Lanes fifth = gather<Lanes, uint32_t>(bytes + head, stride);
      EXPERTD_UNROLL for (int i = 0; i < 8; ++i) out.levels[i] |= bits_to_bytes(fifth, i) & each_byte(0x10);
    }
  }
  static EXPERTD_INLINE void decode(const Stored&, const char* heads, int64_t stride, Unpacked& out) {
    out.scales[0] = halves_at(heads, stride);
    if constexpr (Adds) out.mins[0] = -halves_at(heads + 2, stride);
  }
};

template <>
struct Blocks<Format::q4_0> : SmallBlocks<4, false> {};
template <>
struct Blocks<Format::q4_1> : SmallBlocks<4, true> {};
template <>
struct Blocks<Format::q5_0> : SmallBlocks<5, false> {};
template <>
struct Blocks<Format::q5_1> : SmallBlocks<5, true> {};

template <>
struct Blocks<Format::q8_0> : Levels<255, 128>, Coded<8, 2> {
  static EXPERTD_INLINE void codes(const char* bytes, Unpacked& out) { unpack_bytes(bytes + 2, 34, out); }
  static EXPERTD_INLINE void decode(const Stored&, const char* heads, int64_t stride, Unpacked& out) {
    EXPERTD_UNROLL for (Lanes& levels : out.levels) levels = (Lanes)((LaneBytes)levels ^ INT8_MIN);
    out.scales[0] = halves_at(heads, stride);
  }
};

template <>
struct Blocks<Format::mxfp4_gguf> : Levels<28, 16>, Coded<4, 1> {
  static EXPERTD_INLINE void codes(const char* bytes, Unpacked& out) { unpack_nibbles(bytes + 1, 17, out); }
  static EXPERTD_INLINE void decode(const Stored&, const char* heads, int64_t stride, Unpacked& out) {
    translate(kDoubledFloat4, kZero, out);
    const Lanes stored = stride == 1 ? from_bytes(load<uint64_t>(heads)) : from_shorts(gather<EightHalves, uint16_t>(heads, stride)) & 0xff;
    const Whole exponents = (Whole)stored - 1;
    out.scales[0] = (Reals)((exponents < 0 ? 0 : exponents) << 23);  // those below 2^-126 become zero
  }
};

constexpr int8_t kNonlinear[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

template <>
struct Blocks<Format::iq4_nl> : Levels<255, 128>, Coded<4, 2> {
  static EXPERTD_INLINE void codes(const char* bytes, Unpacked& out) { unpack_nibbles(bytes + 2, 18, out); }
  static EXPERTD_INLINE void decode(const Stored&, const char* heads, int64_t stride, Unpacked& out) {
    translate(kNonlinear, kZero, out);
    out.scales[0] = halves_at(heads, stride);
  }
};

// GGUF's blocks of 256, whose small integer scales share a float16 one.

template <>
struct Blocks<Format::iq4_xs> : Levels<255, 128>, Coded<4, 8> {
  static EXPERTD_INLINE void codes(const char* bytes, Unpacked& out) { unpack_nibbles(bytes + 8, 16, out); }
  static EXPERTD_INLINE void decode(const Stored&, const char* head, int64_t, Unpacked& out) {
    translate(kNonlinear, kZero, out);
    const Lanes low = load<uint32_t>(head + 4) >> 4 * kLaneNumbers & 15;
    const Lanes high = load<uint32_t>(head) >> (16 + 2 * kLaneNumbers) & 3;
    out.scales[0] = half_at(head) * reals((low | high << 4) - 32);
  }
};

// Four groups share 32 bytes, with two bits of each.
EXPERTD_INLINE Lanes two_bits(const char* from, int i) {
  const Lanes words = load_two(from + i / 4 * 16, from + 32 + i / 4 * 16);
  return spread(words, words, i % 4) >> kLaneNumbers % 4 * 2 & each_byte(3);
}

// All eight groups share 32 bytes, with one bit of each.
EXPERTD_INLINE Lanes one_bit(const char* from, int i) { return load<uint32_t>(from + 4 * i) >> kLaneNumbers & each_byte(1); }

template <>
struct Blocks<Format::tq2_0> : Levels<3, 1> {
  static EXPERTD_INLINE void unpack(const Stored& in, Unpacked& out) {
    EXPERTD_UNROLL for (int i = 0; i < 8; ++i) out.levels[i] = two_bits(in.bytes, i);
    out.scales[0] = half_at(in.bytes + 64);
  }
};

template <>
struct Blocks<Format::q2_k> : Levels<3, 0, 2, true> {
  static EXPERTD_INLINE void unpack(const Stored& in, Unpacked& out) {
    EXPERTD_UNROLL for (int i = 0; i < 8; ++i) out.levels[i] = two_bits(in.bytes + 16, i);
    const Lanes nibbles = from_shorts(load<EightHalves>(in.bytes));
    EXPERTD_UNROLL for (int half = 0; half < 2; ++half) {
      out.scales[half] = half_at(in.bytes + 80) * reals(nibbles >> 8 * half & 15);
      out.mins[half] = half_at(in.bytes + 82) * reals(nibbles >> (8 * half + 4) & 15);
    }
  }
};

template <>
struct Blocks<Format::q3_k> : Levels<7, 4, 2> {
  static EXPERTD_INLINE void unpack(const Stored& in, Unpacked& out) {
    EXPERTD_UNROLL for (int i = 0; i < 8; ++i) out.levels[i] = two_bits(in.bytes + 32, i) | one_bit(in.bytes, i) << 2;
    // Scale n has its low bits in byte n % 8, and its high bits in byte 8 + n % 4.
    const uint64_t eight = load<uint64_t>(in.bytes + 96);
    const uint64_t twice[] = {eight, eight >> 4};
    const Lanes low = from_shorts(load<EightHalves>(twice));
    const Lanes high = load<uint32_t>(in.bytes + 104) >> (kLaneNumbers % 2 * 16 + kLaneNumbers / 2 * 2);
    EXPERTD_UNROLL for (int half = 0; half < 2; ++half) {
      out.scales[half] = half_at(in.bytes + 108) * reals(((low >> 8 * half & 15) | (high >> 8 * half & 3) << 4) - 32);
    }
  }
};

template <int Bits>
struct BlocksWithMins : Levels<(1 << Bits) - 1, 0, 1, true>, Coded<Bits, 16> {
  static EXPERTD_INLINE void codes(const char* bytes, Unpacked& out) {
    const char* nibbles = bytes + (Bits == 5 ? 48 : 16);  // two groups share 32 bytes
    EXPERTD_UNROLL for (int i = 0; i < 8; ++i) {
      const char* from = nibbles + i / 4 * 16;
      out.levels[i] = spread(load_two(from, from + 64), load_two(from + 32, from + 96), i % 4) >> kLaneNumbers % 2 * 4 & kNibbles;
      if constexpr (Bits == 5) out.levels[i] |= one_bit(bytes + 16, i) << 4;
    }
  }
  // Six bits each. The last four scales and mins keep their top two in the bytes of the first four.
  static EXPERTD_INLINE void decode(const Stored&, const char* head, int64_t, Unpacked& out) {
    const uint32_t last = load<uint32_t>(head + 12);
    const auto six_bits = [](uint32_t first, uint32_t last) {
      return reals(from_bytes((first & each_byte(0x3f)) | uint64_t{(last & kNibbles) | (first >> 2 & each_byte(0x30))} << 32));
    };
    out.scales[0] = half_at(head) * six_bits(load<uint32_t>(head + 4), last);
    out.mins[0] = half_at(head + 2) * six_bits(load<uint32_t>(head + 8), last >> 4);
  }
};

template <>
struct Blocks<Format::q4_k> : BlocksWithMins<4> {};
template <>
struct Blocks<Format::q5_k> : BlocksWithMins<5> {};

template <>
struct Blocks<Format::q6_k> : Levels<63, 32, 2>, Coded<6, 18, 192> {
  static EXPERTD_INLINE void codes(const char* bytes, Unpacked& out) {
    EXPERTD_UNROLL for (int i = 0; i < 8; ++i) {  // groups g and g + 2 share 32 bytes
      const char* from = bytes + i / 4 * 16;
      const Lanes a = load_two(from, from + 64), b = load_two(from + 32, from + 96);
      const Lanes both = i % 4 < 2 ? pick<0, 1, 0, 1>(a, b) : pick<2, 3, 2, 3>(a, b);
      const Lanes words = i % 2 ? pick<1, 3, 1, 3>(both, both) : pick<0, 2, 0, 2>(both, both);
      out.levels[i] = (words >> kLaneNumbers / 2 % 2 * 4 & kNibbles) | two_bits(bytes + 128, i) << 4;
    }
  }
  static EXPERTD_INLINE void decode(const Stored&, const char* head, int64_t, Unpacked& out) {
    const Lanes scales = from_shorts(load<EightHalves>(head));
    out.scales[0] = half_at(head + 16) * reals((Whole)(scales << 24) >> 24);
    out.scales[1] = half_at(head + 16) * reals((Whole)(scales << 16) >> 24);
  }
};

}  // namespace
}  // namespace expertd
