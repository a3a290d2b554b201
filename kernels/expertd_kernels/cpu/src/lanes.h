// Vectors of eight 32-bit lanes, in every build, and the shuffles that bring stored bytes into them.
//
// A shuffle treats each half of a vector on its own, as AVX2 does.
#pragma once

#include "simd.h"

namespace expertd {
namespace {

typedef uint32_t Lanes __attribute__((vector_size(32)));
typedef int32_t Whole __attribute__((vector_size(32)));
typedef float Reals __attribute__((vector_size(32)));
typedef int8_t LaneBytes __attribute__((vector_size(32)));
typedef uint32_t HalfLanes __attribute__((vector_size(16)));
typedef uint16_t EightHalves __attribute__((vector_size(16)));

constexpr Lanes kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7};

constexpr uint32_t each_byte(uint8_t value) { return value * 0x01010101u; }

template <class Vector>
EXPERTD_INLINE Reals reals(Vector v) {
  return __builtin_convertvector((Whole)v, Reals);
}

// 16 bytes from each place.
EXPERTD_INLINE Lanes load_two(const char* low, const char* high) {
#ifdef __AVX2__
  return (Lanes)_mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(low)), load<__m128i>(high), 1);
#else
  const HalfLanes halves[] = {load<HalfLanes>(low), load<HalfLanes>(high)};
  return load<Lanes>(halves);
#endif
}

// Lanes A and B of a, and then lanes C and D of b.
template <int A, int B, int C, int D>
EXPERTD_INLINE Lanes pick(Lanes a, Lanes b) {
#ifdef __AVX2__
  return (Lanes)_mm256_shuffle_ps((__m256)a, (__m256)b, A | B << 2 | C << 4 | D << 6);
#else
  return Lanes{a[A], a[B], b[C], b[D], a[4 + A], a[4 + B], b[4 + C], b[4 + D]};
#endif
}

// Lane i of a twice, and then that of b.
EXPERTD_INLINE Lanes spread(Lanes a, Lanes b, int i) {
  return i == 0 ? pick<0, 0, 0, 0>(a, b) : i == 1 ? pick<1, 1, 1, 1>(a, b) : i == 2 ? pick<2, 2, 2, 2>(a, b) : pick<3, 3, 3, 3>(a, b);
}

// Lane g of out[i] gets word i of the 16 bytes at `from + g * stride`.
EXPERTD_INLINE void transpose(const char* from, int64_t stride, Lanes* out) {
  Lanes rows[4];
  EXPERTD_UNROLL for (int g = 0; g < 4; ++g) rows[g] = load_two(from + g * stride, from + (g + 4) * stride);
  const Lanes a = pick<0, 1, 0, 1>(rows[0], rows[1]), b = pick<0, 1, 0, 1>(rows[2], rows[3]);
  const Lanes c = pick<2, 3, 2, 3>(rows[0], rows[1]), d = pick<2, 3, 2, 3>(rows[2], rows[3]);
  out[0] = pick<0, 2, 0, 2>(a, b), out[1] = pick<1, 3, 1, 3>(a, b);
  out[2] = pick<0, 2, 0, 2>(c, d), out[3] = pick<1, 3, 1, 3>(c, d);
}

// Each byte of `indices`, which is below 16, picks a byte of its half of `table`.
EXPERTD_INLINE Lanes look_up(Lanes table, Lanes indices) {
#ifdef __AVX2__
  return (Lanes)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#else
  LaneBytes found;
  for (int i = 0; i < 32; ++i) found[i] = ((LaneBytes)table)[(i & 16) + ((LaneBytes)indices)[i]];
  return (Lanes)found;
#endif
}

// Byte j of a lane is all ones if bit 4i + j of that lane is set.
EXPERTD_INLINE Lanes bits_to_bytes(Lanes bits, int i) {
  const Lanes bytes = look_up(bits, (kLaneNumbers % 4 * 4 + i / 2) * each_byte(1));
  const LaneBytes wanted = (LaneBytes)(Lanes{} + (0x08040201u << i % 2 * 4));
  return (Lanes)(((LaneBytes)bytes & wanted) == wanted);
}

