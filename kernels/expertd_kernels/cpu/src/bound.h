// Weights as Python hands them over. A matrix is checked once, and keeps its memory alive.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <tuple>
#include <variant>
#include <vector>

#include "arrays.h"
#include "kernels.h"

namespace expertd {

using Vector = std::optional<Array<const float, 1>>;

using GivenNorm = std::optional<std::pair<Array<const float, 1>, float>>;

inline Norm norm_of(const GivenNorm& norm, int64_t width) {
  if (!norm) return {};
  require(dim(norm->first, 0) == width, "the norm's width differs from the rows'");
  return {norm->first.data(), norm->second};
}

struct Bound : Matrix {
  using InMemory = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  // A descriptor, an offset, and the rows and bytes of each. The file must stay open while the matrix is in use.
  using InFile = std::tuple<int, int64_t, uint32_t, uint32_t>;
  using Part = std::variant<InMemory, InFile>;

  std::vector<Bound> below;  // further rows, perhaps in other formats

  Bound(const Part& values, uint32_t columns, Format f, const Vector& b) : biases_(b) {
    const Traits& own = traits(f);
    require(own.input != Input::none, "that format is only for scales");
    const auto [height, bytes] = keep(values, is_plain(f) ? own.bytes : 1, *this);
    format = f, rows = height, cols = columns, bias = b ? b->data() : nullptr;
    require(rows > 0 && cols > 0, "a weight matrix cannot be empty");
    require(cols % own.values == 0, "a row must be whole blocks of its format, which have 16, 32 or 256 columns");
    require(row_bytes(*this) == bytes, "the weights' rows do not hold that many columns");
    require(!b || dim(*b, 0) == rows, "the bias must have one value for each row of the weights");
  }

  void scale_by(const Part& scales, Format f, uint32_t down, uint32_t across, float global, const std::optional<InMemory>& zeros) {
    const int unit = std::max(traits(format).values, 16);
    require(traits(format).scales_apart && (traits(f).input == Input::floats || traits(f).input == Input::none), "the scales do not fit the format");
    require(down > 0 && across > 0 && across % unit == 0, "a scale must cover whole blocks of values");
    require(down == 1 || std::holds_alternative<InMemory>(scales), "only scales of single rows may lie in a file");
    Scaling checked{{}, f, down, across, (cols + across - 1) / across, 0, nullptr, global};
    const std::pair<int64_t, int64_t> grid{(rows + down - 1) / down, checked.across};
    require(keep(scales, traits(f).bytes, checked.place) == std::pair{grid.first, scale_row_bytes(checked)}, "the scales have the wrong shape");
    if (zeros) {
      Place place;
      require(keep(*zeros, 1, place) == grid, "there must be one zero point for each scale");
      checked.zeros = reinterpret_cast<const uint8_t*>(place.data);
    }
    scaling = checked;
  }

  void use_codebook(const InMemory& entries) {
    Place place;
    const auto [count, bytes] = keep(entries, 1, place);
    require(count * bytes == traits(format).codebook_bytes, "the codebook does not fit the format");
    codebook = reinterpret_cast<const int8_t*>(place.data);
  }

  void mark_repacked() {
    require(data && may_be_repacked(*this), "no such matrix is ever repacked");
    repacked = true;
  }

  void append(const Bound& more) {
    require(more.cols == cols && more.below.empty(), "stacked matrices must have the same columns");
    below.push_back(more);
  }

  int64_t shape(int axis) const { return axis == 0 ? rows : cols; }

  int64_t stacked_rows() const {
    int64_t all = rows;
    for (const Bound& more : below) all += more.rows;
    return all;
  }

  const Matrix& complete() const {
    require(scaling.across || !traits(format).scales_apart, "scales are missing");
    require(codebook || !traits(format).codebook_bytes, "the codebook is missing");
    return *this;
  }

  const Matrix& in_memory() const {
    require(data && scaling.place.fd < 0, "only an expert's matrices may lie in a file");
    return complete();
  }

  const Bound& alone() const {
    require(below.empty(), "only a projection may be several matrices");
    return *this;
  }

 private:
  Vector biases_;
  std::vector<InMemory> kept_;

  // Returns its rows, and the bytes of each.
  std::pair<int64_t, int64_t> keep(const Part& part, size_t item_size, Place& place) {
    if (const InFile* in_file = std::get_if<InFile>(&part)) {
      const auto [descriptor, start, height, bytes] = *in_file;
      require(descriptor >= 0 && start >= 0, "a weight matrix cannot start before its file");
      place = {nullptr, descriptor, start};
      return {height, bytes};
    }
    const InMemory& array = kept_.emplace_back(std::get<InMemory>(part));
    require(array.itemsize() == item_size, "the weights' item size does not fit their format");
    place = {static_cast<const char*>(array.data())};
    return {dim(array, 0), dim(array, 1) * item_size};
  }
};

}  // namespace expertd
