// The kernels' Python bindings. Each function checks shapes and ids, then releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <span>
#include <stdexcept>

#include "arrays.h"
#include "bound.h"
#include "dispatch.h"
#include "kernels.h"
#include "links.h"
#include "mixers.h"
#include "routing.h"
#include "tables.h"

using namespace nanobind::literals;

namespace expertd {
namespace {

std::vector<std::pair<std::string, const Build*>> runnable_builds() {
  std::vector<std::pair<std::string, const Build*>> builds;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) builds.emplace_back("avx512_vnni", &avx512_vnni);
  if (has_avx512) builds.emplace_back("avx512", &avx512);
  if (has_avx2) builds.emplace_back("avx2", &avx2);
#endif
  builds.emplace_back("portable", &portable);
  return builds;
}

const Build& build_named(const std::string& name) {
  for (const auto& [candidate, build] : runnable_builds()) {
    if (candidate == name) return *build;
  }
  throw std::invalid_argument("this processor cannot run a build named '" + name + "'");
}

struct Processor : Mixers {
  Processor(const std::string& name, int threads, const std::vector<int>& cores) : Mixers(build_named(name), threads, cores) {}

  bool repack(nb::ndarray<uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu> values, uint32_t cols, Format format) {
    const Bound matrix(Bound::InMemory(values), cols, format, {});
    nb::gil_scoped_release release;
    return build.repack(matrix);
  }

  OutRows embed(const Bound& table, const Ids& tokens, float scale) {
    const auto rows = in_range(tokens, "token", 0, table.rows);
    OutRows out = OutRows::empty(dim(tokens, 0), table.cols);
    nb::gil_scoped_release release;
    const Matrix& stored = table.alone().in_memory();
    team.each(std::ssize(rows), [&](int64_t t) { build.widen_row(stored, rows[t], scale, out.data() + t * table.cols); });
    return out;
  }

  // Adds to `sum`, if there is one.
  OutRows linear(const Rows& x, const Bound& weight, const GivenNorm& norm, float scale, const std::optional<OutRows>& sum) {
    const int64_t outputs = weight.stacked_rows();
    OutRows out = sum ? *sum : OutRows::empty(dim(x, 0), outputs);
    require_shape(x, "x", dim(x, 0), weight.cols);
    require_shape(out, "out", dim(x, 0), outputs);
    for (const Bound& more : weight.below) more.in_memory();
    LinearJob job{x.data(), dim(x, 0), norm_of(norm, weight.cols), weight.in_memory(), scale, sum.has_value(), out.data(), outputs};
    nb::gil_scoped_release release;
    build.linear(team, job);
    for (const Matrix& more : weight.below) {
      job.out += job.weight.rows, job.weight = more;
      build.linear(team, job);
    }
    return out;
  }

  // x[heads, T, in] gives out[heads, T, out].
  void linear_heads(Array<const float, 3> x, const Bound& weight, Array<float, 3> out) {
    const int64_t heads = dim(x, 0), tokens = dim(x, 1), each = dim(out, 2);
    require_shape(out, "out", heads, tokens);
    require_shape(weight, "the weights", heads * each, dim(x, 2));
    const Matrix& all = weight.alone().in_memory();
    require(!all.bias, "a product by heads takes no bias");
    nb::gil_scoped_release release;
    for (int64_t h = 0; h < heads; ++h) {
      const Matrix own = chunk_of(all, h * each, each);
      build.linear(team, {x.data() + h * tokens * all.cols, tokens, Norm{}, own, 1.f, false, out.data() + h * tokens * each, each});
    }
  }

  void normalize(Rows x, Array<const float, 1> norm, float eps, OutRows out) {
    const int64_t width = dim(norm, 0);
    require(width > 0 && dim(x, 1) % width == 0, "the norm's width does not divide the rows'");
    require_shape(out, "out", dim(x, 0), dim(x, 1));
    nb::gil_scoped_release release;
    const int64_t columns = dim(x, 1);
    team.each(dim(x, 0), [&](int64_t row) {
      for (int64_t at = row * columns; at < (row + 1) * columns; at += width) {
        build.normalize(x.data() + at, width, {norm.data(), eps}, out.data() + at);
      }
    });
  }

