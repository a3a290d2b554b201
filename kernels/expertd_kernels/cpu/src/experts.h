// The grouped expert FFN, and the weighted sum of its outputs.
#pragma once

#include "activations.h"
#include "files.h"
#include "matmul.h"

namespace expertd {
namespace {

// Rows [first, first + count) of a matrix. From a file, a task reads just its own: they are still in the
// cache when it multiplies them, and no page of the file is ever mapped.
Matrix rows_of(const Matrix& w, int64_t first, int64_t count, Scratch buffer, const ExpertsJob& job) {
  Matrix part = chunk_of(w, first, count);
  Place& scales = part.scaling.place;
  const int64_t value_bytes = part.data ? 0 : count * row_bytes(w), scale_bytes = scales.fd < 0 ? 0 : count * scale_row_bytes(w.scaling);
  if (value_bytes + scale_bytes == 0) return part;
  char* copy = reinterpret_cast<char*>(scratch(buffer, pieces(value_bytes + scale_bytes, sizeof(float))));
  const auto read = [&](Place& place, int64_t bytes, char* to) {
    if (bytes == 0) return;
    __atomic_fetch_add(job.reading, read_exactly(place.fd, place.offset, bytes, to), __ATOMIC_RELAXED);
    place.data = to;
  };
  read(part, value_bytes, copy);
  read(scales, scale_bytes, copy + value_bytes);
  return part;
}

void experts(Team& team, const ExpertsJob& job) {
  const Expert& shape = *job.groups[0].expert;
  const Group& last = job.groups[job.group_count - 1];
  const int64_t width = shape.up.cols, intermediate = shape.up.rows, out_width = shape.down.rows;
  const Input up_input = traits(shape.up.format).input, down_input = traits(shape.down.format).input;
  const Input gate_input = shape.gate.rows ? traits(shape.gate.format).input : up_input;
  const bool integer = down_input != Input::floats;
  const int64_t pairs = last.first + last.count, hidden_stride = integer ? intermediate : packed_stride(intermediate);
  const Packed packed = pack_rows(team, job.x, job.x_rows, width, Norm{}, up_input);
  const Packed for_gate = gate_input == up_input ? packed : pack_rows(team, job.x, job.x_rows, width, Norm{}, gate_input, Scratch::packed_for_gate);
  float* hidden = scratch(Scratch::hidden, pairs * hidden_stride);

  // hidden = activation(gate x) * up x. Rows are gathered by address, not copied.
  const int64_t intermediate_chunks = pieces(intermediate, kChunk);
  team.each(job.group_count * intermediate_chunks, [&](int64_t task) {
    const Group& group = job.groups[task / intermediate_chunks];
    const bool gated = group.expert->gate.rows;
    const int64_t first = task % intermediate_chunks * kChunk, count = least(kChunk, intermediate - first);
    const Matrix gates = gated ? rows_of(group.expert->gate, first, count, Scratch::gate, job) : Matrix{};
    const Matrix ups = rows_of(group.expert->up, first, count, Scratch::task, job);
    const auto row = [&](int64_t i) { return packed[job.rows[group.first + i]]; };
    each_panel(group.count, row, [&](int64_t at, const Panel& x) {
      Products gate, up;
      if (gated) {
        Panel own;
        own.count = x.count;
        for (int64_t r = 0; r < x.count; ++r) own.rows[r] = for_gate[job.rows[group.first + at + r]];
        multiply(own, gates, ups.data, gate);
      }
      multiply(x, ups, end_of(gated ? gates : ups), up);
      for (int64_t r = 0; r < x.count; ++r) {
        for (int64_t n = 0; n < count; n += kLanes) {
          const Floats u = load_some(up[r] + n, count - n);
          store(up[r] + n, gated ? apply_gate(job.activation, job.clamp, load_some(gate[r] + n, count - n), u) : activate(job.activation, u));
        }
        float* to = hidden + (group.first + at + r) * hidden_stride + first;
        if (integer) std::memcpy(to, up[r], count * sizeof(float));  // a group spans several tasks
        else pack(up[r], count, to);
      }
    });
  });

  // out = down hidden
  const Packed inputs = integer ? pack_rows(team, hidden, pairs, intermediate, Norm{}, down_input) : Packed{hidden, hidden_stride};
  const int64_t out_chunks = pieces(out_width, kChunk);
  team.each(job.group_count * out_chunks, [&](int64_t task) {
    const Group& group = job.groups[task / out_chunks];
    const int64_t first = task % out_chunks * kChunk, count = least(kChunk, out_width - first);
    const Matrix downs = rows_of(group.expert->down, first, count, Scratch::task, job);
    const auto row = [&](int64_t i) { return inputs[group.first + i]; };
    each_panel(group.count, row, [&](int64_t at, const Panel& x) {
      Products y;
      multiply(x, downs, end_of(downs), y);
      for (int64_t r = 0; r < x.count; ++r) {
        float* out = job.out + job.pairs[group.first + at + r] * out_width + first;
        for (int64_t n = 0; n < count; n += kLanes) store_some(out + n, load(y[r] + n), count - n);
      }
    });
  });
}

void combine(Team& team, const CombineJob& job) {
  team.each(pieces(job.tokens, kRowsPerTask), [&](int64_t task) {
    for (int64_t t = task * kRowsPerTask; t < least(job.tokens, (task + 1) * kRowsPerTask); ++t) {
      for (int64_t n = 0; n < job.width; n += kLanes) {
        Floats y = {};
        for (int64_t j = t * job.top_k; j < (t + 1) * job.top_k; ++j) {
          if (job.sources[j]) y = fma(splat(job.weights[j]), load_some(job.sources[j] + n, job.width - n), y);
        }
        store_some(job.out + t * job.width + n, y, job.width - n);
      }
    }
  });
}

}  // namespace
}  // namespace expertd
