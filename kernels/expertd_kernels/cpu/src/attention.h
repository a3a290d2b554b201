// Paged attention, with RoPE and the KV cache write fused in.
//
// A query's scores are summed over dimensions in order, and its values over positions in order,
// always from the cache. So prefill, in any chunks, gives the bits that decode gives.
#pragma once

#include "simd.h"

namespace expertd {
namespace {

constexpr int kKeysPerTile = kTileCols * kLanes;
constexpr int kValueVectors = kTileCols & ~1;  // head sizes are mostly powers of two

// Blocks lie anywhere, so hardware prefetch misses the next. A full tile has enough arithmetic to hide that.
template <int Rows>
constexpr bool kWaitsForMemory = Rows < kTileRows;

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

const float* head_of(const AttentionJob& job, int64_t token, int64_t head) {
  const int64_t cached = job.cache.latent_dim ? 1 : 2 * job.cache.kv_heads;
  return job.qkv + (token * (job.heads + cached) + head) * job.cache.head_dim;
}

void rotate(const AttentionJob& job, int64_t token, int64_t head, float* __restrict out) {
  const int64_t half = job.rotary_half;
  const float *x = head_of(job, token, head), *cos = job.cos + token * half, *sin = job.sin + token * half;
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
  narrow<F>(head_of(job, token, job.heads + job.cache.kv_heads + head.index), dim, head.value(position));
}

struct Query {
  float* vector;  // [padded_dim]: the rotated query, and later its weighted sum of values
  float* scores;  // indexed by position
  int64_t begin, end;  // the positions that it sees
};

template <Format F, int Rows>
void score(const Head<F>& head, const Query* queries, int64_t begin, int64_t end, float scale) {
  const int64_t last = (end - 1) / kLanes * kLanes;
  for (int64_t position = begin; position < end; position += kKeysPerTile) {
    const char *keys[kTileCols], *next[kTileCols];
    Floats acc[Rows][kTileCols] = {};
    EXPERTD_UNROLL for (int c = 0; c < kTileCols; ++c) keys[c] = head.key(least(position + c * kLanes, last));
    EXPERTD_UNROLL for (int c = 0; c < kTileCols; ++c) next[c] = head.key(least(position + kKeysPerTile + c * kLanes, last));
    for (int64_t d = 0; d < head.cache.head_dim; ++d) {
      Floats k[kTileCols];
      if constexpr (kWaitsForMemory<Rows>) {
        EXPERTD_UNROLL for (int c = 0; c < kTileCols; ++c) __builtin_prefetch(next[c] + d * kBlockTokens * head.size);
      }
      EXPERTD_UNROLL for (int c = 0; c < kTileCols; ++c) k[c] = widen<F>(keys[c] + d * kBlockTokens * head.size);
      EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats q = splat(queries[r].vector[d]);
        EXPERTD_UNROLL for (int c = 0; c < kTileCols; ++c) acc[r][c] = fma(q, k[c], acc[r][c]);
      }
    }
    EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
      EXPERTD_UNROLL for (int c = 0; c < kTileCols; ++c) store(queries[r].scores + position + c * kLanes, acc[r][c] * scale);
    }
  }
}

void hide_unselected(const AttentionJob& job, int64_t token, const Query& query) {
  const bool* visible = job.visible + token * job.groups;
  for (int64_t group = query.begin / job.group_tokens; group * job.group_tokens < query.end; ++group) {
    if (visible[group]) continue;
    const int64_t first = group * job.group_tokens;
    for (int64_t p = first; p < least(first + job.group_tokens, query.end); ++p) query.scores[p] = -INFINITY;
  }
}

// Turns scores into unnormalised softmax weights, and returns their sum.
float exponentiate(const Query& query, const float* sink) {
  const int64_t begin = query.begin / kLanes * kLanes, end = round_up(query.end, kLanes);
  for (int64_t p = begin; p < query.begin; ++p) query.scores[p] = -INFINITY;
  for (int64_t p = query.end; p < end; ++p) query.scores[p] = -INFINITY;
  Floats peaks = splat(-INFINITY), total = {};
  for (int64_t p = begin; p < end; p += kLanes) {
    const Floats v = load(query.scores + p);
    peaks = v > peaks ? v : peaks;
  }
  float peak = peaks[0];
  for (int i = 1; i < kLanes; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
  for (int64_t p = begin; p < end; p += kLanes) {
    const Floats weight = exp(load(query.scores + p) - peak);
    store(query.scores + p, weight);
    total += weight;
  }
  return sink ? sum(total) + expf(*sink - peak) : sum(total);
}

template <Format F, int Rows, int Vectors>
void gather_dims(const Head<F>& head, const Query* queries, int64_t begin, int64_t end, int64_t dim) {
  Floats acc[Rows][Vectors];
  EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
    EXPERTD_UNROLL for (int c = 0; c < Vectors; ++c) acc[r][c] = load(queries[r].vector + dim + c * kLanes);
  }
  const int64_t stride = head.cache.padded_dim * head.size;
  for (int64_t p = begin; p < end;) {
    const char* value = head.value(p) + dim * head.size;
    const int64_t ahead = head.value(least(p + 2 * kBlockTokens, end - 1)) - head.value(p);
    for (const int64_t stop = least(end, round_up(p + 1, kBlockTokens)); p < stop; ++p, value += stride) {
      Floats v[Vectors];
      if constexpr (kWaitsForMemory<Rows>) {
        for (int at = 0; at < Vectors * kLanes * head.size; at += 64) __builtin_prefetch(value + ahead + at);
      }
      EXPERTD_UNROLL for (int c = 0; c < Vectors; ++c) v[c] = widen<F>(value + c * kLanes * head.size);
      EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats weight = splat(queries[r].scores[p]);
        EXPERTD_UNROLL for (int c = 0; c < Vectors; ++c) acc[r][c] = fma(weight, v[c], acc[r][c]);
      }
    }
  }
  EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
    EXPERTD_UNROLL for (int c = 0; c < Vectors; ++c) store(queries[r].vector + dim + c * kLanes, acc[r][c]);
  }
}

