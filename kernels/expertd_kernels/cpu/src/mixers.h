// The bindings of the kernels that keep state between steps: attention, its indexer, and the recurrences.
#pragma once

#include <algorithm>
#include <optional>
#include <tuple>

#include "arrays.h"
#include "bound.h"
#include "kernels.h"

namespace expertd {

using GivenBatch = std::tuple<Ids, Ids, IdRows, Rows, Rows>;
using GivenSlots = std::tuple<Ids, Ids, Ids>;
using Mask = Array<void, 2>;

inline std::vector<int32_t> checked_starts(const Ids& given, int64_t sequences, int64_t tokens) {
  auto starts = in_range(given, "start", 0, tokens + 1);
  require(std::ssize(starts) == sequences + 1 && starts[0] == 0 && starts.back() == tokens && std::ranges::is_sorted(starts),
          "starts must run from 0 to the last row");
  return starts;
}

struct CheckedPaging {
  std::vector<int32_t> starts, lengths, blocks;
  Paging paging;

  CheckedPaging(const GivenBatch& batch, int64_t tokens, int64_t cache_blocks) {
    const IdRows& table = std::get<2>(batch);
    const int64_t sequences = dim(std::get<1>(batch), 0);
    require_shape(table, "blocks", sequences, dim(table, 1));
    starts = checked_starts(std::get<0>(batch), sequences, tokens);
    lengths = in_range(std::get<1>(batch), "length", 0, dim(table, 1) * kBlockTokens + 1);
    blocks = in_range(table, "block", 0, cache_blocks);
    for (int64_t s = 0; s < sequences; ++s) require(starts[s + 1] - starts[s] <= lengths[s], "a sequence's rows do not fit its length");
    paging = {sequences, starts.data(), lengths.data(), blocks.data(), dim(table, 1)};
  }
};

struct CheckedSlots {
  std::vector<int32_t> starts, sources, targets;
  Slots slots;

  CheckedSlots(const GivenSlots& batch, int64_t tokens, const OutRows& state, int64_t slot_size) {
    require_shape(state, "the state", dim(state, 0), slot_size);
    sources = in_range(std::get<1>(batch), "source", -1, dim(state, 0));
    targets = in_range(std::get<2>(batch), "target", -1, dim(state, 0));
    starts = checked_starts(std::get<0>(batch), std::ssize(sources), tokens);
    require(std::ssize(targets) == tokens, "there must be one target for each row");
    for (int32_t target : targets) {
      require(target < 0 || std::ranges::find(sources, target) == sources.end(), "a slot cannot be both a source and a target");
    }
    slots = {std::ssize(sources), starts.data(), sources.data(), targets.data(), state.data(), slot_size};
  }
};

inline bool* checked_mask(const Mask& visible, const Paging& paging, int64_t tokens, int64_t group_tokens) {
  require(visible.type() == NPY_BOOL, "the mask must be boolean");
  require(group_tokens >= 1 && kBlockTokens % group_tokens == 0, "groups of tokens must divide a block");
  require_shape(visible, "the mask", tokens, paging.max_blocks * kBlockTokens / group_tokens);
  return static_cast<bool*>(visible.data());
}

inline const float* one_each(const Vector& values, int64_t size, const char* message) {
  require(!values || dim(*values, 0) == size, message);
  return values ? values->data() : nullptr;
}

struct Mixers {
  const Build& build;
  Team team;

  Mixers(const Build& chosen, int threads, const std::vector<int>& cores) : build(chosen), team(threads, cores) {}

