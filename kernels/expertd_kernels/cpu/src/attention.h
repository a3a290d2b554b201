// Paged attention, with RoPE and the KV cache write fused in.
//
// Positions are cut into segments that do not depend on the step. Each has a softmax of its own, and those are merged in order.
// Within one, scores are summed over dimensions in order and values over positions in order, always from the cache. So prefill,
// in any chunks, gives the bits that decode gives, and threads may share a long context.
#pragma once

#include "kv_cache.h"
#include "panel.h"

namespace expertd {
namespace {

constexpr int kSegment = 192;     // positions
constexpr int kBandQueries = 48;  // that meet a segment's keys and values while those stay in the processor's cache
constexpr int kQueryRows = 6;     // of a tile
constexpr int kScoreStride = kSegment + 4 * kLanes;
constexpr int64_t kMostSplitFloats = 1 << 22;

template <int Rows>
constexpr int kTileVectors = kLanes > 8 || Rows <= 2 ? 4 : 2;

// A softmax over some positions. Its weights are relative to the highest score, and it is followed by their sum of values.
struct alignas(64) Partial {
  float peak, total;

  float* values() { return reinterpret_cast<float*>(this + 1); }
  static constexpr int64_t floats(int64_t padded_dim) { return sizeof(Partial) / sizeof(float) + padded_dim; }

  void clear(int64_t padded_dim) {
    peak = -INFINITY, total = 0;
    std::memset(values(), 0, padded_dim * sizeof(float));
  }

  void merge(Partial& later, int64_t padded_dim) {
    const float higher = later.peak > peak ? later.peak : peak;
    const auto factor = [&](float own) { return own == higher ? 1.f : own - higher < -80.f ? 0.f : expf(own - higher); };
    const float kept = factor(peak), added = factor(later.peak);
    peak = higher, total = total * kept + later.total * added;
    for (int64_t d = 0; d < padded_dim; d += kLanes) store(values() + d, fma(load(later.values() + d), splat(added), load(values() + d) * kept));
  }
};

struct Query {
  const float* vector;  // rotated
  Partial* partial;     // over the segment
  int64_t token, begin, end;  // the last two are the positions that it sees in the segment
};

// scores[r][p] is for position `origin + p`. It prefetches the values, which follow each block's keys.
template <Format F, int Rows>
void score(const Head<F>& head, const Query* queries, int64_t position, int64_t origin, float scale, float (*scores)[kScoreStride]) {
  constexpr int Cols = kTileVectors<Rows>;
  const int64_t last = (queries[Rows - 1].end - 1) / kLanes * kLanes, half = kBlockTokens * head.cache.padded_dim * head.size;
  const char* keys[Cols];
  const float* vectors[Rows];
  Floats acc[Rows][Cols] = {};
  EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) keys[c] = head.key(least(position + c * kLanes, last));
  EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) vectors[r] = queries[r].vector;
  for (int64_t d = 0, dim = head.cache.head_dim; d < dim; ++d) {
    Floats k[Cols];
    EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) {
      if (c * kLanes % kBlockTokens == 0) __builtin_prefetch(keys[c] + half + d * kBlockTokens * head.size, 0, 2);
      k[c] = widen<F>(keys[c] + d * kBlockTokens * head.size);
    }
    EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats q = splat(vectors[r][d]);
      EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) acc[r][c] = fma(q, k[c], acc[r][c]);
    }
  }
  EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
    EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) store(scores[r] + position - origin + c * kLanes, acc[r][c] * scale);
  }
}

void hide_unselected(const AttentionJob& job, const Query& query, int64_t origin, float* scores) {
  const bool* visible = job.visible + query.token * job.groups;
  for (int64_t group = query.begin / job.group_tokens; group * job.group_tokens < query.end; ++group) {
    if (visible[group]) continue;
    const int64_t first = group * job.group_tokens;
    for (int64_t p = first; p < least(first + job.group_tokens, query.end); ++p) scores[p - origin] = -INFINITY;
  }
}

