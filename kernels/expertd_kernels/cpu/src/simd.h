// Vectors of the width that this build was compiled for.
//
// Everything has internal linkage, and no template of the standard library is used: the linker
// would be free to give the portable build an AVX-512 copy of it. Contraction is off, so a
// multiply and an add fuse where `fma` says so and nowhere else.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define EXPERTD_INLINE inline __attribute__((always_inline))
#define EXPERTD_UNROLL _Pragma("GCC unroll 32")

namespace expertd {
namespace {

// A tile's accumulators fill three quarters of the registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 6, kTileCols = 4;
#define EXPERTD_EVEN 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define EXPERTD_ODD 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 4, kTileCols = 3;
#define EXPERTD_EVEN 0, 2, 4, 6, 8, 10, 12, 14
#define EXPERTD_ODD 1, 3, 5, 7, 9, 11, 13, 15
#else
constexpr int kLanes = 4, kTileRows = 4, kTileCols = 3;
#define EXPERTD_EVEN 0, 2, 4, 6
#define EXPERTD_ODD 1, 3, 5, 7
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int16_t SignedHalves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t pieces(int64_t n, int64_t size) { return (n + size - 1) / size; }
constexpr int64_t round_up(int64_t n, int64_t size) { return pieces(n, size) * size; }
constexpr int64_t bytes_of(Format format) { return traits(format).bytes; }

template <class Vector = Floats>
EXPERTD_INLINE Vector load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class Vector>
EXPERTD_INLINE void store(void* to, Vector v) {
  std::memcpy(to, &v, sizeof v);
}

// To an aligned address. It saves the read of the line that an ordinary store would make first.
EXPERTD_INLINE void store_past_caches(void* to, Floats v) {
#if defined(__AVX512F__)
  _mm512_stream_ps(static_cast<float*>(to), v);
#elif defined(__AVX2__)
  _mm256_stream_ps(static_cast<float*>(to), v);
#else
  store(to, v);
#endif
}

EXPERTD_INLINE void finish_stores_past_caches() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// The first `count` floats, or a whole vector if there are more. Other lanes read as zero.
EXPERTD_INLINE Floats load_some(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Floats v = {};
  if (count > 0) std::memcpy(&v, from, count * sizeof(float));
  return v;
}

EXPERTD_INLINE void store_some(float* to, Floats v, int64_t count) {
  if (count >= kLanes) return store(to, v);
  std::memcpy(to, &v, count * sizeof(float));
}

template <class Vector>
EXPERTD_INLINE void keep_in_register([[maybe_unused]] Vector& v) {
#ifdef __AVX2__
  asm("" : "+v"(v));  // or the compiler reorders exact sums, and runs out of registers
#endif
}

EXPERTD_INLINE Floats splat(float value) { return value - Floats{}; }

EXPERTD_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// The even or odd lanes of a, then those of b.
#ifdef __clang__
EXPERTD_INLINE Floats even(Floats a, Floats b) { return __builtin_shufflevector(a, b, EXPERTD_EVEN); }
EXPERTD_INLINE Floats odd(Floats a, Floats b) { return __builtin_shufflevector(a, b, EXPERTD_ODD); }
#else
EXPERTD_INLINE Floats even(Floats a, Floats b) { return __builtin_shuffle(a, b, Ints{EXPERTD_EVEN}); }
EXPERTD_INLINE Floats odd(Floats a, Floats b) { return __builtin_shuffle(a, b, Ints{EXPERTD_ODD}); }
#endif

// Sums the lanes of each of N vectors, by a tree that is the same for every N and every position.
template <int N, int Lanes = kLanes>
EXPERTD_INLINE void sum_each(const Floats (&v)[N], float* sums) {
  if constexpr (Lanes == 1) {
    std::memcpy(sums, v, sizeof v);
#if defined(__AVX2__) && !defined(__AVX512F__)
  } else if constexpr (Lanes == 8) {  // a shuffle within a vector's halves is far cheaper than one across them
    const auto at = [&](int i) { return v[least(i, N - 1)]; };
    const auto neighbours = [](Floats a, Floats b) { return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd); };
    EXPERTD_UNROLL for (int i = 0; i < N; i += 4) {
      const Floats halves = neighbours(neighbours(at(i), at(i + 1)), neighbours(at(i + 2), at(i + 3)));
      _mm_storeu_ps(sums + i, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
    }
#endif
  } else {
    Floats halved[(N + 1) / 2];
    EXPERTD_UNROLL for (int i = 0; i < N; i += 2) {
      const Floats a = v[i], b = v[least(i + 1, N - 1)];
      halved[i / 2] = even(a, b) + odd(a, b);
    }
    sum_each<(N + 1) / 2, Lanes / 2>(halved, sums);
  }
}

EXPERTD_INLINE float sum(Floats v) {
  float sums[kLanes];
  sum_each({v}, sums);
  return sums[0];
}

EXPERTD_INLINE Floats from_float16(Halves h) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)h);
#else
  const Words bits = __builtin_convertvector(h, Words), size = (bits & 0x7fff) << 13;
  const Words finite = (Words)((Floats)size * 0x1p112f);  // moves the exponent's bias
  return (Floats)((size >= 0x0f800000 ? size | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
}

// Rounds to the nearest, ties to even. What is too large becomes the largest finite value.
EXPERTD_INLINE Halves to_float16(Floats v) {
  v = v > 65504.f ? splat(65504.f) : v < -65504.f ? splat(-65504.f) : v;
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  const Words size = (Words)v & 0x7fffffff;
  const Words normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  const Words tiny = (Words)((Floats)size + 0.5f) - 0x3f000000;  // the addition rounds to 2^-24
  const Words bits = v != v ? Words{} + 0x7e00 : size < 0x38800000 ? tiny : normal;
  return __builtin_convertvector(bits | ((Words)v >> 16 & 0x8000), Halves);
#endif
}

EXPERTD_INLINE Words widen_bytes(const char* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  return __builtin_convertvector(load<Bytes>(from), Words);
#endif
}

EXPERTD_INLINE Words widen_halves(const char* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
  return __builtin_convertvector(load<Halves>(from), Words);
#endif
}

// FP8 becomes a float16 by shifts alone, and is then smaller by this factor.
constexpr float kFloat8Factor = 256;

// Of the high byte of each half.
EXPERTD_INLINE Floats from_high_float8(Halves pairs) { return from_float16((Halves)((SignedHalves)pairs >> 1) & 0xbf80); }

// The even or odd ones of 2 * kLanes values in FP8, without that factor.
template <bool Odd>
EXPERTD_INLINE Floats small_float8(const char* from) {
  return from_high_float8(Odd ? load<Halves>(from) : load<Halves>(from) << 8);
}

// kLanes stored values, in order.
template <Format F>
EXPERTD_INLINE Floats widen(const char* from) {
  if constexpr (F == Format::float32) return load(from);
  if constexpr (F == Format::float16) return from_float16(load<Halves>(from));
  if constexpr (F == Format::float8_e4m3fn) return from_high_float8(__builtin_convertvector(load<Bytes>(from), Halves) << 8) * kFloat8Factor;
  return (Floats)(widen_halves(from) << 16);
}

// The even or odd ones of 2 * kLanes stored values. For bfloat16 that is one instruction.
template <Format F, bool Odd>
EXPERTD_INLINE Floats widen_alternate(const char* from) {
  if constexpr (F == Format::bfloat16) {
    const Words both = load<Words>(from);
    return (Floats)(Odd ? both & 0xffff0000 : both << 16);
  } else {
    const Floats a = widen<F>(from), b = widen<F>(from + kLanes * bytes_of(F));
    return Odd ? odd(a, b) : even(a, b);
  }
}

// e^x to about 2 ulp: 2^n times a Taylor series on [-ln 2 / 2, ln 2 / 2]. Zero below -87.
EXPERTD_INLINE Floats exp(Floats x) {
  const Floats bounded = x > 88.f ? splat(88.f) : x < -87.f ? splat(-87.f) : x;
  const Floats shifted = fma(bounded, splat(1.44269504f), splat(0x1.8p23f));  // n in the low bits
  const Floats n = shifted - 0x1.8p23f;
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  constexpr float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  Floats series = splat(1.f / 5040);
  EXPERTD_UNROLL for (float term : terms) series = fma(series, r, splat(term));
  return x < -87.f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

// The sequence that a row of a step belongs to.
inline int64_t sequence_of(const int32_t* starts, int64_t row) {
  int64_t sequence = 0;
  while (starts[sequence + 1] <= row) ++sequence;
  return sequence;
}

// Calls body.operator()<N>() with N = count, for a count from 1 to Max.
template <int Max, class Body>
EXPERTD_INLINE void with_count(int64_t count, const Body& body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_count<Max - 1>(count, body);
  }
  body.template operator()<Max>();
}

template <class Body>
EXPERTD_INLINE void with_format(Format format, const Body& body) {
  if (format == Format::bfloat16) return body.template operator()<Format::bfloat16>();
  if (format == Format::float16) return body.template operator()<Format::float16>();
  body.template operator()<Format::float32>();
}

}  // namespace
}  // namespace expertd
