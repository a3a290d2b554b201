// Where keys and values lie in the paged cache, and how they get there: normalised, rotated, and rounded to its format.
#pragma once

#include "norm.h"

namespace expertd {
namespace {

// One key-value head of one sequence.
template <Format F>
struct Head {
  static constexpr int64_t size = bytes_of(F);
  const Cache& cache;
  const int32_t* blocks;
  int64_t index;

  char* block(int64_t position, int half) const {
    const int64_t head = blocks[position / kBlockTokens] * cache.kv_heads + index;
    return cache.data + (2 * head + half) * kBlockTokens * cache.padded_dim * size;
  }
  // Dimension d of this key lies d * kBlockTokens values further on.
  char* key(int64_t position) const { return block(position, 0) + position % kBlockTokens * size; }
  char* value(int64_t position) const {
    return block(position, 1) + position % kBlockTokens * cache.padded_dim * size;
  }
};

// One of a token's queries, keys and values, counted in that order. If it has a norm, it is put in `room`.
const float* head_of(const AttentionJob& job, int64_t token, int64_t head, float (&room)[kMaxHeadDim]) {
  const int64_t cached = job.cache.latent_dim ? 1 : 2 * job.cache.kv_heads;
  const float* given = job.qkv + (token * (job.heads + cached) + head) * job.cache.head_dim;
  const Norm& norm = job.norms[head < job.heads ? 0 : head < job.heads + job.cache.kv_heads ? 1 : 2];
  if (norm.weight) normalize(given, job.cache.head_dim, norm, room);
  return norm.weight ? room : given;
}

void rotate(const AttentionJob& job, int64_t token, int64_t head, float* __restrict out) {
  const int64_t half = job.rotary_half;
  float room[kMaxHeadDim];
  const float *x = head_of(job, token, head, room), *cos = job.cos + token * half, *sin = job.sin + token * half;
  for (int64_t d = 0; d < half; ++d) out[d] = x[d] * cos[d] - x[d + half] * sin[d];
  for (int64_t d = 0; d < half; ++d) out[d + half] = x[d + half] * cos[d] + x[d] * sin[d];
  for (int64_t d = 2 * half; d < job.cache.head_dim; ++d) out[d] = x[d];
}

// Stores `count` floats in the cache's format, with zeros up to a whole vector.
template <Format F>
void narrow(const float* from, int64_t count, char* to) {
  for (int64_t d = 0; d < count; d += kLanes) {
    const Floats v = load_some(from + d, count - d);
    if constexpr (F == Format::float32) store(to + d * 4, v);
    else store(to + d * 2, to_float16(v));
  }
}

template <Format F>
void remember(const AttentionJob& job, const Head<F>& head, int64_t token, int64_t position) {
  const int64_t dim = job.cache.head_dim;
  float rotated[kMaxHeadDim];
  char key[kMaxHeadDim * head.size];
  rotate(job, token, job.heads + head.index, rotated);
  narrow<F>(rotated, dim, key);
  char* column = head.key(position);
  for (int64_t d = 0; d < dim; ++d) std::memcpy(column + d * kBlockTokens * head.size, key + d * head.size, head.size);
  narrow<F>(head_of(job, token, job.heads + job.cache.kv_heads + head.index, rotated), dim, head.value(position));
}

}  // namespace
}  // namespace expertd
