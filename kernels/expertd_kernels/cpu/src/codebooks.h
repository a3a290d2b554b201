// Unpacks GGUF's IQ1, IQ2 and IQ3 formats. Their values are looked up a few at a time, which makes them slower.
#pragma once

#include "blocks.h"

namespace expertd {
namespace {

// index(g, j) is the entry of the codebook for the j-th run of `Size` columns in group g.
template <int Size, class Index>
EXPERTD_INLINE void look_up_entries(const Stored& in, const Index& index, Unpacked& out) {
  char values[kSuperblockColumns];
  for (int g = 0; g < 8; ++g) {
    EXPERTD_UNROLL for (int j = 0; j < kGroupColumns / Size; ++j) {
      std::memcpy(values + g * kGroupColumns + j * Size, in.codebook + index(g, j) * Size, Size);
    }
  }
  unpack_bytes(values, kGroupColumns, out);
}

// The entries are magnitudes below 64, and `signs` has a bit for each column of a group.
template <int Halves>
struct SignedEntries : Levels<127, 64, Halves> {
  static EXPERTD_INLINE void apply(Lanes signs, Unpacked& out) {
    EXPERTD_UNROLL for (int i = 0; i < 8; ++i) {
      const LaneBytes negative = (LaneBytes)bits_to_bytes(signs, i);
      out.levels[i] = (Lanes)(((LaneBytes)out.levels[i] ^ negative) - negative + 64);
    }
  }
};

// Each byte has seven signs, and gets an eighth that makes the number of negative ones even.
EXPERTD_INLINE Lanes with_parity(Lanes sevens) {
  Lanes odd = sevens ^ sevens << 4;
  odd ^= odd << 2;
  return sevens | ((odd ^ odd << 1) & each_byte(0x80));
}

// Four sets of seven signs, packed into the low 28 bits.
EXPERTD_INLINE Lanes packed_signs(Lanes v) {
  return with_parity((v & 0x7f) | (v << 1 & 0x7f00) | (v << 2 & 0x7f0000) | (v << 3 & 0x7f000000));
}

EXPERTD_INLINE int byte_at(const Stored& in, int offset) { return load<uint8_t>(in.bytes + offset); }

// Two nibbles for each group.
EXPERTD_INLINE void scale_halves(const Stored& in, int offset, Unpacked& out) {
  const Lanes nibbles = from_bytes(load<uint64_t>(in.bytes + offset));
  EXPERTD_UNROLL for (int half = 0; half < 2; ++half) out.scales[half] = half_at(in.bytes) * (reals(nibbles >> 4 * half & 15) + 0.5f) * 0.25f;
}

template <>
struct Blocks<Format::iq2_xxs> : SignedEntries<1> {
  static EXPERTD_INLINE void unpack(const Stored& in, Unpacked& out) {
    look_up_entries<8>(in, [&](int g, int j) { return byte_at(in, 2 + 8 * g + j); }, out);
    const Lanes rest = gather<Lanes, uint32_t>(in.bytes + 6, 8);
    apply(packed_signs(rest), out);
    out.scales[0] = half_at(in.bytes) * (reals(rest >> 28) + 0.5f) * 0.25f;
  }
};

template <>
struct Blocks<Format::iq2_xs> : SignedEntries<2> {
  static EXPERTD_INLINE void unpack(const Stored& in, Unpacked& out) {
    look_up_entries<8>(in, [&](int g, int j) { return load<uint16_t>(in.bytes + 2 + 8 * g + 2 * j) & 511; }, out);
    const auto two_sets = [&](int offset) {
      const Lanes v = gather<Lanes, uint32_t>(in.bytes + offset, 8);
      return (v >> 9 & 0x7f) | (v >> 17 & 0x7f00);
    };
    apply(with_parity(two_sets(2) | two_sets(6) << 16), out);
    scale_halves(in, 66, out);
  }
};

template <>
struct Blocks<Format::iq2_s> : SignedEntries<2> {
  static EXPERTD_INLINE void unpack(const Stored& in, Unpacked& out) {
    look_up_entries<8>(in, [&](int g, int j) { return byte_at(in, 2 + 4 * g + j) | (byte_at(in, 66 + g) >> 2 * j & 3) << 8; }, out);
    apply(load<Lanes>(in.bytes + 34), out);
    scale_halves(in, 74, out);
  }
};

template <>
struct Blocks<Format::iq3_xxs> : SignedEntries<1> {
  static EXPERTD_INLINE void unpack(const Stored& in, Unpacked& out) {
    look_up_entries<4>(in, [&](int g, int j) { return byte_at(in, 2 + 8 * g + j); }, out);
    const Lanes rest = load<Lanes>(in.bytes + 66);
    apply(packed_signs(rest), out);
    out.scales[0] = half_at(in.bytes) * (reals(rest >> 28) + 0.5f) * 0.5f;
  }
};

template <>
struct Blocks<Format::iq3_s> : SignedEntries<1> {
  static EXPERTD_INLINE void unpack(const Stored& in, Unpacked& out) {
    look_up_entries<4>(in, [&](int g, int j) { return byte_at(in, 2 + 8 * g + j) | (byte_at(in, 66 + g) >> j & 1) << 8; }, out);
    apply(load<Lanes>(in.bytes + 74), out);
    out.scales[0] = half_at(in.bytes) * reals(2 * (load<uint32_t>(in.bytes + 106) >> 4 * kLaneNumbers & 15) + 1);
  }
};

// The entries are -1, 0 or 1, and are moved by an eighth: down in the lanes where `down` is 1. A level counts eighths.
EXPERTD_INLINE Lanes in_eighths(Lanes entries, Lanes down) {
  return (Lanes)((LaneBytes)entries + 2) * 8 + each_byte(1) - down * each_byte(2);
}

template <>
struct Blocks<Format::iq1_s> : Levels<25, 16> {
  static EXPERTD_INLINE void unpack(const Stored& in, Unpacked& out) {
    look_up_entries<8>(in, [&](int g, int j) { return byte_at(in, 2 + 4 * g + j) | (load<uint16_t>(in.bytes + 34 + 2 * g) >> 3 * j & 7) << 8; }, out);
    const Lanes rest = from_shorts(load<EightHalves>(in.bytes + 34));
    EXPERTD_UNROLL for (Lanes& levels : out.levels) levels = in_eighths(levels, rest >> 15);
    out.scales[0] = half_at(in.bytes) * reals(2 * (rest >> 12 & 7) + 1) * 0.125f;
  }
};

template <>
struct Blocks<Format::iq1_m> : Levels<25, 16, 2> {
  static EXPERTD_INLINE void unpack(const Stored& in, Unpacked& out) {
    look_up_entries<8>(in, [&](int g, int j) { return byte_at(in, 4 * g + j) | (load<uint16_t>(in.bytes + 32 + 2 * g) >> 4 * j & 7) << 8; }, out);
    const Lanes nibbles = from_shorts(load<EightHalves>(in.bytes + 32));
    EXPERTD_UNROLL for (int i = 0; i < 8; ++i) out.levels[i] = in_eighths(out.levels[i], nibbles >> (i / 2 * 4 + 3) & 1);
    // Four words each have the scales of two groups, and a nibble of the float16 that they share.
    const uint64_t words = load<uint64_t>(in.bytes + 48);
    const uint16_t shared = (words >> 12 & 0xf) | (words >> 24 & 0xf0) | (words >> 36 & 0xf00) | (words >> 48 & 0xf000);
    Lanes scales;
    EXPERTD_UNROLL for (int g = 0; g < 8; ++g) scales[g] = words >> (g / 2 * 16 + g % 2 * 6);
    EXPERTD_UNROLL for (int half = 0; half < 2; ++half) {
      out.scales[half] = from_halves(EightHalves{} + shared) * reals(2 * (scales >> 3 * half & 7) + 1) * 0.125f;
    }
  }
};

}  // namespace
}  // namespace expertd
