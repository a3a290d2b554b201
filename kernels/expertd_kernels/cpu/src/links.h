// The bindings of a shm link's native ends.
#pragma once

#include "dispatch.h"
#include "shm_ends.h"
#include "tables.h"

namespace expertd {

using GivenFrame = std::tuple<Array<void, 2>, OutIds, Array<int32_t, 1>, Array<float, 1>, OutIds>;

// Keeps the memory of an end's frames.
class BoundFrames {
 public:
  void bind(LinkEnd& end, const FrameLayout& layout, const GivenFrame& given) {
    const auto [version, rows, pairs, width, out_width] = layout;
    const auto& [x, ids, tokens, weights, out] = given;
    const bool narrow = version == Header::narrow_sums;
    require((narrow || version == Header::sums) && x.type() == (narrow ? NPY_INT16 : NPY_FLOAT32), "the rows do not fit the version");
    require_shape(x, "x", rows, narrow + width);
    require_shape(ids, "pairs", 2, pairs);
    require(dim(tokens, 0) == pairs && dim(weights, 0) == pairs, "each pair needs a token and a weight");
    require_shape(out, "out", pairs, kTermHead + out_width);
    if (end.frames.size() >= kMostFrames) clear(end);
    if (end.frames.try_emplace(layout, Frame{x.data(), ids.data(), tokens.data(), weights.data(), out.data()}).second) kept_.push_back(given);
  }

  void clear(LinkEnd& end) { end.frames.clear(), kept_.clear(); }

  // Something that keeps all their memory.
  nb::handle owner() const { return std::get<4>(kept_.back()).object; }

 private:
  static constexpr size_t kMostFrames = 1024;
  std::vector<GivenFrame> kept_;
};

struct BoundResidents : Residents {
  std::vector<nb::object> kept;

  BoundResidents(CacheLock& own_lock, const std::vector<nb::object>& given, const Array<void, 2>& mask, const Array<void, 3>& tally)
      : Residents{own_lock, {}, dim(mask, 1), static_cast<const bool*>(mask.data()), static_cast<int64_t*>(tally.data())}, kept(given) {
    require(mask.type() == NPY_BOOL && tally.type() == NPY_INT64 && dim(tally, 2) == 2, "the mask is boolean, and the counts are int64 pairs");
    require_shape(mask, "the mask", std::ssize(given), experts);
    require_shape(tally, "the counts", std::ssize(given), experts);
    for (const nb::object& table : given) {
      tables.push_back(&nb::cast<const Table&>(table));
      require(std::ssize(tables.back()->entries) <= experts, "a table has more experts than the mask");
    }
    kept.insert(kept.end(), {mask.object, tally.object});
  }
};

struct BoundWorkerEnd : WorkerEnd {
  using WorkerEnd::WorkerEnd;
  BoundFrames bound;
};

class RouterEnd : public LinkEnd {
 public:
  BoundFrames bound;

  RouterEnd(const LinkEnd& end, const std::vector<int64_t>& out_widths) : LinkEnd(end), out_widths_(out_widths) {}

  // False, with nothing sent, if no frame of this size is bound.
  bool post(uint32_t layer, const std::tuple<Rows, IdRows, Ids, Array<const float, 1>>& share, bool narrow) {
    const auto& [x, ids, tokens, weights] = share;
    const int64_t rows = dim(x, 0), width = dim(x, 1), pairs = dim(tokens, 0);
    require_shape(ids, "pairs", 2, pairs);
    require(dim(weights, 0) == pairs && std::max(rows, pairs) <= INT32_MAX, "each pair needs a token and a weight");
    posted_ = {narrow ? Header::narrow_sums : Header::sums, epoch, call + 1, layer, static_cast<uint32_t>(rows), static_cast<uint32_t>(pairs)};
    const Frame* frame = frame_for(posted_, width, out_widths_.at(layer));
    out_ = frame ? frame->out : nullptr;
    if (!frame) return false;
    ++call;
    int failure;
    {
      nb::gil_scoped_release release;
      if (narrow) build.narrow(team, x.data(), rows, width, static_cast<int16_t*>(frame->x));
      else std::copy_n(x.data(), x.size(), static_cast<float*>(frame->x));
      team.rest();
      std::copy_n(ids.data(), 2 * pairs, frame->pairs);
      std::copy_n(tokens.data(), pairs, frame->tokens);
      std::copy_n(weights.data(), pairs, frame->weights);
      failure = send(posted_) ? 0 : errno;
    }
    if (failure) raise(failure);
    return true;
  }

  // The reply's terms. If its header is not the one that was due, it returns that, which is empty once the link has closed.
  // None if nothing was posted.
  nb::object collect() {
    if (!out_) return nb::none();
    int32_t* const out = std::exchange(out_, nullptr);
    Header reply;
    ssize_t size;
    for (int failure = EINTR; failure;) {
      {
        nb::gil_scoped_release release;
        size = recv(socket, &reply, sizeof reply, 0);
        failure = size < 0 ? errno : 0;
      }
      if (failure && failure != EINTR) raise(failure);
      if (failure && PyErr_CheckSignals() < 0) throw nb::python_error();
    }
    if (size != sizeof reply || std::memcmp(&reply, &posted_, offsetof(Header, pairs)) || reply.pairs < 1 || reply.pairs > posted_.pairs) {
      return nb::bytes(&reply, size);
    }
    return OutIds::within(bound.owner(), out, int64_t{reply.pairs}, kTermHead + out_widths_[posted_.layer]).object;
  }

 private:
  [[noreturn]] static void raise(int failure) {
    errno = failure;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }

  const std::vector<int64_t> out_widths_;
  Header posted_ = {};
  int32_t* out_ = nullptr;
};

template <class End>
nb::class_<End> bind_end(nb::module_& m, const char* name) {
  return nb::class_<End>(m, name)
      .def_rw("call", &LinkEnd::call)
      .def("bind", [](End& end, const FrameLayout& layout, const GivenFrame& frame) { end.bound.bind(end, layout, frame); })
      .def("unbind", [](End& end) { end.bound.clear(end); });
}

inline void bind_links(nb::module_& m) {
  nb::class_<CacheLock>(m, "CacheLock")
      .def(nb::init<>())
      .def("acquire", [](CacheLock& lock, bool blocking) {
        if (!blocking) return lock.try_acquire();
        nb::gil_scoped_release release;
        return lock.acquire(), true;
      })
      .def("release", &CacheLock::release)
      .def_prop_ro("borrower", [](const CacheLock& lock) { return lock.borrower.load(); })
      .def_prop_ro("borrowings", [](const CacheLock& lock) { return lock.borrowings.load(); });
  nb::class_<BoundResidents>(m, "Residents")
      .def(nb::init<CacheLock&, const std::vector<nb::object>&, const Array<void, 2>&, const Array<void, 3>&>(), nb::keep_alive<1, 2>());
  bind_end<BoundWorkerEnd>(m, "WorkerEnd").def("serve", [](BoundWorkerEnd& end) { end.serve(); }, nb::call_guard<nb::gil_scoped_release>());
  bind_end<RouterEnd>(m, "RouterEnd").def("post", &RouterEnd::post).def("collect", &RouterEnd::collect);
}

}  // namespace expertd
