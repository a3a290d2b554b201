// Which row goes to which expert and worker. Only indices are handled here.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

namespace expertd {

// Top-k: the indices of the best `count` values, in order. Ties go to the lowest index, and NaN ranks last.
inline void best(const float* values, int64_t size, int64_t count, int32_t* ids) {
  const auto rank = [&](int32_t e) { return std::isnan(values[e]) ? -INFINITY : values[e]; };
  int64_t kept = 0;
  for (int32_t e = 0; e < size; ++e) {
    if (kept == count && rank(e) <= rank(ids[kept - 1])) continue;
    int64_t at = kept < count ? kept++ : kept - 1;
    for (; at > 0 && rank(ids[at - 1]) < rank(e); --at) ids[at] = ids[at - 1];
    ids[at] = e;
  }
}

struct Scoring {
  bool sigmoid, normalize;
  float scale;
  int64_t groups, top_groups;
  const float* bias;  // or null
};

// Leaves only the experts of the groups whose two best sum highest.
inline void keep_groups(std::vector<float>& ranked, int64_t groups, int64_t top_groups) {
  const int64_t size = std::ssize(ranked) / groups;
  std::vector<float> sums(groups);
  std::vector<int32_t> order(groups);
  for (int64_t g = 0; g < groups; ++g) {
    int32_t two[2];
    best(&ranked[g * size], size, 2, two);
    sums[g] = ranked[g * size + two[0]] + ranked[g * size + two[1]];
  }
  best(sums.data(), groups, groups, order.data());
  for (int64_t g = top_groups; g < groups; ++g) std::fill_n(&ranked[order[g] * size], size, -INFINITY);
}

// One row's experts and their weights. A NaN leaves the ids distinct and in range, and spoils the weights.
inline void choose(const float* logits, int64_t experts, int64_t top_k, const Scoring& how, int32_t* ids, float* weights) {
  const auto sigmoid = [&](int64_t e) { return 1.f / (1.f + std::exp(-logits[e])); };
  float total = std::any_of(logits, logits + experts, [](float logit) { return std::isnan(logit); }) ? NAN : 0.f;
  if (how.sigmoid) {
    std::vector<float> ranked(experts);
    for (int64_t e = 0; e < experts; ++e) ranked[e] = sigmoid(e) + (how.bias ? how.bias[e] : 0.f);
    if (how.top_groups < how.groups) keep_groups(ranked, how.groups, how.top_groups);
    best(ranked.data(), experts, top_k, ids);
    for (int64_t j = 0; j < top_k; ++j) weights[j] = sigmoid(ids[j]);
    total = how.normalize ? std::accumulate(weights, weights + top_k, total) + 1e-20f : total + 1.f;
  } else {
    best(logits, experts, top_k, ids);
    for (int64_t j = 0; j < top_k; ++j) weights[j] = std::exp(logits[ids[j]] - logits[ids[0]]);
    if (how.normalize) total = std::accumulate(weights, weights + top_k, total);
    for (int64_t e = 0; e < experts && !how.normalize; ++e) total += std::exp(logits[e] - logits[ids[0]]);
  }
  for (int64_t j = 0; j < top_k; ++j) weights[j] = weights[j] / total * how.scale;
}

// A stable counting sort of the indices of `keys`, leaving out those whose key is -1.
struct Buckets {
  std::vector<int32_t> order;
  std::vector<int64_t> starts;  // bucket b is order[starts[b]] up to order[starts[b + 1]]

  Buckets(const std::vector<int32_t>& keys, int64_t count) : starts(count + 1) {
    for (int32_t key : keys) starts[key + 1] += key >= 0;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    order.resize(starts.back());
    std::vector<int64_t> next(starts);
    for (size_t i = 0; i < keys.size(); ++i) {
      if (keys[i] >= 0) order[next[keys[i]]++] = static_cast<int32_t>(i);
    }
  }

  int64_t size(int64_t bucket) const { return starts[bucket + 1] - starts[bucket]; }
};

}  // namespace expertd