  OutRows activate(const Rows& x, Activation activation, const std::optional<Rows>& times) {
    if (times) require_shape(*times, "times", dim(x, 0), dim(x, 1));
    OutRows out = OutRows::empty(dim(x, 0), dim(x, 1));
    nb::gil_scoped_release release;
    build.activate(team, {x.data(), times ? times->data() : nullptr, dim(x, 0) * dim(x, 1), activation, out.data()});
    return out;
  }

  void add(Rows x, float scale, OutRows out) {
    require_shape(out, "out", dim(x, 0), dim(x, 1));
    nb::gil_scoped_release release;
    build.add(team, x.data(), x.size(), scale, out.data());
  }

  std::tuple<OutRows, OutIds, OutRows> gate(const Rows& hidden, const Bound& weight, const GivenNorm& norm, int64_t top_k,
                                            const std::tuple<bool, bool, float, int64_t, int64_t, Vector>& how) {
    const auto& [sigmoid, normalize, scale, groups, top_groups, bias] = how;
    const int64_t tokens = dim(hidden, 0), width = weight.cols;
    require(top_k >= 1 && top_k <= weight.rows, "top_k must be between 1 and the number of experts");
    require_shape(hidden, "hidden", tokens, width);
    require(groups >= 1 && top_groups >= 1 && weight.rows % groups == 0, "the experts do not divide into these groups");
    require(top_groups >= groups || weight.rows >= 2 * groups, "a group needs two experts");
    require(!bias || dim(*bias, 0) == weight.rows, "the bias must have one value for each expert");
    const Scoring scoring{sigmoid, normalize, scale, groups, top_groups, bias ? bias->data() : nullptr};
    const Norm checked = norm_of(norm, width);
    OutRows x = OutRows::empty(tokens, width), weights = OutRows::empty(tokens, top_k);
    OutIds ids = OutIds::empty(tokens, top_k);
    nb::gil_scoped_release release;
    float* scores = scratch(Scratch::hidden, tokens * weight.rows);
    team.each(tokens, [&](int64_t t) {
      if (checked.weight) build.normalize(hidden.data() + t * width, width, checked, x.data() + t * width);
      else std::copy_n(hidden.data() + t * width, width, x.data() + t * width);
    });
    build.linear(team, {x.data(), tokens, Norm{}, weight.alone().in_memory(), 1.f, false, scores, weight.rows});
    team.each(tokens, [&](int64_t t) {
      choose(scores + t * weight.rows, weight.rows, top_k, scoring, ids.data() + t * top_k, weights.data() + t * top_k);
    });
    return {std::move(x), std::move(ids), std::move(weights)};
  }

  // Returns the seconds that a thread spent reading files, on average.
  double experts(Rows x, IdRows pairs, const Table& table, OutRows out) {
    const int64_t count = dim(pairs, 1);
    require_shape(x, "x", dim(x, 0), table.width);
    require_shape(pairs, "pairs", 2, count);
    require_shape(out, "out", count, table.out_width);
    const auto row_of = in_range(std::span(pairs.data(), count), "row", 0, dim(x, 0));
    const auto ids = in_range(std::span(pairs.data() + count, count), "expert", -1, table.entries.size());
    ExpertCall call(table, row_of, ids);
    std::vector<std::shared_ptr<const Expert>> held;  // another thread may change the table
    call.each([&](int32_t id, int64_t) { held.push_back(table.entries[id]); });
    nb::gil_scoped_release release;
    const int64_t reading = call.run(build, team, x.data(), dim(x, 0), out.data());
    team.rest();
    return reading * 1e-9 / team.threads();
  }

  OutRows combine(const std::vector<Rows>& parts, const IdRows& slots, const Rows& weights, int64_t width) {
    const int64_t tokens = dim(slots, 0), top_k = dim(slots, 1);
    require_shape(weights, "weights", tokens, top_k);
    OutRows out = OutRows::empty(tokens, width);
    std::vector<const float*> rows, sources;
    for (const Rows& part : parts) {
      require_shape(part, "a part", dim(part, 0), width);
      for (int64_t r = 0; r < dim(part, 0); ++r) rows.push_back(part.data() + r * width);
    }
    for (int32_t slot : in_range(slots, "slot", -1, rows.size())) sources.push_back(slot < 0 ? nullptr : rows[slot]);
    nb::gil_scoped_release release;
    build.combine(team, {sources.data(), weights.data(), tokens, top_k, width, out.data()});
    return out;
  }
};

auto exact(const char* name) { return nb::arg(name).noconvert(); }

}  // namespace
}  // namespace expertd

