// Integer products of one superblock of x with one of unpacked weights.
//
// x is rounded to 8 bits in the weights' groups of 32 columns. A row's last superblock ends where the row does, so it may
// overlap the one before; x is zero there.
#pragma once

#include "blocks.h"

namespace expertd {
namespace {

// A superblock of a row of x, laid out as `Unpacked` is.
struct Superblock {
  Lanes levels[8];
  Reals scale;
  Reals minus_sums[3];  // of the levels of each group, of its first half, and of its second
  Lanes pair_sums[3];   // the same sums, not negated, of the levels that each 16 bits of a lane see
};

// An odd number of cache lines, or the rows of a panel would crowd a few of the L1 cache's sets.
constexpr int64_t superblocks_stride(int64_t width) { return (pieces(width, kSuperblockColumns) * sizeof(Superblock) | 64) / sizeof(float); }

// The vectors that products run on: one row of weights, or with AVX-512 two.
struct OneRow {
  using Bytes = LaneBytes;
  using Sums = Whole;
  using Totals = Reals;
  typedef uint16_t Shorts __attribute__((vector_size(32)));  // unsigned, so that sums may wrap around
  static constexpr int kRows = 1;

  template <class Vector, class From>
  static EXPERTD_INLINE Vector repeat(const From& x) { return (Vector)x; }
  template <class Vector, class From>
  static EXPERTD_INLINE Vector join(const From& first, const From&) { return (Vector)first; }
#ifdef __AVX2__
  static EXPERTD_INLINE Totals fma(Totals a, Totals b, Totals c) { return _mm256_fmadd_ps(a, b, c); }
  static EXPERTD_INLINE Shorts dot_pairs(Bytes w, Bytes x) { return (Shorts)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
  static EXPERTD_INLINE Sums add_pairs(Shorts v) { return (Sums)_mm256_madd_epi16((__m256i)v, _mm256_set1_epi16(1)); }
  static EXPERTD_INLINE Bytes size_of(Bytes w) { return (Bytes)_mm256_abs_epi8((__m256i)w); }
  static EXPERTD_INLINE Bytes with_sign_of(Bytes x, Bytes w) { return (Bytes)_mm256_sign_epi8((__m256i)x, (__m256i)w); }
#else
  typedef int16_t Signed __attribute__((vector_size(32)));
  static EXPERTD_INLINE Totals fma(Totals a, Totals b, Totals c) { return a * b + c; }
  static EXPERTD_INLINE Shorts dot_pairs(Bytes w, Bytes x) {
    return ((Shorts)w & 0xff) * (Shorts)((Signed)((Shorts)x << 8) >> 8) + ((Shorts)w >> 8) * (Shorts)((Signed)x >> 8);
  }
  static EXPERTD_INLINE Sums add_pairs(Shorts v) { return ((Sums)v >> 16) + ((Sums)((Lanes)v << 16) >> 16); }
  static EXPERTD_INLINE Bytes size_of(Bytes w) { return with_sign_of(w, w); }
  static EXPERTD_INLINE Bytes with_sign_of(Bytes x, Bytes w) { return w < 0 ? -x : x; }
#endif
#ifdef __AVX512VNNI__
  static EXPERTD_INLINE Sums add_dot(Sums sums, Bytes w, Bytes x) { return (Sums)_mm256_dpbusd_epi32((__m256i)sums, (__m256i)w, (__m256i)x); }
#endif
};

#ifdef __AVX512F__
struct TwoRows {
  typedef int8_t Bytes __attribute__((vector_size(64)));
  using Sums = Ints;
  using Totals = Floats;
  typedef uint16_t Shorts __attribute__((vector_size(64)));
  static constexpr int kRows = 2;

