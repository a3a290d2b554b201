// What the bindings hand to the kernels. Every field has been checked by then.
#pragma once

#include <cstdint>

#include "formats.h"
#include "team.h"

namespace expertd {

enum class Activation { silu, gelu, gelu_tanh, relu, relu2, identity };

constexpr int kBlockTokens = 16, kMaxHeadDim = 1024;

struct Norm {
  const float* weight;  // null: rows pass unchanged
  float eps;
};

// out = scale * (norm(x) W' + bias), added to what `out` holds if `accumulate`.
struct LinearJob {
  const float* x;
  int64_t rows;
  Norm norm;
  Matrix weight;
  float scale;
  bool accumulate;
  float* out;
  int64_t out_stride;
};

struct Expert {
  Matrix gate, up, down;  // gate.rows is 0 in an expert without one
};

// The pairs of one expert: entries [first, first + count) of the job's `rows` and `pairs`.
struct Group {
  Expert expert;
  int64_t first, count;
};

struct ExpertsJob {
  const float* x;
  int64_t x_rows;
  const Group* groups;  // at least one, all of one shape and with the same inputs
  int64_t group_count;
  const int32_t* rows;   // the row of x that each entry reads
  const int32_t* pairs;  // the row of out that each entry writes
  Activation activation;
  float limit, alpha;  // of a clamped gate; otherwise the limit is 0
  float* out;
  int64_t* reading;  // the nanoseconds that all threads spend reading files are added here
};

// One layer's cache, [blocks, kv_heads, 2, kBlockTokens * padded_dim]. Keys are stored as
// [dim, token] and values as [token, dim], so that neither product needs a sum across lanes.
struct Cache {
  char* data;
  Format format;
  int64_t kv_heads, head_dim, padded_dim;
};

struct AttentionJob {
  const float* qkv;  // [tokens, (heads + 2 kv_heads) * head_dim]
  int64_t heads;
  const float *cos, *sin;  // [tokens, rotary_half]
  int64_t rotary_half;
  int64_t sequences;
  const int32_t* starts;   // [sequences + 1]: each sequence's first row
  const int32_t* lengths;  // [sequences]: its tokens, the new ones included
  const int32_t* blocks;   // [sequences, max_blocks]
  int64_t max_blocks;
  Cache cache;
  int64_t window;  // 0: the whole sequence
  float scale;
  const float* sinks;  // [heads], or null
  float* out;  // [tokens, heads * head_dim]
};

// y[t] = the sum over j, in order, of weights[t, j] * sources[t, j]. A null source is skipped.
struct CombineJob {
  const float* const* sources;
  const float* weights;
  int64_t tokens, top_k, width;
  float* out;
};

// build.cpp, compiled for one instruction set.
struct Build {
  void (*widen_row)(const Matrix&, int64_t row, float scale, float* out);
  void (*normalize)(const float* x, int64_t width, Norm, float* out);
  void (*linear)(Team&, const LinearJob&);
  void (*experts)(Team&, const ExpertsJob&);
  void (*attend)(Team&, const AttentionJob&);
  void (*combine)(Team&, const CombineJob&);
};

extern const Build portable, avx2, avx512, avx512_vnni;

}  // namespace expertd
