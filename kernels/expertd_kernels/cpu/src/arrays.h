// NumPy arrays as arguments and results, and the checks on them.
//
// Each kernel leaves the processor's caches full of weights, so the Python after it runs cold. nanobind's
// own arrays, which go through DLPack, then cost more than the small kernels.
#pragma once

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <nanobind/nanobind.h>
#include <numpy/arrayobject.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace expertd {

namespace nb = nanobind;

// A packed array of float, int32_t, int16_t, or anything if T is void. Copy or destroy one only with the GIL.
template <class T, int Dims>
struct Array {
  static constexpr bool ints = std::is_same_v<const T, const int32_t>;
  static constexpr int wanted = ints ? NPY_INT32 : std::is_same_v<T, int16_t> ? NPY_INT16 : NPY_FLOAT32;
  nb::object object;

  template <class... Sizes>
  static Array empty(Sizes... sizes) {
    const npy_intp shape[Dims] = {sizes...};
    PyObject* made = PyArray_SimpleNew(Dims, shape, wanted);
    if (!made) throw nb::python_error();
    return {nb::steal(made)};
  }

  // A view of memory that `owner` keeps.
  template <class... Sizes>
  static Array within(nb::handle owner, T* data, Sizes... sizes) {
    const npy_intp shape[Dims] = {sizes...};
    const Array view{nb::steal(PyArray_SimpleNewFromData(Dims, shape, wanted, data))};
    if (!view.object || PyArray_SetBaseObject(view.array(), owner.inc_ref().ptr()) < 0) throw nb::python_error();
    return view;
  }

  static bool fits(nb::handle given) {
    auto* array = reinterpret_cast<PyArrayObject*>(given.ptr());
    return PyArray_Check(given.ptr()) && PyArray_NDIM(array) == Dims &&
           (std::is_void_v<T> || PyArray_TYPE(array) == wanted) &&
           (std::is_const_v<T> ? PyArray_ISCARRAY_RO(array) : PyArray_ISCARRAY(array));
  }

  PyArrayObject* array() const { return reinterpret_cast<PyArrayObject*>(object.ptr()); }
  T* data() const { return static_cast<T*>(PyArray_DATA(array())); }
  int type() const { return PyArray_TYPE(array()); }
  int64_t shape(int axis) const { return PyArray_DIM(array(), axis); }
  size_t size() const {
    size_t count = 1;
    for (int axis = 0; axis < Dims; ++axis) count *= shape(axis);
    return count;
  }
};

using Rows = Array<const float, 2>;
using OutRows = Array<float, 2>;
using Ids = Array<const int32_t, 1>;
using IdRows = Array<const int32_t, 2>;
using OutIds = Array<int32_t, 2>;
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

template <class A>
int64_t dim(const A& array, int axis) {
  return static_cast<int64_t>(array.shape(axis));
}

template <class A>
void require_shape(const A& array, const char* name, int64_t rows, int64_t cols) {
  if (dim(array, 0) == rows && dim(array, 1) == cols) return;
  const auto shape = [](int64_t r, int64_t c) { return "[" + std::to_string(r) + ", " + std::to_string(c) + "]"; };
  throw std::invalid_argument(std::string(name) + " has shape " + shape(dim(array, 0), dim(array, 1)) +
                              ", expected " + shape(rows, cols));
}

// A checked copy. The array itself may lie in memory that another process can write.
template <class A>
std::vector<int32_t> in_range(const A& ids, const char* name, int64_t low, int64_t end) {
  require(ids.size() <= INT32_MAX, "too many ids for one call");
  std::vector<int32_t> copy(ids.data(), ids.data() + ids.size());
  for (int32_t id : copy) {
    if (id >= low && id < end) continue;
    throw std::invalid_argument(std::string(name) + " " + std::to_string(id) + " is outside [" +
                                std::to_string(low) + ", " + std::to_string(end) + ")");
  }
  return copy;
}

}  // namespace expertd

// An input that does not fit goes through `packing.py`. An output is refused, since a copy would lose the result.
template <class T, int Dims>
struct nanobind::detail::type_caster<expertd::Array<T, Dims>> {
  using Array = expertd::Array<T, Dims>;
  NB_TYPE_CASTER(Array, const_name<std::is_const_v<T>>("array", "packed_writable_array"))

  bool from_python(handle given, uint32_t, cleanup_list*) noexcept {
    if (Array::fits(given)) return value.object = borrow(given), true;
    if (!std::is_const_v<T>) return false;
    try {
      value.object = module_::import_("expertd_kernels.cpu.packing").attr(Array::ints ? "ints" : "floats")(given);
    } catch (const python_error& error) {  // which a caster cannot pass on
      if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
      return false;
    }
    return Array::fits(value.object);
  }

  static handle from_cpp(const Array& made, rv_policy, cleanup_list*) noexcept { return made.object.inc_ref(); }
};
