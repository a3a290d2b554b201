// Activation functions, and the gates of experts.
#pragma once

#include "simd.h"

namespace expertd {
namespace {

// The normal distribution's mass below x, to 1e-7, by Abramowitz and Stegun's formula 7.1.26 for erfc.
EXPERTD_INLINE Floats normal_below(Floats x) {
  const Floats t = 1.f / fma(x < 0.f ? -x : x, splat(0.3275911f * 0.70710678f), splat(1.f));
  constexpr float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Floats series = splat(1.061405429f);
  EXPERTD_UNROLL for (float term : terms) series = fma(series, t, splat(term));
  const Floats tail = 0.5f * series * t * exp(-0.5f * x * x);
  return x < 0.f ? tail : 1.f - tail;
}

EXPERTD_INLINE Floats tanh(Floats x) {
  const Floats size = x < 0.f ? -x : x, fading = exp(-2.f * size), square = x * x;
  const Floats far = (1.f - fading) / (1.f + fading);  // which loses its digits near zero
  const Floats near = x + x * square * fma(square, fma(square, splat(-17.f / 315), splat(2.f / 15)), splat(-1.f / 3));
  return size < 0.15f ? near : x < 0.f ? -far : far;
}

EXPERTD_INLINE Floats activate(Activation activation, Floats x) {
  const Floats positive = x < 0.f ? Floats{} : x;
  switch (activation) {
    case Activation::silu:
      return x / (1.f + exp(-x));
    case Activation::gelu_tanh:  // (1 + tanh u) / 2 is the sigmoid of 2u
      return x / (1.f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    case Activation::gelu:
      return x * normal_below(x);
    case Activation::relu2:
      return positive * positive;
    case Activation::sigmoid:
      return 1.f / (1.f + exp(-x));
    case Activation::tanh:
      return tanh(x);
    case Activation::identity:
      return x;
    case Activation::relu:
      break;
  }
  return positive;
}

EXPERTD_INLINE Floats apply_gate(Activation activation, const Clamp& clamp, Floats gate, Floats up) {
  if (clamp.kind == ClampKind::none) return activate(activation, gate) * up;
  if (clamp.kind == ClampKind::softcap) {
    return tanh(gate / clamp.first) * clamp.first / (1.f + exp(-gate)) * (tanh(up / clamp.second) * clamp.second);
  }
  const Floats limit = splat(clamp.first), g = gate > limit ? limit : gate;
  const Floats u = up > limit ? limit : up < -limit ? -limit : up;
  return clamp.kind == ClampKind::swiglu ? activate(activation, g) * u : g / (1.f + exp(-clamp.second * g)) * (u + 1.f);
}

// out = activation(x) * times, where `times` may be null.
void activate_run(Activation activation, const float* x, const float* times, int64_t size, float* out) {
  int64_t i = 0;
  for (; activation == Activation::silu && i + kLanes <= size; i += kLanes) {  // the usual case, without a branch
    store(out + i, activate(Activation::silu, load(x + i)) * (times ? load(times + i) : splat(1.f)));
  }
  for (; i < size; i += kLanes) {
    const Floats y = activate(activation, load_some(x + i, size - i));
    store_some(out + i, times ? y * load_some(times + i, size - i) : y, size - i);
  }
}

constexpr int64_t kFloatsPerTask = 16384;

void activate_all(Team& team, const ActivationJob& job) {
  team.each(pieces(job.size, kFloatsPerTask), [&](int64_t task) {
    const int64_t first = task * kFloatsPerTask;
    activate_run(job.activation, job.x + first, job.times ? job.times + first : nullptr, least(kFloatsPerTask, job.size - first), job.out + first);
  });
}

void add(Team& team, const float* x, int64_t size, float scale, float* out) {
  team.each(pieces(size, kFloatsPerTask), [=](int64_t task) {
    for (int64_t i = task * kFloatsPerTask, end = least(size, i + kFloatsPerTask); i < end; ++i) out[i] += x[i] * scale;
  });
}

}  // namespace
}  // namespace expertd