EXPERTD_INLINE Lanes from_bytes(uint64_t bytes) {
#if defined(__AVX2__)
  return (Lanes)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes));
#else
  Lanes lanes;
  for (int g = 0; g < 8; ++g) lanes[g] = bytes >> 8 * g & 0xff;
  return lanes;
#endif
}

EXPERTD_INLINE Lanes from_shorts(EightHalves shorts) {
#ifdef __AVX2__
  return (Lanes)_mm256_cvtepu16_epi32((__m128i)shorts);
#else
  return __builtin_convertvector(shorts, Lanes);
#endif
}

EXPERTD_INLINE Reals from_halves(EightHalves halves) {
#ifdef __AVX2__
  return _mm256_cvtph_ps((__m128i)halves);
#else
  const char* stored = reinterpret_cast<const char*>(&halves);
  const Floats both[] = {widen<Format::float16>(stored), widen<Format::float16>(stored + 8)};
  return load<Reals>(both);
#endif
}

// Lane g gets the value at `from + g * stride`.
template <class Vector, class Value>
EXPERTD_INLINE Vector gather(const char* from, int64_t stride) {
  if (stride == sizeof(Value)) return load<Vector>(from);
  const auto at = [&](int g) { return load<Value>(from + g * stride); };
  return Vector{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
}

EXPERTD_INLINE Reals halves_at(const char* from, int64_t stride) { return from_halves(gather<EightHalves, uint16_t>(from, stride)); }
EXPERTD_INLINE Reals half_at(const char* from) { return from_halves(EightHalves{} + load<uint16_t>(from)); }

// Lane c gets the lanes of v[c], combined by a fixed tree.
template <class Vector, class Combine>
EXPERTD_INLINE Vector reduce_lanes(const Vector (&v)[8], const Combine& combine) {
  const auto neighbours = [&](Vector a, Vector b) {
    return combine((Vector)pick<0, 2, 0, 2>((Lanes)a, (Lanes)b), (Vector)pick<1, 3, 1, 3>((Lanes)a, (Lanes)b));
  };
  const Vector a = neighbours(neighbours(v[0], v[1]), neighbours(v[2], v[3]));
  const Vector b = neighbours(neighbours(v[4], v[5]), neighbours(v[6], v[7]));
#ifdef __AVX2__
  return combine((Vector)_mm256_blend_ps((__m256)a, (__m256)b, 0xf0), (Vector)_mm256_permute2f128_ps((__m256)a, (__m256)b, 0x21));
#else
  return combine(Vector{a[0], a[1], a[2], a[3], b[4], b[5], b[6], b[7]}, Vector{a[4], a[5], a[6], a[7], b[0], b[1], b[2], b[3]});
#endif
}

EXPERTD_INLINE Reals sum_lanes(const Reals (&v)[8]) {
  return reduce_lanes(v, [](Reals a, Reals b) { return a + b; });
}

// Sizes are compared as bits, so that a NaN wins.
EXPERTD_INLINE Whole size_bits(const float* from) { return load<Whole>(from) & 0x7fffffff; }
EXPERTD_INLINE Whole larger(Whole a, Whole b) { return a > b ? a : b; }

// The nearest integers, which are below 2^22. Ties go to the even one.
EXPERTD_INLINE Whole rounded(Reals v) { return (Whole)(v + 0x1.8p23f) - 0x4b400000; }

// In order. Each must fit a signed byte.
EXPERTD_INLINE Lanes to_bytes(const Whole (&v)[4]) {
#ifdef __AVX2__
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]), _mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]));
  return (Lanes)_mm256_permutevar8x32_epi32(bytes, (__m256i)Lanes{0, 4, 1, 5, 2, 6, 3, 7});
#else
  LaneBytes bytes;
  for (int i = 0; i < 32; ++i) bytes[i] = static_cast<int8_t>(v[i / 8][i % 8]);
  return (Lanes)bytes;
#endif
}

}  // namespace
}  // namespace expertd