// Turns scores [first, stop) into weights.
void exponentiate(float* scores, int64_t first, int64_t stop, Partial& out) {
  const int64_t begin = first / kLanes * kLanes, end = round_up(stop, kLanes);
  for (int64_t p = begin; p < first; ++p) scores[p] = -INFINITY;
  for (int64_t p = stop; p < end; ++p) scores[p] = -INFINITY;
  Floats peaks = splat(-INFINITY), total = {};
  for (int64_t p = begin; p < end; p += kLanes) {
    const Floats v = load(scores + p);
    peaks = v > peaks ? v : peaks;
  }
  float peak = peaks[0];
  for (int i = 1; i < kLanes; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
  const float base = peak == -INFINITY ? 0 : peak;  // a selection may hide them all
  for (int64_t p = begin; p < end; p += kLanes) {
    const Floats weight = exp(load(scores + p) - base);
    store(scores + p, weight);
    total += weight;
  }
  out.peak = peak, out.total = sum(total);
}

// Adds the weighted values at positions [begin, end), in so many vectors from `dim` on. It prefetches the keys of the next
// segment, if that starts before `length`.
template <Format F, int Rows, int Cols>
void gather_dims(const Head<F>& head, const Query* queries, const float (*weights)[kScoreStride], int64_t begin, int64_t end, int64_t dim,
                 int64_t length) {
  Floats acc[Rows][Cols];
  EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
    EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) acc[r][c] = load(queries[r].partial->values() + dim + c * kLanes);
  }
  const int64_t stride = head.cache.padded_dim * head.size, origin = begin / kSegment * kSegment;
  for (int64_t p = begin; p < end;) {
    const char* value = head.value(p) + dim * head.size;
    const char* ahead = head.block(least(p + kSegment, length - 1), 0) + dim * kBlockTokens * head.size;
    for (const int64_t stop = least(end, round_up(p + 1, kBlockTokens)); p < stop; ++p, value += stride) {
      EXPERTD_UNROLL for (int at = 0; at < Cols * kLanes * head.size; at += 64) __builtin_prefetch(ahead + at, 0, 2);
      ahead += Cols * kLanes * head.size;
      Floats v[Cols];
      EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) v[c] = widen<F>(value + c * kLanes * head.size);
      EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats weight = splat(weights[r][p - origin]);
        EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) acc[r][c] = fma(weight, v[c], acc[r][c]);
      }
    }
  }
  EXPERTD_UNROLL for (int r = 0; r < Rows; ++r) {
    EXPERTD_UNROLL for (int c = 0; c < Cols; ++c) store(queries[r].partial->values() + dim + c * kLanes, acc[r][c]);
  }
}

template <Format F, int Rows>
void gather(const Head<F>& head, const Query* queries, const float (*weights)[kScoreStride], int64_t begin, int64_t end, int64_t length) {
  if (begin >= end) return;
  constexpr int Cols = kTileVectors<Rows>;
  const int64_t dims = round_up(head.cache.head_dim, kLanes);
  int64_t dim = 0;
  for (; dim + Cols * kLanes <= dims; dim += Cols * kLanes) gather_dims<F, Rows, Cols>(head, queries, weights, begin, end, dim, length);
  for (; dim < dims; dim += kLanes) gather_dims<F, Rows, 1>(head, queries, weights, begin, end, dim, length);
}

// Fills the partials of a tile of queries, each of which sees some of the segment.
template <Format F, int Rows>
void attend_tile(const AttentionJob& job, const Head<F>& head, const Query* queries, int64_t length) {
  alignas(64) float scores[Rows][kScoreStride];
  const int64_t origin = queries[0].begin / kSegment * kSegment;
  for (int64_t p = queries[0].begin / kLanes * kLanes; p < queries[Rows - 1].end; p += kTileVectors<Rows> * kLanes) {
    score<F, Rows>(head, queries, p, origin, job.scale, scores);
  }
  // Positions that every query sees are read once for all; those at the edges, by each alone.
  const int64_t shared_begin = queries[Rows - 1].begin, shared_end = most(shared_begin, queries[0].end);
  for (int r = 0; r < Rows; ++r) {
    if (job.visible) hide_unselected(job, queries[r], origin, scores[r]);
    exponentiate(scores[r], queries[r].begin - origin, queries[r].end - origin, *queries[r].partial);
    gather<F, 1>(head, queries + r, scores + r, queries[r].begin, least(shared_begin, queries[r].end), length);
  }
  gather<F, Rows>(head, queries, scores, shared_begin, shared_end, length);
  for (int r = 0; r < Rows; ++r) gather<F, 1>(head, queries + r, scores + r, shared_end, queries[r].end, length);
}