  template <class Vector, class From>
  static EXPERTD_INLINE Vector repeat(const From& x) { return (Vector)_mm512_maskz_broadcast_i64x4(0xff, (__m256i)x); }
  template <class Vector, class From>
  static EXPERTD_INLINE Vector join(const From& first, const From& last) {
    return (Vector)_mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512((__m256i)first), (__m256i)last, 1);
  }
  static EXPERTD_INLINE Totals fma(Totals a, Totals b, Totals c) { return _mm512_fmadd_ps(a, b, c); }
  static EXPERTD_INLINE Shorts dot_pairs(Bytes w, Bytes x) { return (Shorts)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
  static EXPERTD_INLINE Sums add_pairs(Shorts v) { return (Sums)_mm512_madd_epi16((__m512i)v, _mm512_set1_epi16(1)); }
  static EXPERTD_INLINE Bytes size_of(Bytes w) { return (Bytes)_mm512_abs_epi8((__m512i)w); }
  static EXPERTD_INLINE Bytes with_sign_of(Bytes x, Bytes w) { return w < 0 ? -x : x; }
#ifdef __AVX512VNNI__
  static EXPERTD_INLINE Sums add_dot(Sums sums, Bytes w, Bytes x) { return (Sums)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x); }
#endif
};
using Widest = TwoRows;
#else
using Widest = OneRow;
#endif

// Where column k of a group lies among its levels.
template <bool Paired>
constexpr int level_of(int k) {
  return Paired ? k / 8 * 8 + k % 2 * 4 + k % 8 / 2 : k;
}

template <bool Paired>
void quantise_superblock(const float* __restrict x, Superblock& __restrict out) {
  Whole sizes[8];
  EXPERTD_UNROLL for (int g = 0; g < 8; ++g) {
    const float* group = x + g * kGroupColumns;
    sizes[g] = larger(larger(size_bits(group), size_bits(group + 8)), larger(size_bits(group + 16), size_bits(group + 24)));
  }
  const Reals peaks = (Reals)reduce_lanes(sizes, larger), inverses = 127 / (peaks > 1e-30f ? peaks : 1e-30f);
  out.scale = peaks * (1.f / 127);  // which a NaN spoils
  LaneBytes order;
  EXPERTD_UNROLL for (int k = 0; k < 32; ++k) order[level_of<true>(k)] = k % 16;
  Lanes levels[8];
  for (int g = 0; g < 8; ++g) {
    Whole group[4];
    EXPERTD_UNROLL for (int i = 0; i < 4; ++i) group[i] = rounded(load<Reals>(x + g * kGroupColumns + 8 * i) * inverses[g]);
    levels[g] = Paired ? look_up(to_bytes(group), (Lanes)order) : to_bytes(group);
  }
  for (int half = 0; half < 2; ++half) {
    transpose(reinterpret_cast<const char*>(levels) + 16 * half, kGroupColumns, out.levels + 4 * half);
    OneRow::Shorts sums = {};
    EXPERTD_UNROLL for (int i = 0; i < 4; ++i) sums += OneRow::dot_pairs(LaneBytes{} + 1, (LaneBytes)out.levels[4 * half + i]);
    out.pair_sums[1 + half] = (Lanes)sums;
    out.minus_sums[1 + half] = -reals(OneRow::add_pairs(sums));
  }
  out.pair_sums[0] = (Lanes)((OneRow::Shorts)out.pair_sums[1] + (OneRow::Shorts)out.pair_sums[2]);
  out.minus_sums[0] = out.minus_sums[1] + out.minus_sums[2];
}

template <bool Paired>
void quantise_superblocks(const float* row, int64_t width, float* out) {
  Superblock* superblocks = reinterpret_cast<Superblock*>(out);
  int64_t k = 0;
  for (; k + kSuperblockColumns <= width; k += kSuperblockColumns) quantise_superblock<Paired>(row + k, *superblocks++);
  if (k == width) return;
  float padded[kSuperblockColumns] = {};
  std::memcpy(padded + kSuperblockColumns - (width - k), row + k, (width - k) * sizeof(float));
  quantise_superblock<Paired>(padded, *superblocks);
}

// Unpacked weights, in the vectors that products run on.
template <class V>
struct Held {
  typename V::Bytes levels[8];
  typename V::Totals scales[2], mins[2], zero_points;
};

template <class V, class Kind>
EXPERTD_INLINE Held<V> hold(const Unpacked& first, const Unpacked& last) {
  Held<V> held;
  EXPERTD_UNROLL for (int i = 0; i < 8; ++i) held.levels[i] = V::template join<typename V::Bytes>(first.levels[i], last.levels[i]);
  EXPERTD_UNROLL for (int half = 0; half < Kind::kHalves; ++half) {
    held.scales[half] = V::template join<typename V::Totals>(first.scales[half], last.scales[half]);
    if constexpr (Kind::kMins) held.mins[half] = V::template join<typename V::Totals>(first.mins[half], last.mins[half]);
  }
  if constexpr (Kind::kZeroPoints) held.zero_points = V::template join<typename V::Totals>(first.zero_points, last.zero_points);
  return held;
}

// The sums of (level - zero) * x over a superblock's groups, or over their halves. They are exact, however they are computed.
template <class V>
struct Dots {
  typename V::Totals halves[2];
};

template <class V, class Kind>
EXPERTD_INLINE typename V::Totals minus_sum_of(const Superblock& x, int half) {
  return V::template repeat<typename V::Totals>(x.minus_sums[Kind::kHalves - 1 + half]);
}

// Without VNNI, products are added in 16 bits for as many vectors as cannot overflow: a run.
template <class Kind>
struct Runs {
  static constexpr int kVectors = 8 / Kind::kHalves;  // that share a scale
  static constexpr int fitting(int level) { return INT16_MAX / (2 * 127 * level); }
#ifdef __AVX512VNNI__
  static constexpr bool kCentred = false, kSigned = false;
  static constexpr int kLength = kVectors;
#else
  // A sum that starts at -zero * x may wrap around on its way, as long as it ends in range.
  static constexpr bool kCentred = Kind::kZero && fitting(most(most(Kind::kZero, Kind::kHighest - Kind::kZero), 1)) >= kVectors;
  static constexpr int kFitting = kCentred ? kVectors : fitting(Kind::kHighest);
  static constexpr bool kSigned = kFitting == 0;  // two products of whole bytes would overflow, so the weight's sign moves to x
  static constexpr int kLength = kFitting >= kVectors ? kVectors : kFitting >= 4 ? 4 : kFitting >= 2 ? 2 : 1;
  static_assert(!kSigned || Kind::kZero == 128);
#endif
};

// A tile of `Cols` vectors of weights by `Rows` rows of x. Its sums advance together, so that none waits for another.
template <class V, class Kind, int Cols, int Rows>
EXPERTD_INLINE void dot_tile(const Held<V>* w, const Superblock* const* x, Dots<V> (*out)[Cols]) {
  using Bytes = typename V::Bytes;
  using Run = Runs<Kind>;
  EXPERTD_UNROLL for (int half = 0; half < Kind::kHalves; ++half) {
    typename V::Sums sums[Rows][Cols] = {};
    [[maybe_unused]] typename V::Shorts pairs[Rows][Cols];
    EXPERTD_UNROLL for (int step = 0; step < Run::kVectors; ++step) {
      EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
        Bytes own = V::template repeat<Bytes>(x[r]->levels[half * Run::kVectors + step]);
        if constexpr (Cols > 1) keep_in_register(own);
        EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) {
          const Bytes levels = w[c].levels[half * Run::kVectors + step];
#ifdef __AVX512VNNI__
          sums[r][c] = V::add_dot(sums[r][c], levels, own);
#else
          auto& pair = pairs[r][c];
          if (step % Run::kLength == 0) pair = typename V::Shorts{};
          if constexpr (Run::kSigned) pair += V::dot_pairs(V::size_of(levels ^ INT8_MIN), V::with_sign_of(own, levels ^ INT8_MIN));
          else pair += V::dot_pairs(levels, own);
          if ((step + 1) % Run::kLength) {
            keep_in_register(pair);
            continue;
          }
          if constexpr (Run::kCentred) pair -= V::template repeat<typename V::Shorts>(x[r]->pair_sums[Kind::kHalves - 1 + half]) * Kind::kZero;
          sums[r][c] += V::add_pairs(pair);
#endif
          keep_in_register(sums[r][c]);
        }
      }
    }
    EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
      EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) {
        auto& whole = out[r][c].halves[half] = __builtin_convertvector(sums[r][c], typename V::Totals);
        if constexpr (Kind::kZero && !Run::kCentred && !Run::kSigned) {
          whole = V::fma(minus_sum_of<V, Kind>(*x[r], half), typename V::Totals{} + Kind::kZero, whole);
        }
      }
    }
  }
}

template <class V, class Kind>
EXPERTD_INLINE typename V::Totals add_scaled(const Dots<V>& dots, const Held<V>& w, const Superblock& x, typename V::Totals totals) {
  using Totals = typename V::Totals;
  Totals product;
  EXPERTD_UNROLL for (int half = 0; half < Kind::kHalves; ++half) {
    const Totals minus_sum = minus_sum_of<V, Kind>(x, half);
    const Totals sums = Kind::kZeroPoints ? V::fma(minus_sum, w.zero_points, dots.halves[half]) : dots.halves[half];
    product = half ? V::fma(sums, w.scales[half], product) : sums * w.scales[half];
    if constexpr (Kind::kMins) product = V::fma(minus_sum, w.mins[half], product);
  }
  return V::fma(product, V::template repeat<Totals>(x.scale), totals);
}

}  // namespace
}  // namespace expertd
