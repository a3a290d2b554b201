// The two ends of a shm link, for the calls that need no Python.
//
// Neither knows how a frame is laid out. Python handles the first call of each size, and binds that frame's parts here.
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <map>

#include "expert_calls.h"

namespace expertd {

// As in `links/base.py`.
struct __attribute__((packed)) Header {
  enum Version : uint32_t { sums = 2, narrow_sums = 3 };
  uint32_t version;
  uint64_t epoch, call;
  uint32_t layer, rows, pairs;
};

struct Frame {
  void* x;
  int32_t *pairs, *tokens;
  float* weights;
  int32_t* out;
};

// A `FrameLayout`: version, rows, pairs, and the widths of inputs and outputs.
using FrameLayout = std::array<int64_t, 5>;

struct LinkEnd {
  const Build& build;
  Team& team;
  const int socket;
  const uint64_t epoch;
  uint64_t call = 0;  // the latest
  std::map<FrameLayout, Frame> frames = {};

  const Frame* frame_for(const Header& header, int64_t width, int64_t out_width) const {
    const auto found = frames.find({header.version, header.rows, header.pairs, width, out_width});
    return found == frames.end() ? nullptr : &found->second;
  }

  bool send(const Header& header) const {
    ssize_t sent;
    do sent = ::send(socket, &header, sizeof header, MSG_NOSIGNAL);
    while (sent < 0 && errno == EINTR);
    return sent >= 0;
  }
};

// The lock of a worker's expert cache. Python's threads take it, and a native loop borrows it for a call.
class CacheLock {
 public:
  std::atomic<uint64_t> borrower{0}, borrowings{0};  // the former is a thread's id

  CacheLock() { sem_init(&free_, 0, 1); }
  bool try_acquire() { return sem_trywait(&free_) == 0; }
  void acquire() {
    while (sem_wait(&free_) != 0) continue;
  }
  void release() { sem_post(&free_); }

 private:
  sem_t free_;
};

// What all of a worker's native loops share. They read and write it under the lock.
struct Residents {
  CacheLock& lock;
  std::vector<const ExpertTable*> tables;
  int64_t experts;       // in a row of the next two
  const bool* resident;  // [layers, experts]
  int64_t* counts;       // [layers, experts, 2]: the calls and the pairs that each expert has had here
};

class WorkerEnd : public LinkEnd {
 public:
  WorkerEnd(const LinkEnd& end, const Residents& residents) : LinkEnd(end), residents_(residents) {}

  // Answers calls until it meets anything else, which it leaves in the socket for Python: a new size or memory, a miss, a
  // busy cache, a fault, or the link's end.
  void serve() {
    for (Header header; peek(header) && header.epoch == epoch && header.call == call + 1 && header.layer < residents_.tables.size();) {
      CacheLock& lock = residents_.lock;
      if (!lock.try_acquire()) return;
      lock.borrower = (uint64_t)pthread_self(), ++lock.borrowings;
      const auto give_back = [](CacheLock* held) { held->borrower = 0, held->release(); };
      std::unique_ptr<CacheLock, decltype(give_back)> held(&lock);
      const int64_t terms = answer(header);
      held.reset();
      if (terms == 0) return;
      Header taken;
      while (recv(socket, &taken, sizeof taken, 0) < 0 && errno == EINTR) continue;
      ++call, header.pairs = terms;
      if (!send(header)) return;
    }
  }

 private:
  bool peek(Header& header) const {
    iovec part{&header, sizeof header};
    msghdr message{};
    message.msg_iov = &part, message.msg_iovlen = 1;
    return recvmsg(socket, &message, MSG_PEEK) == sizeof header && !(message.msg_flags & (MSG_TRUNC | MSG_CTRUNC));
  }

  // Returns the reply's rows, or 0 if the call is not for it. The router can still write the frame, so what is checked is a copy.
  int64_t answer(const Header& header) {
    const ExpertTable& table = *residents_.tables[header.layer];
    const Frame* frame = frame_for(header, table.width, table.out_width);
    if (!frame) return 0;
    const int64_t rows = header.rows, pairs = header.pairs, first = header.layer * residents_.experts;
    row_of_.assign(frame->pairs, frame->pairs + pairs);
    ids_.assign(frame->pairs + pairs, frame->pairs + 2 * pairs);
    tokens_.assign(frame->tokens, frame->tokens + pairs);
    weights_.assign(frame->weights, frame->weights + pairs);
    for (int64_t p = 0; p < pairs; ++p) {
      const bool in_range = row_of_[p] >= 0 && row_of_[p] < rows && tokens_[p] >= 0 && ids_[p] >= 0 && ids_[p] < std::ssize(table.entries);
      if (!in_range || !residents_.resident[first + ids_[p]]) return 0;
    }
    float *y = scratch(Scratch::call, pairs * table.out_width + rows * table.width), *widened = y + pairs * table.out_width;
    const bool narrow = header.version == Header::narrow_sums;
    if (narrow) build.widen(static_cast<const int16_t*>(frame->x), rows, table.width, widened);
    ExpertCall experts(table, row_of_, ids_);
    experts.run(build, team, narrow ? widened : static_cast<const float*>(frame->x), rows, y);
    const int64_t terms = fold_outputs(build, team, y, tokens_, weights_, table.out_width, frame->out);
    team.rest();
    experts.each([&](int32_t id, int64_t count) { residents_.counts[2 * (first + id)] += 1, residents_.counts[2 * (first + id) + 1] += count; });
    return terms;
  }

  const Residents& residents_;
  std::vector<int32_t> row_of_, ids_, tokens_;
  std::vector<float> weights_;
};

}  // namespace expertd
