// Integer products with the block formats, straight from their stored bytes.
//
// x is rounded to 8 bits in the same groups of 32 columns. A row's last superblock ends where the row does, so it may
// overlap the one before; x is zero there. Each lane adds its groups in order, and then the lanes are summed, so one
// row and many get the same bits.
#pragma once

#include "blocks.h"
#include "codebooks.h"
#include "panel.h"
#include "scales.h"
#include "wide_blocks.h"

namespace expertd {
namespace {

// A superblock of a row of x, laid out as `Unpacked` is.
struct Superblock {
  Lanes levels[8];
  Reals scale;
  Reals minus_sums[3];  // of the levels of each group, of its first half, and of its second
};

// An odd number of cache lines, or the rows of a panel would crowd a few of the L1 cache's sets.
constexpr int64_t superblocks_stride(int64_t width) { return (pieces(width, kSuperblockColumns) * sizeof(Superblock) | 64) / sizeof(float); }

// The vectors that products run on: one row of weights, or with AVX-512 two.
struct OneRow {
  using Bytes = LaneBytes;
  using Sums = Whole;
  using Totals = Reals;
  typedef int16_t Shorts __attribute__((vector_size(32)));
  static constexpr int kRows = 1;

  template <class Vector, class From>
  static EXPERTD_INLINE Vector repeat(const From& x) { return (Vector)x; }
  template <class Vector, class From>
  static EXPERTD_INLINE Vector join(const From& first, const From&) { return (Vector)first; }
#ifdef __AVX2__
  static EXPERTD_INLINE Totals fma(Totals a, Totals b, Totals c) { return _mm256_fmadd_ps(a, b, c); }
  static EXPERTD_INLINE Shorts dot_pairs(Bytes w, Bytes x) { return (Shorts)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
  static EXPERTD_INLINE Sums add_pairs(Shorts v) { return (Sums)_mm256_madd_epi16((__m256i)v, _mm256_set1_epi16(1)); }
  static EXPERTD_INLINE Bytes with_sign_of(Bytes x, Bytes w) { return (Bytes)_mm256_sign_epi8((__m256i)x, (__m256i)w); }
#else
  typedef uint16_t Pairs __attribute__((vector_size(32)));
  static EXPERTD_INLINE Totals fma(Totals a, Totals b, Totals c) { return a * b + c; }
  static EXPERTD_INLINE Shorts dot_pairs(Bytes w, Bytes x) {
    return (Shorts)((Pairs)w & 0xff) * ((Shorts)((Pairs)x << 8) >> 8) + (Shorts)((Pairs)w >> 8) * ((Shorts)x >> 8);
  }
  static EXPERTD_INLINE Sums add_pairs(Shorts v) { return ((Sums)v >> 16) + ((Sums)((Lanes)v << 16) >> 16); }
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
  typedef int16_t Shorts __attribute__((vector_size(64)));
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
  static EXPERTD_INLINE Bytes with_sign_of(Bytes x, Bytes w) { return w < 0 ? -x : x; }
#ifdef __AVX512VNNI__
  static EXPERTD_INLINE Sums add_dot(Sums sums, Bytes w, Bytes x) { return (Sums)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x); }
#endif
};
using Widest = TwoRows;
constexpr int kHeld = 2;  // vectors of weights that the registers hold at once
#else
using Widest = OneRow;
constexpr int kHeld = 1;
#endif

// Unpacked weights, in registers.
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

template <class V, class Kind>
EXPERTD_INLINE typename V::Totals less_zero(typename V::Sums sums, typename V::Totals minus_sum) {
  using Totals = typename V::Totals;
  const Totals whole = __builtin_convertvector(sums, Totals);
  return Kind::kZero ? V::fma(minus_sum, Totals{} + Kind::kZero, whole) : whole;
}

// Each lane's sum of (level - zero) * x, over `Count` vectors. It is exact, however it is computed.
template <class V, class Kind, int Count>
EXPERTD_INLINE typename V::Totals dot(const typename V::Bytes* w, const Lanes* x, typename V::Totals minus_sum) {
  using Bytes = typename V::Bytes;
  typename V::Sums sums = {};
#ifdef __AVX512VNNI__
  typename V::Sums chains[3 - V::kRows] = {};  // one row has too little else to do while it waits for a sum
  EXPERTD_UNROLL for (int i = 0; i < Count; ++i) {
    auto& chain = chains[i % (3 - V::kRows)];
    chain = V::add_dot(chain, w[i], V::template repeat<Bytes>(x[i]));
  }
  EXPERTD_UNROLL for (const auto& chain : chains) sums += chain;
#else
  constexpr int fit = INT16_MAX / (2 * 127 * Kind::kHighest), run = fit >= Count ? Count : fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
  EXPERTD_UNROLL for (int first = 0; first < Count; first += run) {
    typename V::Shorts pairs = {};
    EXPERTD_UNROLL for (int i = first; i < first + run; ++i) {
      const Bytes own = V::template repeat<Bytes>(x[i]);
      if constexpr (fit == 0) {  // two products of whole bytes would overflow, so the weight's sign moves to x
        static_assert(Kind::kZero == 128);
        const Bytes value = w[i] ^ INT8_MIN;
        pairs = V::dot_pairs(V::with_sign_of(value, value), V::with_sign_of(own, value));
      } else {
        pairs += V::dot_pairs(w[i], own);
      }
    }
    sums += V::add_pairs(pairs);
  }
  if constexpr (fit == 0) return __builtin_convertvector(sums, typename V::Totals);
#endif
  return less_zero<V, Kind>(sums, minus_sum);
}

// The sums of a superblock's groups, or of their halves.
template <class V>
struct Dots {
  typename V::Totals halves[2];
};

template <class V, class Kind>
EXPERTD_INLINE typename V::Totals minus_sum_of(const Superblock& x, int half) {
  return V::template repeat<typename V::Totals>(x.minus_sums[Kind::kHalves - 1 + half]);
}

template <class V, class Kind>
EXPERTD_INLINE Dots<V> dots(const Held<V>& w, const Superblock& x) {
  constexpr int count = 8 / Kind::kHalves;
  Dots<V> dots;
  EXPERTD_UNROLL for (int half = 0; half < Kind::kHalves; ++half) {
    dots.halves[half] = dot<V, Kind, count>(w.levels + half * count, x.levels + half * count, minus_sum_of<V, Kind>(x, half));
  }
  return dots;
}

template <Format F, class Kind>
EXPERTD_INLINE Dots<OneRow> wide_dots(const char* stored, const Superblock& x) {
  constexpr int count = 8 / Kind::kHalves;
  Dots<OneRow> dots;
  EXPERTD_UNROLL for (int half = 0; half < Kind::kHalves; ++half) {
    dots.halves[half] = less_zero<OneRow, Kind>(wide_dot<F, count>(stored, x.levels, half * count), minus_sum_of<OneRow, Kind>(x, half));
  }
  return dots;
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

// Where column k of a group lies among its levels.
template <bool Paired>
constexpr int level_of(int k) {
  return Paired ? k / 8 * 8 + k % 2 * 4 + k % 8 / 2 : k;
}

template <bool Paired>
void quantise_superblock(const float* __restrict x, Superblock& __restrict out) {
  int8_t levels[kSuperblockColumns];
  for (int g = 0; g < 8; ++g) {
    const float* group = x + g * kGroupColumns;
    int32_t size = 0;  // compared as bits, so that a NaN wins, and spoils the scale
    for (int k = 0; k < kGroupColumns; ++k) size = static_cast<int32_t>(most(size, load<int32_t>(group + k) & 0x7fffffff));
    const float peak = load<float>(&size), inverse = 127 / (peak > 1e-30f ? peak : 1e-30f);
    out.scale[g] = peak * (1.f / 127);
    for (int k = 0; k < kGroupColumns; ++k) {
      const float shifted = group[k] * inverse + 0x1.8p23f;  // the nearest integer, in the low bits
      levels[g * kGroupColumns + k] = static_cast<int8_t>(load<int32_t>(&shifted));
    }
  }
  if constexpr (Paired) {
    LaneBytes order;
    EXPERTD_UNROLL for (int k = 0; k < 32; ++k) order[level_of<true>(k)] = k % 16;
    for (int k = 0; k < kSuperblockColumns; k += 32) store(levels + k, look_up(load<Lanes>(levels + k), (Lanes)order));
  }
  const LaneBytes ones = LaneBytes{} + 1, halves_ones[] = {ones, ones, ones, ones};
  for (int half = 0; half < 2; ++half) {
    transpose(reinterpret_cast<const char*>(levels) + 16 * half, kGroupColumns, out.levels + 4 * half);
    out.minus_sums[1 + half] = -dot<OneRow, Levels<1, 0>, 4>(halves_ones, out.levels + 4 * half, Reals{});
  }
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

constexpr int kBlockRows = 8;  // of weights, in a tile

// Up to kBlockRows rows of a matrix. It widens their scales, and pads rows that are shorter than a superblock.
template <Format F>
class BlockRows {
  static constexpr int64_t kBytes = kSuperblockColumns / traits(F).values * traits(F).bytes;
  static constexpr int64_t kUnit = kGroupColumns / Blocks<F>::kHalves, kLead = kSuperblockColumns / kUnit;
  static constexpr bool kMayOverlap = traits(F).values < kSuperblockColumns;

 public:
  const int64_t superblocks;

  explicit BlockRows(const Matrix& w)
      : superblocks(pieces(w.cols, kSuperblockColumns)), w_(w), pitch_(row_bytes(w)), stride_(kLead + expanded_size(w.cols, kUnit)) {
    if constexpr (traits(F).scales_apart) {
      scales_ = scratch(Scratch::scales, 2 * kBlockRows * stride_) + kLead;
      for (int c = 0; pitch_ < kBytes && c < 2 * kBlockRows; ++c) std::memset(scales_ + c * stride_ - kLead, 0, kLead * sizeof(float));
      if (w.scaling.zeros) zeros_ = scales_ + kBlockRows * stride_;
    }
  }

  // Makes that row of the matrix row c.
  EXPERTD_INLINE void take(int c, int64_t row) {
    rows_[c] = w_.data + row * pitch_;
    if (kMayOverlap && pitch_ < kBytes) {
      std::memset(padded_[c], 0, kBytes);
      rows_[c] = static_cast<char*>(std::memcpy(padded_[c] + kBytes - pitch_, rows_[c], pitch_));
    }
    if constexpr (traits(F).scales_apart) {
      expand_scales(w_, row, kUnit, Blocks<F>::kScaleFactor, scales_ + c * stride_);
      if (zeros_) expand_zeros(w_, row, kUnit, zeros_ + c * stride_);
    }
  }

  EXPERTD_INLINE int64_t first_column(int64_t superblock) const { return least(superblock * kSuperblockColumns, w_.cols - kSuperblockColumns); }

  EXPERTD_INLINE const char* bytes(int c, int64_t superblock) const {
    return rows_[c] + (kMayOverlap ? least(superblock * kBytes, pitch_ - kBytes) : superblock * kBytes);
  }

  EXPERTD_INLINE Unpacked unpack(int c, int64_t superblock) const {
    Stored stored{bytes(c, superblock), nullptr, nullptr, w_.codebook};
    if constexpr (traits(F).scales_apart) {
      const int64_t at = c * stride_ + least(superblock * kLead, w_.cols / kUnit - kLead);
      stored.scales = scales_ + at, stored.zeros = zeros_ ? zeros_ + at : nullptr;
    }
    Unpacked out;
    Blocks<F>::unpack(stored, out);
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
  const int64_t pitch_, stride_;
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

// One row of x. Weights go from memory through registers alone. A row's sums are scaled a row or two later, when they are
// ready: instructions that wait for them would fill the processor's scheduler.
template <Format F>
void multiply_one(const Superblock* x, const Matrix& w, const char* next, float* out) {
  using Kind = typename Blocks<F>::Kind;
  constexpr int kLag = kLanes > 8 ? 2 : 1;  // AVX2 has half the registers to hold sums in
  BlockRows<F> rows(w);
  const int64_t pitch = row_bytes(w), lead = lead_rows(pitch);
  for (int64_t first = 0; first < w.rows; first += kBlockRows) {
    Reals totals[kBlockRows] = {};
    for (int c = 0; c < kBlockRows; ++c) rows.take(c, least(first + c, w.rows - 1));
    const char* ahead = row_ahead(w, pitch, first, lead, next);
    for (int64_t s = 0; s < rows.superblocks; ++s) {
      const auto held = [&](int c) __attribute__((always_inline)) {
        const Unpacked unpacked = rows.unpack(c, s);
        return hold<OneRow, Kind>(unpacked, unpacked);
      };
      Dots<OneRow> sums[kBlockRows];
      EXPERTD_UNROLL for (int c = 0; c < kBlockRows + kLag; ++c) {
        if (c < kBlockRows) {
          ahead = rows.prefetch(ahead);
          if constexpr (HasWideLevels<F>) sums[c] = wide_dots<F, Kind>(rows.bytes(c, s), x[s]);
          else sums[c] = dots<OneRow, Kind>(held(c), x[s]);
        }
        if (c >= kLag) totals[c - kLag] = add_scaled<OneRow, Kind>(sums[c - kLag], held(c - kLag), x[s], totals[c - kLag]);
      }
    }
    store(out + first, sum_lanes(totals));
  }
}

// Several rows of x. Each superblock of weights is unpacked once, and all of them meet it.
template <Format F>
void multiply_many(const Panel& x, const Matrix& w, const char* next, Products& out) {
  using Kind = typename Blocks<F>::Kind;
  using V = Widest;
  BlockRows<F> rows(w);
  alignas(64) Reals totals[kPanelRows][kBlockRows];
  const int64_t pitch = row_bytes(w), lead = lead_rows(pitch), count = x.count;
  for (int64_t first = 0; first < w.rows; first += kBlockRows) {
    for (int c = 0; c < kBlockRows; ++c) rows.take(c, least(first + c, w.rows - 1));
    std::memset(totals, 0, count * sizeof totals[0]);
    const char* ahead = row_ahead(w, pitch, first, lead, next);
    for (int64_t s = 0; s < rows.superblocks; ++s) {
      _Pragma("GCC unroll 1") for (int c = 0; c < kBlockRows; c += kHeld * V::kRows) {
        Held<V> held[kHeld];
        EXPERTD_UNROLL for (int h = 0; h < kHeld; ++h) {
          Unpacked unpacked[V::kRows];
          EXPERTD_UNROLL for (int i = 0; i < V::kRows; ++i) ahead = rows.prefetch(ahead), unpacked[i] = rows.unpack(c + h * V::kRows + i, s);
          held[h] = hold<V, Kind>(unpacked[0], unpacked[V::kRows - 1]);
        }
        for (int64_t r = 0; r < count; ++r) {
          const Superblock& own = reinterpret_cast<const Superblock*>(x.rows[r])[s];
          V::Totals *to = reinterpret_cast<V::Totals*>(&totals[r][c]), sums[kHeld];
          EXPERTD_UNROLL for (int h = 0; h < kHeld; ++h) sums[h] = add_scaled<V, Kind>(dots<V, Kind>(held[h], own), held[h], own, load<V::Totals>(to + h));
          EXPERTD_UNROLL for (int h = 0; h < kHeld; ++h) store(to + h, sums[h]);
        }
      }
    }
    for (int64_t r = 0; r < count; ++r) store(out[r] + first, sum_lanes(totals[r]));
  }
}

template <Format F>
void multiply_blocks(const Panel& x, const Matrix& w, const char* next, Products& out) {
  if constexpr (kLanes >= 8 && !traits(F).codebook_bytes) {  // for the others it would gain little, and be slow to compile
    if (x.count == 1) return multiply_one<F>(reinterpret_cast<const Superblock*>(x.rows[0]), w, next, out[0]);
  }
  multiply_many<F>(x, w, next, out);
}

template <Format F>
void widen_blocks(const Matrix& w, int64_t row, float* out) {
  using Kind = typename Blocks<F>::Kind;
  BlockRows<F> rows(w);
  rows.take(0, row);
  for (int64_t s = 0; s < rows.superblocks; ++s) {
    const Unpacked unpacked = rows.unpack(0, s);
    const int64_t first = rows.first_column(s);
    for (int64_t k = most(-first, 0); k < kSuperblockColumns; ++k) {
      const int g = k / kGroupColumns, at = level_of<traits(F).input == Input::paired_superblocks>(k % kGroupColumns);
      const int half = at * Kind::kHalves / kGroupColumns, level = unpacked.levels[at / 4][g] >> at % 4 * 8 & 0xff;
      out[first + k] = unpacked.scales[half][g] * (level - Kind::kZero - (Kind::kZeroPoints ? unpacked.zero_points[g] : 0));
      if constexpr (Kind::kMins) out[first + k] -= unpacked.mins[half][g];
    }
  }
}

}  // namespace
}  // namespace expertd