NB_MODULE(_native, m) {
  using namespace expertd;
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  nb::set_leak_warnings(false);  // Daemon threads may hold objects at exit.
#define EXPERTD_VALUE(name, ...) .value(#name, Format::name)
  nb::enum_<Format>(m, "Format") EXPERTD_FORMATS(EXPERTD_VALUE);
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("relu2", Activation::relu2)
      .value("identity", Activation::identity)
      .value("sigmoid", Activation::sigmoid)
      .value("tanh", Activation::tanh);
  nb::enum_<ClampKind>(m, "ClampKind")
      .value("none", ClampKind::none)
      .value("offset", ClampKind::offset)
      .value("swiglu", ClampKind::swiglu)
      .value("softcap", ClampKind::softcap);
  nb::class_<Bound>(m, "Matrix")
      .def(nb::init<const Bound::Part&, uint32_t, Format, const Vector&>(), exact("values"), "cols"_a, "format"_a, "bias"_a.none())
      .def("scale_by", &Bound::scale_by, exact("scales"), "format"_a, "block_rows"_a, "block_cols"_a, "global_scale"_a, exact("zeros").none())
      .def("use_codebook", &Bound::use_codebook, exact("entries"))
      .def("mark_repacked", &Bound::mark_repacked)
      .def("append", &Bound::append)
      .def_prop_ro("rows", &Bound::stacked_rows)
      .def_prop_ro("cols", [](const Bound& matrix) { return matrix.cols; });
  nb::class_<Table>(m, "Table")
      .def(nb::init<uint32_t, int64_t, int64_t, int64_t, bool, Activation, ClampKind, float, float>())
      .def("put", &Table::put, "expert"_a, "gate"_a.none(), "up"_a, "down"_a)
      .def("drop", [](Table& table, size_t expert) { table.entries.at(expert).reset(); });
  nb::class_<FixedPoint>(m, "FixedPoint")
      .def("narrow", &FixedPoint::narrow)
      .def("widen", &FixedPoint::widen)
      .def("fold", &FixedPoint::fold)
      .def("total", &FixedPoint::total);
  bind_links(m);
  nb::class_<Processor>(m, "Processor")
      .def(nb::init<const std::string&, int, const std::vector<int>&>())
      .def("fixed_point", [](Processor& own) { return FixedPoint{own.build, own.team}; }, nb::keep_alive<0, 1>())
      .def(
          "router_end",
          [](Processor& own, int socket, uint64_t epoch, const std::vector<int64_t>& widths) {
            return RouterEnd({own.build, own.team, socket, epoch}, widths);
          },
          nb::keep_alive<0, 1>())
      .def(
          "worker_end",
          [](Processor& own, int socket, uint64_t epoch, const BoundResidents& residents) {
            return BoundWorkerEnd({own.build, own.team, socket, epoch}, residents);
          },
          nb::keep_alive<0, 1>(), nb::keep_alive<0, 4>())
      .def("keep_cores", [](Processor& own) { own.team.takes_turns = false; })
      .def("repack", &Processor::repack, exact("values"), "cols"_a, "format"_a)
      .def("embed", &Processor::embed)
      .def("linear", &Processor::linear)
      .def("add", &Processor::add)
      .def("linear_heads", &Processor::linear_heads)
      .def("normalize", &Processor::normalize)
      .def("gate", &Processor::gate)
      .def("experts", &Processor::experts)
      .def("attend", &Processor::attend)
      .def("select", &Processor::select)
      .def("convolve", &Processor::convolve)
      .def("scan", &Processor::scan)
      .def("activate", &Processor::activate)
      .def("combine", &Processor::combine);
  m.def("split", &split);
  m.def("deal", &deal);
  m.def("builds", [] {
    std::vector<std::string> names;
    for (const auto& build : runnable_builds()) names.push_back(build.first);
    return names;
  });
}
