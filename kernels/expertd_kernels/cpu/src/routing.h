// Which row goes to which expert and worker. Only indices are handled here.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

namespace expertd {

// The best `top_k` of one row's scores, best first, and their softmax. Ties go to the lowest id.
// NaN ranks last, so that ids stay distinct and in range; it still spoils that row's weights.
inline void choose(const float* scores, int64_t experts, int64_t top_k, int32_t* ids, float* weights) {
  const auto rank = [&](int32_t e) { return std::isnan(scores[e]) ? -INFINITY : scores[e]; };
  int64_t kept = 0;
  bool spoilt = false;
  for (int32_t e = 0; e < experts; ++e) {
    spoilt |= std::isnan(scores[e]);
    if (kept == top_k && rank(e) <= rank(ids[kept - 1])) continue;
    int64_t at = kept < top_k ? kept++ : kept - 1;
    for (; at > 0 && rank(ids[at - 1]) < rank(e); --at) ids[at] = ids[at - 1];
    ids[at] = e;
  }
  float total = spoilt ? NAN : 0.f;
  for (int64_t j = 0; j < top_k; ++j) total += weights[j] = std::exp(scores[ids[j]] - scores[ids[0]]);
  for (int64_t j = 0; j < top_k; ++j) weights[j] /= total;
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
