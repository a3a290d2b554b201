// The indexer of sparse attention: chooses the groups of tokens that each query may see.
#pragma once

#include "simd.h"

namespace expertd {
namespace {

float* group_key(const SelectionJob& job, int64_t sequence, int64_t group) {
  const int64_t in_block = kBlockTokens / job.group_tokens;
  return job.cache + (job.blocks[sequence * job.max_blocks + group / in_block] * in_block + group % in_block) * job.dim;
}

// The bits of a score. No score is negative, so they rank as it does.
int32_t rank_of(const SelectionJob& job, const float* queries, const float* key) {
  float score = 0;
  for (int64_t h = 0; h < job.heads; ++h) {
    Floats products = {};
    for (int64_t d = 0; d < job.dim; d += kLanes) {
      products = fma(load_some(queries + h * job.dim + d, job.dim - d), load_some(key + d, job.dim - d), products);
    }
    const float product = sum(products);
    score += product > 0 ? product : 0.f;
  }
  return load<int32_t>(&score);
}

int64_t count_from(const int32_t* ranks, int64_t size, int32_t lowest) {
  int32_t count = 0;
  for (int64_t i = 0; i < size; ++i) count += ranks[i] >= lowest;
  return count;
}

void select_groups(Team& team, const SelectionJob& job) {
  const auto length_at = [&](int64_t sequence, int64_t token) { return job.lengths[sequence] - (job.starts[sequence + 1] - 1 - token); };
  for (int64_t s = 0; s < job.sequences; ++s) {
    for (int64_t token = job.starts[s]; token < job.starts[s + 1]; ++token) {
      if (length_at(s, token) % job.group_tokens) continue;
      std::memcpy(group_key(job, s, length_at(s, token) / job.group_tokens - 1), job.keys + token * job.dim, job.dim * sizeof(float));
    }
  }
  team.each(job.starts[job.sequences], [&](int64_t token) {
    const int64_t sequence = sequence_of(job.starts, token), length = length_at(sequence, token), whole = length / job.group_tokens;
    bool* visible = job.visible + token * (job.max_blocks * kBlockTokens / job.group_tokens);
    if (length % job.group_tokens) visible[whole] = true;
    if (whole <= job.count) return void(std::memset(visible, true, whole));
    int32_t* ranks = reinterpret_cast<int32_t*>(scratch(Scratch::task, whole));
    for (int64_t g = 0; g < whole; ++g) ranks[g] = rank_of(job, job.queries + token * job.heads * job.dim, group_key(job, sequence, g));
    int32_t lowest = 0;  // of those that are chosen
    for (int32_t bit = 1 << 30; bit; bit >>= 1) {
      if (count_from(ranks, whole, lowest | bit) >= job.count) lowest |= bit;
    }
    int64_t ties = job.count - count_from(ranks, whole, lowest + 1);
    for (int64_t g = 0; g < whole; ++g) visible[g] = ranks[g] > lowest || (ranks[g] == lowest && ties-- > 0);
  });
}

}  // namespace
}  // namespace expertd
