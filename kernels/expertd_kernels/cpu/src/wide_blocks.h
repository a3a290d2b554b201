// The levels of the commonest block formats, two vectors of `Unpacked::levels` at a time.
//
// One row of x spends most of its instructions on unpacking, and the VNNI build gathers sixteen words in one. The integer sums
// are the same, so no bit changes. A format needs no entry here.
#pragma once

#include "blocks.h"

namespace expertd {
namespace {

// `levels(bytes, j)` has levels[2j] and then levels[2j + 1], each lane shifted left by its `kShifts`.
template <Format F>
struct WideLevels;

template <Format F>
concept HasWideLevels = requires { WideLevels<F>::kShifts; };

#ifdef __AVX512VNNI__
constexpr Words kGroupOf = {0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7};
constexpr Words kWordOf = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};

// Of the 32 words there.
EXPERTD_INLINE Words words_at(const char* from, Words indices) {
  return (Words)_mm512_permutex2var_epi32(load<__m512i>(from), (__m512i)indices, load<__m512i>(from + 64));
}

template <>
struct WideLevels<Format::q4_k> {
  static constexpr Lanes kShifts = kLaneNumbers % 2 * 4;
  static EXPERTD_INLINE Words levels(const char* bytes, int j) {
    return words_at(bytes + 16, kGroupOf / 2 * 8 + 2 * j + kWordOf) & kNibbles << kGroupOf % 2 * 4;
  }
};

template <>
struct WideLevels<Format::q6_k> {
  static constexpr Lanes kShifts = {};
  static EXPERTD_INLINE Words levels(const char* bytes, int j) {
    const Words word = 2 * j + kWordOf, half = kGroupOf / 4;
    const Words low = words_at(bytes, half * 16 + kGroupOf % 2 * 8 + word) >> kGroupOf / 2 % 2 * 4;
    const __m512i pairs = _mm512_maskz_permutexvar_epi32(0xffff, (__m512i)(half * 8 + word), load<__m512i>(bytes + 128));
    const Words high = (Words)_mm512_maskz_rolv_epi32(0xffff, pairs, (__m512i)(4 - kGroupOf % 4 * 2));
    return (low & kNibbles) | (high & each_byte(0x30));
  }
};

// Each group's sum of level * x, over vectors [first, first + Count) of a superblock.
template <Format F, int Count>
EXPERTD_INLINE Whole wide_dot(const char* bytes, const Lanes* x, int first) {
  __m512i sums = {};
  EXPERTD_UNROLL for (int i = first; i < first + Count; i += 2) {
    sums = _mm512_dpbusd_epi32(sums, (__m512i)WideLevels<F>::levels(bytes, i / 2), load<__m512i>(x + i));
  }
  const Whole sum = (Whole)_mm512_maskz_extracti64x4_epi64(0xff, sums, 0) + (Whole)_mm512_maskz_extracti64x4_epi64(0xff, sums, 1);
  return sum >> (Whole)WideLevels<F>::kShifts;
}
#else
template <Format F, int Count>
Whole wide_dot(const char* bytes, const Lanes* x, int first);
#endif

}  // namespace
}  // namespace expertd