// The queries of some tokens of one sequence that share a key-value head, counted token by token.
template <Format F>
class Band {
 public:
  const int64_t size;

  Band(const AttentionJob& job, int64_t sequence, int64_t kv_head, int64_t first_token, int64_t end_token)
      : size((end_token - first_token) * (job.heads / job.cache.kv_heads)), job_(job),
        head_{job.cache, job.blocks + sequence * job.max_blocks, kv_head}, group_(job.heads / job.cache.kv_heads), first_token_(first_token),
        first_end_(job.lengths[sequence] - (job.starts[sequence + 1] - 1 - first_token)), padded_(job.cache.padded_dim),
        memory_(scratch(Scratch::task, size * (padded_ + Partial::floats(padded_)) + kQueryRows * Partial::floats(padded_))) {}

  int64_t first_segment() const { return begin(0) / kSegment; }
  int64_t end_segment() const { return pieces(end(size - 1), kSegment); }
  bool sees(int64_t q, int64_t segment) const { return begin(q) < (segment + 1) * kSegment && end(q) > segment * kSegment; }
  int64_t row(int64_t q) const { return token(q) * job_.heads + head(q); }

  void rotate_queries() {
    for (int64_t q = 0; q < size; ++q) rotate(job_, token(q), head(q), memory_ + q * padded_);
  }

  // Calls take(q, partial) for each query that sees the segment.
  template <class Take>
  void attend(int64_t segment, const Take& take) {
    int64_t first = 0, stop = size;
    while (first < stop && !sees(first, segment)) ++first;
    while (first < stop && !sees(stop - 1, segment)) --stop;
    each_piece(stop - first, kQueryRows, [&](int64_t at, int64_t count) {
      Query queries[kQueryRows];
      for (int64_t r = 0, q = first + at; r < count; ++r, ++q) {
        queries[r] = {memory_ + q * padded_, &partial(size + r), token(q), most(begin(q), segment * kSegment), least(end(q), (segment + 1) * kSegment)};
        queries[r].partial->clear(padded_);
      }
      with_count<kQueryRows>(count, [&]<int Rows>() { attend_tile<F, Rows>(job_, head_, queries, end(size - 1)); });
      for (int64_t r = 0; r < count; ++r) take(first + at + r, *queries[r].partial);
    });
  }

  // each_partial(segment, take) does as `attend` does.
  template <class EachPartial>
  void merge_segments(const EachPartial& each_partial) {
    for (int64_t q = 0; q < size; ++q) partial(q).clear(padded_);
    for (int64_t segment = first_segment(); segment < end_segment(); ++segment) {
      each_partial(segment, [&](int64_t q, Partial& later) { partial(q).merge(later, padded_); });
    }
    for (int64_t q = 0, dim = job_.cache.head_dim; q < size; ++q) {
      Partial& whole = partial(q);
      const float total = job_.sinks ? whole.total + expf(job_.sinks[head(q)] - whole.peak) : whole.total;
      float* out = job_.out + row(q) * dim;
      for (int64_t d = 0; d < dim; ++d) out[d] = whole.values()[d] / total;
    }
  }

 private:
  int64_t token(int64_t q) const { return first_token_ + q / group_; }
  int64_t head(int64_t q) const { return head_.index * group_ + q % group_; }
  int64_t end(int64_t q) const { return first_end_ + q / group_; }
  int64_t begin(int64_t q) const { return job_.window ? most(0, end(q) - job_.window) : 0; }
  Partial& partial(int64_t q) const { return *reinterpret_cast<Partial*>(memory_ + size * padded_ + q * Partial::floats(padded_)); }

