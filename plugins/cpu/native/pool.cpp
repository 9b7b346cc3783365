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

void await_count(const std::atomic<int>& count, int value) {
  await([&] { return count.load(std::memory_order_acquire) == value; }, std::chrono::nanoseconds::max());
}

constexpr int kTeamThreads = 8;

// A round and a queue each fit one word. Its high bits are the round's number, which wraps around. The rest holds a
// round's number of units; or the units that have been taken from a queue's back, and then those from its front.
constexpr int kCountBits = 12, kNumberShift = 2 * kCountBits;
constexpr int kMostQueueUnits = (1 << kCountBits) - 1;
constexpr uint64_t kOneRound = uint64_t{1} << kNumberShift;

}  // namespace

// One phase on the threads. A unit is a task, or several if there are too many for the queues to count.
struct Pool::Round {
  uint64_t word;
  int units;
  int threads;  // Those that take part, each of which has a unit.

  Round(uint64_t word, int all_threads) : word(word), units(word % kOneRound), threads(std::min(units, all_threads)) {}

  uint64_t untouched_queue() const { return word - units; }
  int first_unit(int thread) const { return ceil_div<int64_t>(int64_t{units} * thread, threads); }
  int teams() const { return ceil_div(threads, kTeamThreads); }
  int first_thread(int team) const { return std::min(team * kTeamThreads, threads); }
};

Pool::Pool(int threads) : threads_(threads), queues_(threads), teams_(ceil_div(threads, kTeamThreads)), own_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::run(Phase& phase) {
  const int tasks = phase.plan();
  if (observer_ && tasks > 0) observer_(tasks);
  if (tasks <= 1 || threads_ == 1) {
    for (int task = 0; task < tasks; ++task) phase.run(task, 0);
    return;
  }
  const int64_t per_unit = ceil_div<int64_t>(tasks, kMostQueueUnits * threads_);
  const uint64_t number = round_.load(std::memory_order_relaxed) / kOneRound + 1;
  const Round round(number * kOneRound + ceil_div<int64_t>(tasks, per_unit), threads_);
  if (round.teams() > 1) unfinished_teams_.store(round.teams(), std::memory_order_relaxed);
  phase_ = &phase;
  tasks_ = tasks;
  tasks_per_unit_ = per_unit;
  round_ = round.word;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(round, 0);
  if (round.teams() > 1) return await_count(unfinished_teams_, 0);
  await_count(teams_[0].finished, round.units);
  teams_[0].finished.store(0, std::memory_order_relaxed);
}

// Empties the thread's own queue, then those of its team, and then those of the teams that no one has emptied.
void Pool::work(Round round, int thread) {
  for (int step = 0; step < round.teams(); ++step) {
    const int team = (thread / kTeamThreads + step) % round.teams();
    if (step > 0 && teams_[team].emptied.load(std::memory_order_relaxed) == round.word) continue;
    const int first = round.first_thread(team), size = round.first_thread(team + 1) - first;
    int finished = 0;
    for (int i = 0; i < size; ++i) finished += empty_queue(round, first + (thread % kTeamThreads + i) % size, thread);
    if (round.teams() > 1 && teams_[team].emptied.load(std::memory_order_relaxed) != round.word) {
      teams_[team].emptied.store(round.word, std::memory_order_relaxed);
    }
    if (finished) report(round, team, finished);
  }
}

// Returns the number of units that it ran.
int Pool::empty_queue(Round round, int owner, int thread) {
  int finished = 0;
  for (int64_t unit; (unit = claim(round, owner, owner == thread)) >= 0; ++finished) {
    const int end = std::min<int64_t>((unit + 1) * tasks_per_unit_, tasks_);
    for (int task = unit * tasks_per_unit_; task < end; ++task) phase_->run(task, thread);
  }
  return finished;
}

// An owner takes from the front and a thief from the back. Returns -1 if there is nothing left.
int Pool::claim(Round round, int owner, bool from_front) {
  std::atomic<uint64_t>& queue = queues_[owner].state;
  const int first = round.first_unit(owner), end = round.first_unit(owner + 1);
  for (uint64_t seen = queue.load(std::memory_order_acquire);;) {
    uint64_t state = seen;
    if (seen / kOneRound != round.word / kOneRound) {
      // The queue is as an earlier round left it, unless this thread is late and a later round has begun.
      if (round_.load(std::memory_order_relaxed) != round.word) return -1;
      state = round.untouched_queue();
    }
    const int front = first + (state & kMostQueueUnits), back = end - (state >> kCountBits & kMostQueueUnits);
    if (front == back) return -1;
    const uint64_t rest = state + (from_front ? 1 : 1 << kCountBits);
    if (queue.compare_exchange_weak(seen, rest, std::memory_order_acq_rel)) return from_front ? front : back - 1;
  }
}

// The caller watches the count of an only team. If there are several, it watches how many have yet to finish.
void Pool::report(Round round, int team, int units) {
  const int all = round.first_unit(round.first_thread(team + 1)) - round.first_unit(round.first_thread(team));
  std::atomic<int>& finished = teams_[team].finished;
  if (finished.fetch_add(units, std::memory_order_acq_rel) + units < all || round.teams() == 1) return;
  finished.store(0, std::memory_order_relaxed);
  unfinished_teams_.fetch_sub(1, std::memory_order_release);
}

void Pool::serve(int thread) {
  uint64_t seen = 0;
  const auto changed = [&] { return round_ != seen; };
  for (;;) {
    if (!await(changed, kYieldFor)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, changed);
      --sleepers_;
    }
    seen = round_;
    if (stopping_) return;
    if (const Round round(seen, threads_); thread < round.threads) work(round, thread);
  }
}

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    round_ += kOneRound;
    wake_.notify_all();
  }
  for (auto& worker : workers_) worker.join();
}

}  // namespace tp
