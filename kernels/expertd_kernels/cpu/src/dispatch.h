// The bindings of a call's way to the workers and back: dealing out its pairs, and summing their outputs.
#pragma once

#include <optional>
#include <tuple>

#include "arrays.h"
#include "expert_calls.h"

namespace expertd {

using NarrowRows = Array<int16_t, 2>;

// A call's pairs, in the order of their workers.
class Dealing {
 public:
  Dealing(const Rows& x, const IdRows& ids, const Ids& owners, const std::optional<IdRows>& chosen, uint16_t workers)
      : x_(x), top_k_(dim(ids, 1)), experts_(in_range(ids, "expert", -1, owners.size())),
        by_worker(workers_of(ids, owners, chosen, workers), workers) {}

  // One worker's rows, and its [2, count] pairs.
  std::pair<OutRows, OutIds> share(int64_t worker) const {
    const int64_t first = by_worker.starts[worker], count = by_worker.size(worker), width = dim(x_, 1);
    OutIds pairs = OutIds::empty(2, count);
    std::vector<int64_t> sent;  // the tokens whose rows it gets
    for (int64_t i = 0; i < count; ++i) {
      const int64_t pair = by_worker.order[first + i];
      if (sent.empty() || sent.back() != pair / top_k_) sent.push_back(pair / top_k_);
      pairs.data()[i] = static_cast<int32_t>(sent.size() - 1);
      pairs.data()[count + i] = experts_[pair];
    }
    OutRows rows = OutRows::empty(std::ssize(sent), width);
    for (size_t r = 0; r < sent.size(); ++r) std::copy_n(x_.data() + sent[r] * width, width, rows.data() + r * width);
    return {std::move(rows), std::move(pairs)};
  }

 private:
  std::vector<int32_t> workers_of(const IdRows& ids, const Ids& owners, const std::optional<IdRows>& chosen, uint16_t workers) const {
    require_shape(ids, "ids", dim(x_, 0), top_k_);
    if (chosen) require_shape(*chosen, "chosen", dim(x_, 0), top_k_);
    const auto owner = in_range(owners, "worker", 0, workers);
    auto worker_of = chosen ? in_range(*chosen, "worker", 0, workers) : std::vector<int32_t>(experts_.size());
    for (size_t pair = 0; pair < experts_.size(); ++pair) {
      if (experts_[pair] < 0) worker_of[pair] = -1;
      else if (!chosen) worker_of[pair] = owner[experts_[pair]];
    }
    return worker_of;
  }

  const Rows& x_;
  const int64_t top_k_;
  const std::vector<int32_t> experts_;

 public:
  const Buckets by_worker;
};

inline std::pair<std::vector<std::pair<OutRows, OutIds>>, OutIds> split(const Rows& x, const IdRows& ids, const Ids& owners,
                                                                        const std::optional<IdRows>& chosen, uint16_t workers) {
  const Dealing dealing(x, ids, owners, chosen, workers);
  OutIds slots = OutIds::empty(dim(ids, 0), dim(ids, 1));
  std::fill_n(slots.data(), slots.size(), -1);
  for (int32_t slot = 0; int32_t pair : dealing.by_worker.order) slots.data()[pair] = slot++;
  std::vector<std::pair<OutRows, OutIds>> shares;
  for (int64_t w = 0; w < workers; ++w) shares.push_back(dealing.share(w));
  return {std::move(shares), std::move(slots)};
}

using WeightedShare = std::tuple<OutRows, OutIds, Array<int32_t, 1>, Array<float, 1>>;

inline std::vector<WeightedShare> deal(const Rows& x, const IdRows& ids, const Rows& weights, const Ids& owners,
                                       const std::optional<IdRows>& chosen, uint16_t workers) {
  const Dealing dealing(x, ids, owners, chosen, workers);
  require_shape(weights, "weights", dim(ids, 0), dim(ids, 1));
  std::vector<WeightedShare> shares;
  for (int64_t w = 0; w < workers; ++w) {
    const int64_t count = dealing.by_worker.size(w);
    const int32_t* own = dealing.by_worker.order.data() + dealing.by_worker.starts[w];
    auto own_tokens = Array<int32_t, 1>::empty(count);
    auto own_weights = Array<float, 1>::empty(count);
    for (int64_t i = 0; i < count; ++i) own_tokens.data()[i] = own[i] / dim(ids, 1), own_weights.data()[i] = weights.data()[own[i]];
    auto [rows, pairs] = dealing.share(w);
    shares.emplace_back(std::move(rows), std::move(pairs), std::move(own_tokens), std::move(own_weights));
  }
  return shares;
}

// `narrow` and `fold` rest the team, since another process needs the cores next.
struct FixedPoint {
  const Build& build;
  Team& team;

  void narrow(const Rows& x, const NarrowRows& out) {
    require_shape(out, "out", dim(x, 0), 1 + dim(x, 1));
    nb::gil_scoped_release release;
    build.narrow(team, x.data(), dim(x, 0), dim(x, 1), out.data());
    team.rest();
  }

  OutRows widen(const NarrowRows& x) {
    require(dim(x, 1) > 0, "a narrow row starts with its grid");
    OutRows out = OutRows::empty(dim(x, 0), dim(x, 1) - 1);
    build.widen(x.data(), dim(out, 0), dim(out, 1), out.data());
    return out;
  }

  int64_t fold(const Rows& y, const Ids& tokens, const Array<const float, 1>& weights, const OutIds& out) {
    const int64_t pairs = dim(y, 0), width = dim(y, 1);
    require(dim(tokens, 0) == pairs && dim(weights, 0) == pairs, "each pair needs a token and a weight");
    require_shape(out, "out", pairs, kTermHead + width);
    const auto own_tokens = in_range(tokens, "token", 0, INT32_MAX);
    const std::vector<float> own_weights(weights.data(), weights.data() + pairs);
    nb::gil_scoped_release release;
    const int64_t count = fold_outputs(build, team, y.data(), own_tokens, own_weights, width, out.data());
    team.rest();
    return count;
  }

  OutRows total(const std::vector<IdRows>& parts, int64_t tokens, int64_t width) {
    team.rouse();
    OutRows out = OutRows::empty(tokens, width);
    std::vector<int32_t> owners;
    std::vector<Term> given, sorted;
    for (const IdRows& part : parts) {
      require_shape(part, "a part", dim(part, 0), kTermHead + width);
      for (int64_t t = 0; t < dim(part, 0); ++t) {
        const int32_t* head = part.data() + t * (kTermHead + width);
        const int32_t token = head[0], grid = head[1];
        require(token >= 0 && token < tokens && grid >= kFinestGrid && grid <= kNotFinite, "a term has no such token or grid");
        owners.push_back(token);
        given.push_back({head + kTermHead, grid});
      }
    }
    nb::gil_scoped_release release;
    const Buckets by_token(owners, tokens);
    for (int32_t index : by_token.order) sorted.push_back(given[index]);
    build.total(team, {sorted.data(), by_token.starts.data(), tokens, width, out.data()});
    return out;
  }
};

}  // namespace expertd
