// Latent attention: many heads share one wide key a token, whose last dimensions are also its value.
//
// Each lane is a head, so a key is stored once, and neither product needs a sum across lanes. The softmax is online,
// a block of the cache at a time, so a query's sums depend on its position alone.
#pragma once

#include "kv_cache.h"

namespace expertd {
namespace {

constexpr int kLatentSums = 8;  // vectors in registers

template <Format F>
char* latent_at(const AttentionJob& job, int64_t sequence, int64_t position) {
  const int64_t block = job.blocks[sequence * job.max_blocks + position / kBlockTokens];
  return job.cache.data + (block * kBlockTokens + position % kBlockTokens) * job.cache.padded_dim * bytes_of(F);
}

// sums[i] += the sum over n of scalars[i * across + n * along] * vectors[n], for `Count` values of i.
template <int Vectors, int Count>
EXPERTD_INLINE void accumulate(const float* scalars, int64_t across, int64_t along, const Floats (*vectors)[Vectors], int64_t length,
                               Floats (&sums)[Count][Vectors]) {
  for (int64_t n = 0; n < length; ++n, scalars += along) {
    EXPERTD_UNROLL for (int i = 0; i < Count; ++i) {
      const Floats scalar = splat(scalars[i * across]);
      EXPERTD_UNROLL for (int v = 0; v < Vectors; ++v) sums[i][v] = fma(scalar, vectors[n][v], sums[i][v]);
    }
  }
}

// One token's heads from `first` on, in so many vectors.
template <Format F, int Vectors>
void attend_latent_heads(const AttentionJob& job, int64_t token, int64_t first) {
  using Heads = Floats[Vectors];
  constexpr int kWidth = Vectors * kLanes, kAtOnce = kLatentSums / Vectors;
  const int64_t dim = job.cache.head_dim, padded = job.cache.padded_dim, values = job.cache.latent_dim;
  const int64_t sequence = sequence_of(job.starts, token), end = job.lengths[sequence] - (job.starts[sequence + 1] - 1 - token);
  const int64_t heads = least(kWidth, job.heads - first), held = (dim + round_up(values, kAtOnce)) * kWidth;
  float* memory = scratch(Scratch::task, held + kBlockTokens * padded + kAtOnce);
  std::memset(memory, 0, (held + kBlockTokens * padded + kAtOnce) * sizeof(float));
  Heads *queries = reinterpret_cast<Heads*>(memory), *y = queries + dim;
  float* keys = memory + held;
  for (int64_t h = 0; h < heads; ++h) {
    float rotated[kMaxHeadDim];
    rotate(job, token, first + h, rotated);
    for (int64_t d = 0; d < dim; ++d) memory[d * kWidth + h] = rotated[d] * job.scale;
  }

  Heads peak, total = {}, fading, weights[kBlockTokens];
  for (Floats& lanes : peak) lanes = splat(-INFINITY);
  for (int64_t position = 0; position < end; position += kBlockTokens) {
    const int64_t count = least(kBlockTokens, end - position);
    const char* stored = latent_at<F>(job, sequence, position);
    for (int64_t i = 0; i < count * padded; i += kLanes) store(keys + i, widen<F>(stored + i * bytes_of(F)));
    for (int64_t p = 0; p < count; p += kAtOnce) {
      Floats scores[kAtOnce][Vectors] = {};
      accumulate(keys + p * padded, padded, 1, queries, dim, scores);
      std::memcpy(weights + p, scores, sizeof scores);
    }
    for (int v = 0; v < Vectors; ++v) {
      Floats higher = peak[v];
      for (int64_t p = 0; p < count; ++p) higher = weights[p][v] > higher ? weights[p][v] : higher;
      fading[v] = exp(peak[v] - higher);
      peak[v] = higher;
      total[v] *= fading[v];
      for (int64_t p = 0; p < count; ++p) total[v] += weights[p][v] = exp(weights[p][v] - higher);
    }
    for (int64_t d = 0; d < values; d += kAtOnce) {
      Floats sums[kAtOnce][Vectors];
      EXPERTD_UNROLL for (int i = 0; i < kLatentSums; ++i) sums[i / Vectors][i % Vectors] = y[d + i / Vectors][i % Vectors] * fading[i % Vectors];
      accumulate(keys + dim - values + d, 1, padded, weights, count, sums);
      EXPERTD_UNROLL for (int i = 0; i < kLatentSums; ++i) y[d + i / Vectors][i % Vectors] = sums[i / Vectors][i % Vectors];
    }
  }
  for (int64_t h = 0; h < heads; ++h) {
    float* out = job.out + (token * job.heads + first + h) * values;
    for (int64_t d = 0; d < values; ++d) out[d] = y[d][h / kLanes][h % kLanes] / total[h / kLanes][h % kLanes];
  }
}

template <Format F>
void attend_latent_in(Team& team, const AttentionJob& job) {
  for (int64_t s = 0; s < job.sequences; ++s) {
    for (int64_t token = job.starts[s]; token < job.starts[s + 1]; ++token) {
      float rotated[kMaxHeadDim];
      rotate(job, token, job.heads, rotated);
      narrow<F>(rotated, job.cache.head_dim, latent_at<F>(job, s, job.lengths[s] - (job.starts[s + 1] - token)));
    }
  }
  // Two vectors of heads share each read of a key, unless that would leave a thread without a task.
  const int64_t tokens = job.starts[job.sequences];
  const int64_t width = tokens * pieces(job.heads, 2 * kLanes) < team.threads() ? kLanes : 2 * kLanes, parts = pieces(job.heads, width);
  team.each(tokens * parts, [&](int64_t task) {
    const int64_t first = task / tokens * width;
    with_count<2>(pieces(least(width, job.heads - first), kLanes), [&]<int Vectors>() {
      attend_latent_heads<F, Vectors>(job, task % tokens, first);
    });
  });
}

void attend_latent(Team& team, const AttentionJob& job) {
  if (job.cache.format == Format::float32) return attend_latent_in<Format::float32>(team, job);
  attend_latent_in<Format::float16>(team, job);
}

}  // namespace
}  // namespace expertd
