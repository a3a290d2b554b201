// Rows as integers on a binary grid. `expertd_kernels/fixed_point.py` describes them.
#pragma once

#include "matmul.h"

namespace expertd {
namespace {

constexpr int kPairsPerTask = 64;

// For an exponent that a float can have.
inline float power_of_two(int exponent) { return __builtin_bit_cast(float, (exponent + 127) << 23); }

// NaN counts as the largest.
inline float largest(const float* row, int64_t width) {
  int32_t bits = 0;
  for (int64_t n = 0; n < width; ++n) {
    const int32_t size = __builtin_bit_cast(int32_t, row[n]) & 0x7fffffff;
    bits = size > bits ? size : bits;
  }
  return __builtin_bit_cast(float, bits);
}

// The finest on which `size` takes no more than so many bits.
inline int grid_for(float size, int bits) {
  const int biased = __builtin_bit_cast(int32_t, size) >> 23 & 0xff;
  return biased == 0xff ? kNotFinite : most(biased - 126 - bits, kFinestGrid);
}

// Ties go to the even one. It holds up to 2^22.
inline int32_t nearest(float value) { return __builtin_bit_cast(int32_t, value + 0x1.8p23f) - 0x4b400000; }

void narrow_rows(Team& team, const float* x, int64_t rows, int64_t width, int16_t* out) {
  team.each(pieces(rows, kPairsPerTask), [=](int64_t task) {
    for (int64_t r = task * kPairsPerTask; r < least(rows, (task + 1) * kPairsPerTask); ++r) {
      const float* from = x + r * width;
      int16_t* to = out + r * (1 + width);
      const int grid = to[0] = grid_for(largest(from, width), kNarrowBits);
      if (grid == kNotFinite) {
        std::memset(to + 1, 0, width * sizeof *to);
        continue;
      }
      const float scale = power_of_two(-grid);
      for (int64_t n = 0; n < width; ++n) {
        const int32_t value = nearest(from[n] * scale);
        to[1 + n] = value > INT16_MAX ? INT16_MAX : value < -INT16_MAX ? -INT16_MAX : value;
      }
    }
  });
}

void widen_rows(const int16_t* x, int64_t rows, int64_t width, float* out) {
  for (int64_t r = 0; r < rows; ++r, x += 1 + width, out += width) {
    const int grid = x[0];
    const float scale = grid < kFinestGrid || grid >= kNotFinite ? NAN : power_of_two(grid);
    for (int64_t n = 0; n < width; ++n) out[n] = x[1 + n] * scale;
  }
}

// Each run of a token's pairs becomes one term, for as long as their sum cannot overflow. Returns the terms.
int64_t plan_terms(const FoldJob& job) {
  int64_t terms = 0;
  double bound = 0;
  for (int64_t p = 0; p < job.pairs; ++p) {
    const int grid = job.grids[p];
    const double size = grid == kNotFinite ? INFINITY : job.sizes[p] ? job.sizes[p] + double{power_of_two(grid)} : 0;
    if (terms && job.tokens[p] == job.tokens[p - 1]) {
      const int finest = least(job.terms[terms - 1].grid, grid);
      if (bound + size <= INT32_MAX * double{power_of_two(finest)}) {
        job.terms[terms - 1].grid = finest, job.terms[terms - 1].end = p + 1, bound += size;
        continue;
      }
    }
    job.terms[terms++] = {p, p + 1, grid}, bound = size;
  }
  return terms;
}

int64_t fold(Team& team, const FoldJob& job) {
  const int64_t width = job.width, tasks = pieces(job.pairs, kPairsPerTask);
  team.each(tasks, [&](int64_t task) {
    for (int64_t p = task * kPairsPerTask; p < least(job.pairs, (task + 1) * kPairsPerTask); ++p) {
      job.sizes[p] = fabsf(job.weights[p]) * largest(job.y + p * width, width);
      job.grids[p] = job.sizes[p] == 0 ? kNotFinite - 1 : grid_for(job.sizes[p], kTermBits);  // zeros lie on any
    }
  });
  const int64_t terms = plan_terms(job);
  team.each(tasks, [&, width](int64_t task) {
    for (int64_t t = terms * task / tasks; t < terms * (task + 1) / tasks; ++t) {
      const auto [first, end, grid] = job.terms[t];
      int32_t* head = job.out + t * (kTermHead + width);
      head[0] = job.tokens[first], head[1] = grid;
      int32_t* __restrict sum = head + kTermHead;
      std::memset(sum, 0, width * sizeof *sum);
      for (int64_t p = first; p < end && grid != kNotFinite; ++p) {
        if (job.sizes[p] == 0) continue;
        const float *y = job.y + p * width, weight = job.weights[p], scale = power_of_two(-job.grids[p]);
        const int shift = job.grids[p] - grid;
        for (int64_t n = 0; n < width; ++n) sum[n] += nearest(y[n] * weight * scale) << shift;
      }
    }
  });
  return terms;
}

// For grids too far apart for a double. The digits depend on the exact sum alone, and where a double can hold
// that, it holds each step towards it.
double sum_by_digits(const Term* first, const Term* end, int64_t column) {
  constexpr int kDigitBits = 16, kDigits = (kNotFinite - kFinestGrid) / kDigitBits + 1;
  int64_t digits[kDigits] = {};
  for (const Term* term = first; term < end; ++term) {
    const int place = term->grid - kFinestGrid;
    digits[place / kDigitBits] += int64_t{term->values[column]} << place % kDigitBits;
  }
  for (int d = 0; d + 1 < kDigits; ++d) digits[d + 1] += digits[d] >> kDigitBits, digits[d] &= (1 << kDigitBits) - 1;
  double sum = 0;
  for (int d = kDigits - 1; d >= 0; --d) sum += digits[d] * double{power_of_two(kFinestGrid + d * kDigitBits)};
  return sum;
}

void total_of(const Term* first, const Term* end, int64_t width, float* out) {
  int finest = kNotFinite, coarsest = kFinestGrid;
  for (const Term* term = first; term < end; ++term) finest = least(finest, term->grid), coarsest = most(coarsest, term->grid);
  if (coarsest == kNotFinite) {
    for (int64_t n = 0; n < width; ++n) out[n] = NAN;
  } else if (ldexp(end - first, coarsest - finest + 31) > 0x1p53) {
    for (int64_t n = 0; n < width; ++n) out[n] = sum_by_digits(first, end, n);
  } else {
    double* sums = reinterpret_cast<double*>(scratch(Scratch::task, 2 * width));
    std::memset(sums, 0, width * sizeof *sums);
    for (const Term* term = first; term < end; ++term) {
      const double scale = power_of_two(term->grid);
      for (int64_t n = 0; n < width; ++n) sums[n] += term->values[n] * scale;
    }
    for (int64_t n = 0; n < width; ++n) out[n] = sums[n];
  }
}

void total(Team& team, const TotalJob& job) {
  team.each(pieces(job.tokens, kRowsPerTask), [&](int64_t task) {
    for (int64_t t = task * kRowsPerTask; t < least(job.tokens, (task + 1) * kRowsPerTask); ++t) {
      total_of(job.terms + job.starts[t], job.terms + job.starts[t + 1], job.width, job.out + t * job.width);
    }
  });
}

}  // namespace
}  // namespace expertd