  const AttentionJob& job_;
  const Head<F> head_;
  const int64_t group_, first_token_, first_end_, padded_;
  float* const memory_;  // the rotated queries, their merged partials, and a tile's
};

template <Format F>
void remember_all(Team& team, const AttentionJob& job) {
  constexpr int64_t kPerTask = 32;
  const int64_t tokens = job.starts[job.sequences], all = tokens * job.cache.kv_heads;
  team.each(pieces(all, kPerTask), [&](int64_t task) {
    for (int64_t i = task * kPerTask; i < least(all, (task + 1) * kPerTask); ++i) {
      const int64_t token = i % tokens, s = sequence_of(job.starts, token);
      remember(job, Head<F>{job.cache, job.blocks + s * job.max_blocks, i / tokens}, token, job.lengths[s] - (job.starts[s + 1] - token));
    }
  });
}

template <Format F>
void attend_in(Team& team, const AttentionJob& job) {
  remember_all<F>(team, job);
  // A task is one head and a span of the step's tokens. In decode they share nothing, so a span is one.
  const int64_t tokens = job.starts[job.sequences], kv_heads = job.cache.kv_heads, enough = 2 * team.threads();
  const int64_t widest = least(kBandQueries * kv_heads / job.heads, most(tokens * kv_heads / enough, kQueryRows));
  const int64_t span = tokens > job.sequences ? most(widest, 1) : 1, spans = pieces(tokens, span), tasks = kv_heads * spans;
  const auto each_band = [&](int64_t task, const auto& body) {
    const int64_t begin = task % spans * span, end = least(tokens, begin + span);
    for (int64_t s = sequence_of(job.starts, begin); s < job.sequences && job.starts[s] < end; ++s) {
      if (job.starts[s] == job.starts[s + 1]) continue;
      Band<F> band(job, s, task / spans, most(begin, job.starts[s]), least(end, job.starts[s + 1]));
      body(band);
    }
  };
  int64_t segments = 0;
  for (int64_t s = 0; s < job.sequences; ++s) segments = most(segments, pieces(job.lengths[s], kSegment));
  const int64_t each = Partial::floats(job.cache.padded_dim), split_floats = tokens * job.heads * segments * each;
  if (tasks >= enough || team.threads() == 1 || segments == 1 || split_floats > kMostSplitFloats) {
    return team.each(tasks, [&](int64_t task) {
      each_band(task, [](Band<F>& band) {
        band.rotate_queries();
        band.merge_segments([&](int64_t segment, const auto& take) { band.attend(segment, take); });
      });
    });
  }

  // Too few for the threads, so each segment is a task, and the merging comes afterwards.
  float* partials = scratch(Scratch::hidden, split_floats);
  const auto kept = [&](int64_t row, int64_t segment) { return reinterpret_cast<Partial*>(partials + (row * segments + segment) * each); };
  team.each(tasks * segments, [&](int64_t task) {
    each_band(task / segments, [&, segment = task % segments](Band<F>& band) {
      if (segment < band.first_segment() || segment >= band.end_segment()) return;
      band.rotate_queries();
      band.attend(segment, [&](int64_t q, Partial& partial) { std::memcpy(kept(band.row(q), segment), &partial, each * sizeof(float)); });
    });
  });
  team.each(tasks, [&](int64_t task) {
    each_band(task, [&](Band<F>& band) {
      band.merge_segments([&](int64_t segment, const auto& take) {
        for (int64_t q = 0; q < band.size; ++q) {
          if (band.sees(q, segment)) take(q, *kept(band.row(q), segment));
        }
      });
    });
  });
}

void attend(Team& team, const AttentionJob& job) {
  if (job.cache.format == Format::float32) return attend_in<Format::float32>(team, job);
  attend_in<Format::float16>(team, job);
}

}  // namespace
}  // namespace expertd
