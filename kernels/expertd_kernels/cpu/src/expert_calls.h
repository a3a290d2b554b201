// A worker's part of a call, which needs no Python: from rows and pairs to each pair's output.
#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <tuple>

#include "kernels.h"
#include "routing.h"

namespace expertd {

// Where each expert of a layer is now.
struct ExpertTable {
  std::vector<std::shared_ptr<const Expert>> entries;
  int64_t width, intermediate, out_width;
  bool gated;
  Activation activation;
  Clamp clamp;
};

// Pairs, sorted by expert. Their rows and ids have been checked.
class ExpertCall {
 public:
  ExpertCall(const ExpertTable& table, const std::vector<int32_t>& row_of, const std::vector<int32_t>& ids)
      : table_(table), ids_(ids), by_expert_(ids, table.entries.size()) {
    groups_.reserve(std::min(ids.size(), table.entries.size()));
    rows_.reserve(ids.size());
    for (int32_t pair : by_expert_.order) {
      const int32_t id = ids[pair];
      if (std::ssize(rows_) == by_expert_.starts[id]) {
        if (!table.entries[id]) throw std::invalid_argument("expert " + std::to_string(id) + " is not in the table");
        groups_.push_back({table.entries[id].get(), by_expert_.starts[id], by_expert_.size(id)});
      }
      rows_.push_back(row_of[pair]);
    }
  }

  // Calls body(id, count) for each expert that has pairs.
  template <class Body>
  void each(const Body& body) const {
    for (size_t at = 0; at < rows_.size();) {
      const int32_t id = ids_[by_expert_.order[at]];
      body(id, by_expert_.size(id));
      at += by_expert_.size(id);
    }
  }

  // Its experts must stay where they are meanwhile. Returns the nanoseconds that all threads spent reading files.
  int64_t run(const Build& build, Team& team, const float* x, int64_t x_rows, float* out) {
    const auto formats = [](const Group& group) { return std::tuple{group.expert->gate.format, group.expert->up.format, group.expert->down.format}; };
    for (size_t p = 0; p < ids_.size(); ++p) {
      if (ids_[p] < 0) std::fill_n(out + p * table_.out_width, table_.out_width, 0.f);
    }
    int64_t reading = 0;
    for (auto first = groups_.begin(), end = first; first != groups_.end(); first = end) {  // a job for each run of one format
      const int64_t skipped = first->first;
      for (; end != groups_.end() && formats(*end) == formats(*first); ++end) end->first -= skipped;
      build.experts(team, {x, x_rows, &*first, end - first, rows_.data() + skipped, by_expert_.order.data() + skipped, table_.activation,
                           table_.clamp, out, &reading});
    }
    return reading;
  }

 private:
  const ExpertTable& table_;
  const std::vector<int32_t>& ids_;
  const Buckets by_expert_;
  std::vector<Group> groups_;
  std::vector<int32_t> rows_;
};

// Writes the terms of the pairs' outputs, and counts them. The tokens and weights must not change meanwhile.
inline int64_t fold_outputs(const Build& build, Team& team, const float* y, const std::vector<int32_t>& tokens, const std::vector<float>& weights,
                            int64_t width, int32_t* out) {
  std::vector<float> sizes(tokens.size());
  std::vector<int> grids(tokens.size());
  std::vector<FoldJob::Run> terms(tokens.size());
  return build.fold(team, {y, tokens.data(), weights.data(), std::ssize(tokens), width, sizes.data(), grids.data(), terms.data(), out});
}

}  // namespace expertd
