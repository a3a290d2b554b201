// The work-stealing thread pool that runs a kernel, and its scratch memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace expertd {

// The caller and `threads - 1` helpers each take tasks from their own part of a job, so that they go on in
// memory where they stopped, and then from the others' parts. A job ends when its tasks are done, whether
// or not every helper came. So several processes can each keep a helper on every core: the process
// that still has work gets the cores that the others have left.
class Team {
 public:
  // With `cores`, a thread that calls `each` is pinned to the first, and the helpers to the others.
  // Left alone, the system wakes a worker on the core of the router that woke it.
  Team(int threads, const std::vector<int>& cores);
  ~Team();

  int threads() const { return threads_; }

  template <class Body>
  void each(int64_t tasks, const Body& body) {
    run(tasks, [](const void* b, int64_t task) { (*static_cast<const Body*>(b))(task); }, &body);
  }

  // Sends the helpers to sleep at once, when another process is about to need their cores.
  void rest() { resting_ = takes_turns.load(); }

  // Wakes up to two helpers ahead of the next job, since waking takes about as long as a small one.
  void rouse();

  std::atomic<bool> takes_turns{true};  // with other processes

 private:
  using Call = void (*)(const void*, int64_t);
  void run(int64_t tasks, Call call, const void* body);
  void drain(int thread);
  void help(int thread);
  void wake_two();
  int64_t start_of(int part) const { return (tasks_ * part + active_ - 1) / active_; }

  struct alignas(64) Part {
    std::atomic<int64_t> unclaimed{0};
  };

  const int threads_, callers_core_;
  std::vector<Part> parts_;
  std::vector<std::thread> helpers_;
  std::mutex job_mutex_;
  Call call_ = nullptr;
  const void* body_ = nullptr;
  int64_t tasks_ = 0;
  std::atomic<int> active_{0};  // the parts that this job has
  std::atomic<bool> closing_{false}, resting_{false}, failed_{false};
  std::exception_ptr failure_;  // the first exception that a task of this job threw
  alignas(64) std::atomic<uint32_t> jobs_{0};  // helpers sleep on it
  alignas(64) std::atomic<int> sleepers_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
};

enum class Scratch { packed, packed_for_gate, hidden, task, gate, scales, widened, call, count };

// This thread's buffer of that name: aligned to 64 bytes, and valid until the next request for it.
float* scratch(Scratch name, int64_t floats);

}  // namespace expertd
