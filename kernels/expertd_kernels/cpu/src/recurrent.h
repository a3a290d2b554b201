// Recurrent mixers: a causal convolution, and the scan of Gated DeltaNet and Mamba 2.
//
// Both go token by token, in prefill as in decode, so any chunks give the same bits.
#pragma once

#include "activations.h"

namespace expertd {
namespace {

float* slot_of(const Slots& slots, int32_t slot) { return slot < 0 ? nullptr : slots.state + slot * slots.slot_size; }

void convolve(Team& team, const ConvolutionJob& job) {
  const int64_t channels = job.channels, history = (job.taps - 1) * job.dilation;
  team.each(job.starts[job.sequences], [&](int64_t token) {
    const int64_t sequence = sequence_of(job.starts, token);
    const float* source = slot_of(job, job.sources[sequence]);
    const auto input = [&](int64_t age) -> const float* {  // null before the sequence's start
      const int64_t row = token - age - job.starts[sequence];
      return row >= 0 ? job.x + (token - age) * channels : source ? source + (history + row) * channels : nullptr;
    };
    float* out = job.out + token * channels;
    if (job.bias) std::memcpy(out, job.bias, channels * sizeof(float));
    else std::memset(out, 0, channels * sizeof(float));
    for (int64_t tap = 0; tap < job.taps; ++tap) {
      const float *x = input((job.taps - 1 - tap) * job.dilation), *weight = job.weight + tap * channels;
      for (int64_t c = 0; x && c < channels; ++c) out[c] += weight[c] * x[c];
    }
    activate_run(job.activation, out, nullptr, channels, out);
    float* target = slot_of(job, job.targets[token]);
    for (int64_t row = 0; target && row < history; ++row) {
      if (const float* x = input(history - 1 - row)) std::memcpy(target + row * channels, x, channels * sizeof(float));
      else std::memset(target + row * channels, 0, channels * sizeof(float));
    }
  });
}

// One token's part in one head's recurrence: state = decay * state + key (gain * (value - recall * state' key))'.
struct Update {
  const float *query, *key, *value;
  float decay, gain, recall, query_scale;
};

float inverse_length(const float* x, int64_t size) {
  Floats squares = {};
  for (int64_t i = 0; i < size; i += kLanes) squares = fma(load_some(x + i, size - i), load_some(x + i, size - i), squares);
  return 1.f / sqrtf(sum(squares) + 1e-6f);
}

Update update_of(const ScanJob& job, int64_t token, int64_t head) {
  const int64_t keys = job.key_heads * job.key_dim, values = job.heads * job.value_dim;
  const int64_t own_key = (job.tiled ? head % job.key_heads : head / (job.heads / job.key_heads)) * job.key_dim;
  const float *x = job.x + token * (2 * keys + values), *steps = job.steps + token * job.heads * (job.delta ? 2 : 1);
  const float raw = steps[(job.delta ? job.heads : 0) + head] + job.step_bias[head];
  const float step = raw > 20.f ? raw : log1pf(expf(raw)), exponent = step * job.rates[head];
  const float decay = exponent < -50.f ? 0.f : expf(exponent);  // a smaller one would make denormals, which are slow
  if (!job.delta) return {x + values + keys + own_key, x + values + own_key, x + head * job.value_dim, decay, step, 0.f, 1.f};
  const float *query = x + own_key, *key = query + keys;
  const float beta = 1.f / (1.f + expf(-steps[head])), key_scale = inverse_length(key, job.key_dim);
  const float query_scale = inverse_length(query, job.key_dim) / sqrtf(job.key_dim);
  return {query, key, x + 2 * keys + head * job.value_dim, decay, beta * key_scale, decay * key_scale, query_scale};
}

// Takes one strip of a head's state, from `column` on, a token further. `from` may be `to`.
template <bool Last>  // of the sequence's rows, so that nothing reads `to` before the next step
void advance_strip(const ScanJob& job, const Update update, int64_t column, float skip, const float* from, float* to, float* out) {
  constexpr int kVectors = kStrip / kLanes;
  const int64_t left = job.value_dim - column, key_dim = job.key_dim;
  Floats recalled[kVectors] = {}, written[kVectors], y[kVectors] = {};
  for (int64_t d = 0; job.delta && d < key_dim; ++d) {
    const Floats key = splat(update.key[d]);
    EXPERTD_UNROLL for (int v = 0; v < kVectors; ++v) recalled[v] = fma(load(from + d * kStrip + v * kLanes), key, recalled[v]);
  }
  const auto value = [&](int v) { return load_some(update.value + column + v * kLanes, left - v * kLanes); };
  EXPERTD_UNROLL for (int v = 0; v < kVectors; ++v) written[v] = (value(v) - recalled[v] * update.recall) * update.gain;
  for (int64_t d = 0; d < key_dim; ++d) {
    const Floats key = splat(update.key[d]), query = splat(update.query[d]);
    if (from != to) {  // the state is in memory, and the next strip follows this one
      EXPERTD_UNROLL for (int line = 0; line < kStrip; line += 16) __builtin_prefetch(from + (key_dim + d) * kStrip + line);
    }
    EXPERTD_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats state = fma(key, written[v], load(from + d * kStrip + v * kLanes) * update.decay);
      if constexpr (Last) store_past_caches(to + d * kStrip + v * kLanes, state);
      else store(to + d * kStrip + v * kLanes, state);
      y[v] = fma(state, query, y[v]);
    }
  }
  EXPERTD_UNROLL for (int v = 0; v < kVectors; ++v) {
    if (v * kLanes < left) store_some(out + column + v * kLanes, y[v] * update.query_scale + value(v) * skip, left - v * kLanes);
  }
}

void scan(Team& team, const ScanJob& job) {
  constexpr int64_t kTokensAtOnce = 32;  // their rows stay in the cache from one strip to the next
  const int64_t strips = pieces(job.value_dim, kStrip), strip_size = job.key_dim * kStrip, head_size = strips * strip_size;
  team.each(job.sequences * job.heads, [&](int64_t task) {
    // With a prompt among the sequences, each thread's part of the tasks should have some of its heads.
    const int64_t sequence = task % job.sequences, head = task / job.sequences, end = job.starts[sequence + 1];
    float* running = scratch(Scratch::task, head_size);
    const float* state = running;
    if (const float* source = slot_of(job, job.sources[sequence])) state = source + head * head_size;
    else std::memset(running, 0, head_size * sizeof(float));
    const auto after = [&](int64_t token) {
      float* target = slot_of(job, job.targets[token]);
      return target ? target + head * head_size : running;
    };
    for (int64_t first = job.starts[sequence]; first < end; first += kTokensAtOnce) {
      const int64_t count = least(kTokensAtOnce, end - first);
      Update updates[kTokensAtOnce];
      for (int64_t t = 0; t < count; ++t) updates[t] = update_of(job, first + t, head);
      for (int64_t strip = 0; strip < strips; ++strip) {
        for (int64_t t = 0; t < count; ++t) {
          const float* from = (t ? after(first + t - 1) : state) + strip * strip_size;
          float* out = job.out + ((first + t) * job.heads + head) * job.value_dim;
          const auto advance = first + t == end - 1 && job.targets[end - 1] >= 0 ? advance_strip<true> : advance_strip<false>;
          advance(job, updates[t], strip * kStrip, job.skip ? job.skip[head] : 0.f, from, after(first + t) + strip * strip_size, out);
        }
      }
      state = after(first + count - 1);
    }
    finish_stores_past_caches();
  });
}

}  // namespace
}  // namespace expertd