// Adds the weighted values at positions [begin, end) to each query's vector.
template <Format F, int Rows>
void gather(const Head<F>& head, const Query* queries, int64_t begin, int64_t end) {
  if (begin >= end) return;
  const int64_t dims = round_up(head.cache.head_dim, kLanes);
  int64_t dim = 0;
  for (; dim + kValueVectors * kLanes <= dims; dim += kValueVectors * kLanes) {
    gather_dims<F, Rows, kValueVectors>(head, queries, begin, end, dim);
  }
  for (; dim < dims; dim += kLanes) gather_dims<F, Rows, 1>(head, queries, begin, end, dim);
}

// Queries [first, first + Rows) of one sequence and key-value head, counted token by token.
template <Format F, int Rows>
void attend_tile(const AttentionJob& job, const Head<F>& head, int64_t sequence, int64_t first) {
  const int64_t group = job.heads / job.cache.kv_heads, dim = job.cache.head_dim, padded = job.cache.padded_dim;
  const int64_t room = padded + round_up(job.lengths[sequence] + kKeysPerTile, 16);
  float* memory = scratch(Scratch::task, Rows * room);
  Query queries[Rows];
  float* outs[Rows];
  for (int r = 0; r < Rows; ++r) {
    const int64_t token = job.starts[sequence] + (first + r) / group, h = head.index * group + (first + r) % group;
    const int64_t end = job.lengths[sequence] - (job.starts[sequence + 1] - 1 - token);
    queries[r] = {memory + r * room, memory + r * room + padded, job.window ? most(0, end - job.window) : 0, end};
    outs[r] = job.out + (token * job.heads + h) * dim;
    rotate(job, token, h, queries[r].vector);
  }
  score<F, Rows>(head, queries, queries[0].begin / kLanes * kLanes, queries[Rows - 1].end, job.scale);

  // Positions that every query sees are read once for all; those at the edges, by each alone.
  const int64_t shared_begin = queries[Rows - 1].begin, shared_end = most(shared_begin, queries[0].end);
  float totals[Rows];
  for (int r = 0; r < Rows; ++r) {
    if (job.visible) hide_unselected(job, job.starts[sequence] + (first + r) / group, queries[r]);
    totals[r] = exponentiate(queries[r], job.sinks ? job.sinks + head.index * group + (first + r) % group : nullptr);
    std::memset(queries[r].vector, 0, padded * sizeof(float));
    gather<F, 1>(head, queries + r, queries[r].begin, least(shared_begin, queries[r].end));
  }
  gather<F, Rows>(head, queries, shared_begin, shared_end);
  for (int r = 0; r < Rows; ++r) {
    gather<F, 1>(head, queries + r, shared_end, queries[r].end);
    for (int64_t d = 0; d < dim; ++d) outs[r][d] = queries[r].vector[d] / totals[r];
  }
}

template <Format F>
void attend_in(Team& team, const AttentionJob& job) {
  const int64_t kv_heads = job.cache.kv_heads, group = job.heads / kv_heads;
  const auto head_at = [&](int64_t sequence, int64_t index) {
    return Head<F>{job.cache, job.blocks + sequence * job.max_blocks, index};
  };
  team.each(kv_heads, [&](int64_t index) {
    for (int64_t s = 0; s < job.sequences; ++s) {
      for (int64_t token = job.starts[s]; token < job.starts[s + 1]; ++token) {
        remember(job, head_at(s, index), token, job.lengths[s] - (job.starts[s + 1] - token));
      }
    }
  });

  // A task is one head and a span of the step's tokens. Decode has few tokens, so a span is one.
  const int64_t tokens = job.starts[job.sequences];
  const int64_t span = tokens > 2 * job.sequences ? kTileRows : 1, spans = pieces(tokens, span);
  team.each(kv_heads * spans, [&](int64_t task) {
    const int64_t begin = task % spans * span, end = least(tokens, begin + span);
    for (int64_t s = 0; s < job.sequences && job.starts[s] < end; ++s) {
      const int64_t stop = (least(end, job.starts[s + 1]) - job.starts[s]) * group;
      for (int64_t first = most(0, begin - job.starts[s]) * group; first < stop; first += kTileRows) {
        with_count<kTileRows>(stop - first, [&]<int Rows>() {
          attend_tile<F, Rows>(job, head_at(s, task / spans), s, first);
        });
      }
    }
  });
}

void attend(Team& team, const AttentionJob& job) {
  if (job.cache.format == Format::float32) return attend_in<Format::float32>(team, job);
  attend_in<Format::float16>(team, job);
}

}  // namespace
}  // namespace expertd
