// What the bindings hand to the kernels. Every field has been checked by then.
#pragma once

#include <cstdint>

#include "formats.h"
#include "team.h"

namespace expertd {

enum class Activation { silu, gelu, gelu_tanh, relu, relu2, identity, sigmoid, tanh };

// The bound on a gated expert's gate. Its two numbers are those of its class in `interface.py`.
enum class ClampKind { none, offset, swiglu, softcap };

struct Clamp {
  ClampKind kind;
  float first, second;
};

constexpr int kBlockTokens = 16, kMaxHeadDim = 1024;
constexpr int kStrip = 32;  // the columns of a head's recurrent state that lie together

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
  const Expert* expert;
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
  Clamp clamp;
  float* out;
  int64_t* reading;  // the nanoseconds that all threads spend reading files are added here
};

// One layer's cache, [blocks, kv_heads, 2, kBlockTokens * padded_dim]. Keys are stored as
// [dim, token] and values as [token, dim], so that neither product needs a sum across lanes.
// A latent cache is [blocks, 1, 1, kBlockTokens * padded_dim], with keys as [token, dim].
struct Cache {
  char* data;
  Format format;
  int64_t kv_heads, head_dim, padded_dim;
  int64_t latent_dim;  // if not 0, a value is so many last dimensions of its key
};

// Where the rows of one step belong.
struct Paging {
  int64_t sequences;
  const int32_t* starts;   // [sequences + 1]: each sequence's first row
  const int32_t* lengths;  // [sequences]: its tokens, the new ones included
  const int32_t* blocks;   // [sequences, max_blocks]
  int64_t max_blocks;
};

struct AttentionJob : Paging {
  const float* qkv;  // [tokens, (heads + 2 kv_heads) * head_dim], without the values if the cache is latent
  int64_t heads;
  const float *cos, *sin;  // [tokens, rotary_half]
  int64_t rotary_half;
  Cache cache;
  int64_t window;  // 0: the whole sequence
  float scale;
  const float* sinks;  // [heads], or null
  const bool* visible;  // [tokens, groups], or null
  int64_t groups, group_tokens;
  float* out;  // [tokens, heads * the size of a value]
  Norm norms[3] = {};  // of each head's query, key and value
};

struct SelectionJob : Paging {
  const float* queries;  // [tokens, heads, dim]
  const float* keys;     // [tokens, dim]
  int64_t heads, dim, group_tokens, count;
  float* cache;   // [blocks, kBlockTokens / group_tokens, dim]
  bool* visible;  // [tokens, max_blocks * kBlockTokens / group_tokens], all false
};

// Where the rows of one step find their recurrent state, and where they leave it. No slot is both.
struct Slots {
  int64_t sequences;
  const int32_t* starts;   // [sequences + 1]
  const int32_t* sources;  // [sequences]; -1 for zeros
  const int32_t* targets;  // [tokens]; -1 for none
  float* state;
  int64_t slot_size;
};

// A slot is [(taps - 1) * dilation, channels], the latest inputs.
struct ConvolutionJob : Slots {
  const float *x, *weight, *bias;  // [tokens, channels], [taps, channels], and [channels] or null
  int64_t channels, taps, dilation;
  Activation activation;
  float* out;
};

// A slot is [heads, strips, key_dim, kStrip].
struct ScanJob : Slots {
  const float *x, *steps;
  const float *rates, *step_bias, *skip;  // [heads]; `skip` may be null
  int64_t heads, key_heads, key_dim, value_dim;
  bool delta, tiled;
  float* out;  // [tokens, heads * value_dim]
};

// out = activation(x) * times, where `times` may be null.
struct ActivationJob {
  const float *x, *times;
  int64_t size;
  Activation activation;
  float* out;
};

// y[t] = the sum over j, in order, of weights[t, j] * sources[t, j]. A null source is skipped.
struct CombineJob {
  const float* const* sources;
  const float* weights;
  int64_t tokens, top_k, width;
  float* out;
};

// As in `fixed_point.py`.
constexpr int kNarrowBits = 15, kTermBits = 22, kTermHead = 2, kFinestGrid = -120, kNotFinite = 127;

struct FoldJob {
  struct Run {
    int64_t first, end;
    int grid;
  };
  const float* y;
  const int32_t* tokens;
  const float* weights;
  int64_t pairs, width;
  float* sizes;  // this and the next two are scratch, with room for each pair
  int* grids;
  Run* terms;
  int32_t* out;
};

struct Term {
  const int32_t* values;
  int grid;
};

struct TotalJob {
  const Term* terms;
  const int64_t* starts;  // [tokens + 1]: each token's first term
  int64_t tokens, width;
  float* out;
};

// build.cpp, compiled for one instruction set.
struct Build {
  void (*widen_row)(const Matrix&, int64_t row, float scale, float* out);
  bool (*repack)(const Matrix&);
  void (*normalize)(const float* x, int64_t width, Norm, float* out);
  void (*linear)(Team&, const LinearJob&);
  void (*experts)(Team&, const ExpertsJob&);
  void (*attend)(Team&, const AttentionJob&);
  void (*attend_latent)(Team&, const AttentionJob&);
  void (*select)(Team&, const SelectionJob&);
  void (*convolve)(Team&, const ConvolutionJob&);
  void (*scan)(Team&, const ScanJob&);
  void (*activate)(Team&, const ActivationJob&);
  void (*add)(Team&, const float* x, int64_t size, float scale, float* out);
  void (*combine)(Team&, const CombineJob&);
  void (*narrow)(Team&, const float* x, int64_t rows, int64_t width, int16_t* out);
  void (*widen)(const int16_t* x, int64_t rows, int64_t width, float* out);
  int64_t (*fold)(Team&, const FoldJob&);
  void (*total)(Team&, const TotalJob&);
};

extern const Build portable, avx2, avx512, avx512_vnni;

}  // namespace expertd
