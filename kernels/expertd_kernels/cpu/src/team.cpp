#include "team.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <cstdlib>
#include <memory>
#include <new>

namespace expertd {
namespace {

// How long a helper polls for the next job before it sleeps: enough to bridge the Python between
// two kernels. It yields meanwhile, since a plain spin would starve the next process in line.
constexpr auto kLinger = std::chrono::microseconds(200);

// Before it yields, a thread spins for about as long as a small task takes. With Spectre mitigations,
// a system call slows the code that follows too.
constexpr auto kSpin = std::chrono::microseconds(20);

template <class Condition>
void spin_until(const Condition& done) {
  for (const auto end = std::chrono::steady_clock::now() + kSpin; !done() && std::chrono::steady_clock::now() < end;) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

void pin(pthread_t thread, int core) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(core, &set);
  pthread_setaffinity_np(thread, sizeof set, &set);  // A refusal costs only speed.
}

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) { syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0); }

}  // namespace

Team::Team(int threads, const std::vector<int>& cores)
    : threads_(std::max(threads, 1)), callers_core_(cores.empty() ? -1 : cores[0]), parts_(threads_) {
  for (int i = 1; i < threads; ++i) {
    helpers_.emplace_back([this, i] { help(i); });
    if (!cores.empty()) pin(helpers_.back().native_handle(), cores[i % cores.size()]);
  }
}

Team::~Team() {
  closing_ = true;
  ++jobs_;
  futex(jobs_, FUTEX_WAKE_PRIVATE, INT_MAX);
  for (auto& helper : helpers_) helper.join();
}

void Team::run(int64_t tasks, Call call, const void* body) {
  if (tasks <= 1 || helpers_.empty()) {
    for (int64_t task = 0; task < tasks; ++task) call(body, task);
    return;
  }
  std::lock_guard job(job_mutex_);
  thread_local int own_core = -1;
  if (callers_core_ >= 0 && own_core != callers_core_) pin(pthread_self(), own_core = callers_core_);
  resting_ = false;
  call_ = call;
  body_ = body;
  tasks_ = tasks;
  unfinished_ = tasks;
  const int active = active_ = std::min<int64_t>(tasks, threads_);
  for (int part = 0; part < active; ++part) parts_[part].unclaimed.store(start_of(part + 1) - start_of(part), std::memory_order_release);
  ++jobs_;
  wake_two();
  drain(0);
  spin_until([this] { return unfinished_ == 0; });
  while (unfinished_ > 0) sched_yield();
  if (failed_.exchange(false)) std::rethrow_exception(failure_);
}

void Team::rouse() {
  resting_ = false;
  ++jobs_;
  wake_two();
}

// Each helper that wakes does so in turn, since one thread would take long to wake dozens. A small job wakes only what it can use.
void Team::wake_two() {
  if (const int asleep = sleepers_; asleep > 0 && threads_ - asleep < active_) futex(jobs_, FUTEX_WAKE_PRIVATE, 2);
}

void Team::drain(int thread) {
  for (int turn = 0, active = active_; turn < active && unfinished_.load(std::memory_order_relaxed) > 0; ++turn) {
    const int part = (thread + turn) % active;
    std::atomic<int64_t>& unclaimed = parts_[part].unclaimed;
    int64_t done = 0;
    for (int64_t left = unclaimed; left > 0;) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      // The job cannot end while this task is unfinished, so its fields are safe to read.
      try {
        call_(body_, start_of(part + 1) - left);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
      ++done;
      left = unclaimed;
    }
    if (done) unfinished_ -= done;
  }
}

void Team::help(int thread) {
  // A helper that wakes should take an idle core, and not preempt another process on a busy one.
  const sched_param none{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &none);
  while (!closing_) {
    const uint32_t seen = jobs_;
    const auto wanted = [&] { return jobs_ != seen || closing_; };
    drain(thread);
    spin_until([&] { return wanted() || resting_; });
    const auto spin_deadline = std::chrono::steady_clock::now() + kLinger;
    while (!wanted() && !resting_ && std::chrono::steady_clock::now() < spin_deadline) sched_yield();
    if (wanted()) continue;
    ++sleepers_;
    if (!wanted()) futex(jobs_, FUTEX_WAIT_PRIVATE, seen);
    --sleepers_;
    if (unfinished_ > 0) wake_two();
  }
}

float* scratch(Scratch name, int64_t floats) {
  struct Buffer {
    std::unique_ptr<float, decltype(&std::free)> data{nullptr, &std::free};
    int64_t floats = 0;
  };
  thread_local Buffer buffers[static_cast<int>(Scratch::count)];
  Buffer& buffer = buffers[static_cast<int>(name)];
  if (buffer.floats < floats) {
    const int64_t room = (floats + floats / 4 + 15) / 16 * 16;
    buffer.data.reset(static_cast<float*>(std::aligned_alloc(64, room * sizeof(float))));
    buffer.floats = buffer.data ? room : 0;
    if (!buffer.data) throw std::bad_alloc();
  }
  return buffer.data.get();
}

}  // namespace expertd
