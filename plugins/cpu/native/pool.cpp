#include "pool.h"

#include <chrono>

namespace tp {
namespace {

using namespace std::chrono_literals;

// Long enough to bridge the gap between two phases, then to bridge the host's work between two steps.
constexpr auto kSpinFor = 50us;
constexpr auto kYieldFor = 2ms;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins, then offers the core to others, and gives up after `patience`.
template <class Ready>
bool await(Ready ready, std::chrono::nanoseconds patience) {
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    for (int spin = 0; spin < 64; ++spin) {
      if (ready()) return true;
      relax();
    }
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > patience) return false;
    if (waited > kSpinFor) std::this_thread::yield();
  }
}

// An owner takes from the front and a thief from the back. Returns -1 if there is nothing left.
int claim(std::atomic<uint64_t>& tasks, bool from_front) {
  uint64_t seen = tasks.load(std::memory_order_relaxed);
  for (;;) {
    const uint32_t next = static_cast<uint32_t>(seen), end = seen >> 32;
    if (next >= end) return -1;
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (tasks.compare_exchange_weak(seen, rest, std::memory_order_acquire)) return from_front ? next : end - 1;
  }
}

}  // namespace

Pool::Pool(int threads) : threads_(threads), slots_(new Slot[threads]) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::run(Phase& phase) {
  const int64_t tasks = phase.plan();
  if (tasks <= 1 || threads_ == 1) {
    for (int task = 0; task < tasks; ++task) phase.run(task, 0);
    return;
  }
  phase_ = &phase;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < threads_; ++thread) {
    const uint64_t first = ceil_div<int64_t>(tasks * thread, threads_);
    const uint64_t end = ceil_div<int64_t>(tasks * (thread + 1), threads_);
    slots_[thread].tasks.store(end << 32 | first, std::memory_order_release);
  }
  ++generation_;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  await([this] { return unfinished_.load(std::memory_order_acquire) == 0; }, std::chrono::nanoseconds::max());
}

void Pool::drain(int thread) {
  int finished = 0;
  for (int step = 0; step < threads_; ++step) {
    auto& tasks = slots_[(thread + step) % threads_].tasks;
    for (int task; (task = claim(tasks, step == 0)) >= 0; ++finished) phase_->run(task, thread);
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int thread) {
  uint64_t seen = 0;
  const auto changed = [&] { return generation_ != seen; };
  for (;;) {
    if (!await(changed, kYieldFor)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, changed);
      --sleepers_;
    }
    seen = generation_;
    if (stopping_) return;
    drain(thread);
  }
}

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    ++generation_;
    wake_.notify_all();
  }
  for (auto& worker : workers_) worker.join();
}

}  // namespace tp