  OutRows attend(const Rows& qkv, const GivenBatch& batch, const Array<void, 4>& cache, int64_t head_dim, int64_t latent_dim,
                 int64_t window, float scale, const Vector& sinks, const std::optional<std::pair<Mask, int64_t>>& selection,
                 const std::optional<std::tuple<GivenNorm, GivenNorm, GivenNorm>>& norms) {
    const Rows &cos = std::get<3>(batch), &sin = std::get<4>(batch);
    const int64_t tokens = dim(qkv, 0), kv_heads = dim(cache, 1), halves = latent_dim ? 1 : 2;
    require(head_dim >= 1 && head_dim <= kMaxHeadDim && window >= 0, "the head size or window is out of range");
    const int64_t heads = dim(qkv, 1) / head_dim - halves * kv_heads, padded = (head_dim + 15) / 16 * 16;
    require(kv_heads >= 1 && heads >= 1 && heads % kv_heads == 0, "heads must be a multiple of key-value heads");
    require(cache.type() == NPY_FLOAT16 || cache.type() == NPY_FLOAT32, "the cache must be float16 or float32");
    require(dim(cache, 2) == halves && dim(cache, 3) == kBlockTokens * padded, "the cache was made for another head size");
    require(2 * dim(cos, 1) <= head_dim, "more dimensions are rotated than a head has");
    require(latent_dim >= 0 && latent_dim <= head_dim, "a latent value must lie within its key");
    require(!latent_dim || (kv_heads == 1 && !window && !sinks && !selection && !norms), "latent attention has one key, and sees all of it");
    require_shape(qkv, "qkv", tokens, (heads + halves * kv_heads) * head_dim);
    require_shape(cos, "cos", tokens, dim(cos, 1));
    require_shape(sin, "sin", tokens, dim(cos, 1));
    const CheckedPaging checked(batch, tokens, dim(cache, 0));
    const Cache layer{static_cast<char*>(cache.data()), cache.type() == NPY_FLOAT16 ? Format::float16 : Format::float32,
                      kv_heads, head_dim, padded, latent_dim};
    OutRows out = OutRows::empty(tokens, heads * (latent_dim ? latent_dim : head_dim));
    AttentionJob job{checked.paging, qkv.data(), heads, cos.data(), sin.data(), dim(cos, 1), layer, window, scale,
                     one_each(sinks, heads, "there must be one sink for each head"), nullptr, 0, 0, out.data()};
    if (norms) {
      const auto& [queries, keys, values] = *norms;
      job.norms[0] = norm_of(queries, head_dim), job.norms[1] = norm_of(keys, head_dim), job.norms[2] = norm_of(values, head_dim);
    }
    if (selection) {
      job.visible = checked_mask(selection->first, checked.paging, tokens, selection->second);
      job.groups = dim(selection->first, 1);
      job.group_tokens = selection->second;
    }
    nb::gil_scoped_release release;
    (latent_dim ? build.attend_latent : build.attend)(team, job);
    return out;
  }

  void select(const Rows& queries, const Rows& keys, const OutRows& cache, const GivenBatch& batch, int64_t group_tokens, int64_t count,
              const Mask& visible) {
    const int64_t tokens = dim(queries, 0), size = dim(keys, 1);
    require(count >= 1 && size >= 1 && dim(queries, 1) % size == 0, "the queries must be whole heads of the keys' size");
    require_shape(keys, "keys", tokens, size);
    const CheckedPaging checked(batch, tokens, dim(cache, 0));
    bool* mask = checked_mask(visible, checked.paging, tokens, group_tokens);
    require_shape(cache, "the cache", dim(cache, 0), kBlockTokens / group_tokens * size);
    nb::gil_scoped_release release;
    build.select(team, {checked.paging, queries.data(), keys.data(), dim(queries, 1) / size, size, group_tokens, count, cache.data(), mask});
  }

  OutRows convolve(const Rows& x, const Rows& weight, const Vector& bias, int64_t dilation, Activation activation, const OutRows& state,
                   const GivenSlots& batch) {
    const int64_t tokens = dim(x, 0), channels = dim(x, 1), taps = dim(weight, 0);
    require(taps >= 1 && dilation >= 1, "a convolution needs a tap, and a positive dilation");
    require_shape(weight, "the weights", taps, channels);
    const float* biases = one_each(bias, channels, "the bias must have one value for each channel");
    const CheckedSlots checked(batch, tokens, state, (taps - 1) * dilation * channels);
    OutRows out = OutRows::empty(tokens, channels);
    nb::gil_scoped_release release;
    build.convolve(team, {checked.slots, x.data(), weight.data(), biases, channels, taps, dilation, activation, out.data()});
    return out;
  }

  using GivenScan = std::tuple<std::tuple<int64_t, int64_t, int64_t, int64_t, bool, bool>, Array<const float, 1>, Array<const float, 1>, Vector>;

  OutRows scan(const Rows& x, const Rows& steps, const GivenScan& given, const OutRows& state, const GivenSlots& batch) {
    const auto& [shape, rates, step_bias, skip] = given;
    const auto [heads, key_heads, key_dim, value_dim, delta, tiled] = shape;
    const int64_t tokens = dim(x, 0);
    require(std::min({heads, key_heads, key_dim, value_dim}) >= 1 && heads % key_heads == 0, "heads must be a multiple of key heads");
    require_shape(x, "x", tokens, 2 * key_heads * key_dim + heads * value_dim);
    require_shape(steps, "steps", tokens, heads * (delta ? 2 : 1));
    require(reinterpret_cast<uintptr_t>(state.data()) % 64 == 0, "the state must be aligned to 64 bytes");
    const char* message = "a scan's vectors must have one value for each head";
    const CheckedSlots checked(batch, tokens, state, heads * key_dim * ((value_dim + kStrip - 1) / kStrip * kStrip));
    OutRows out = OutRows::empty(tokens, heads * value_dim);
    const ScanJob job{checked.slots, x.data(), steps.data(), one_each(rates, heads, message), one_each(step_bias, heads, message),
                      one_each(skip, heads, message), heads, key_heads, key_dim, value_dim, delta, tiled, out.data()};
    nb::gil_scoped_release release;
    build.scan(team, job);
    return out;
  }
};

}  // namespace expertd
