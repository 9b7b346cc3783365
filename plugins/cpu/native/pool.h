// The threads of one device, and the unit of work that they share.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <type_traits>
#include <vector>

namespace tp {

template <class T>
constexpr T ceil_div(T value, T unit) {
  return (value + unit - 1) / unit;
}

// Cuts `count` things into the fewest runs of at most `most`, which differ in length by at most one.
class EvenSplit {
 public:
  EvenSplit(int count, int most) : runs_(ceil_div(count, most)) {
    if (runs_) length_ = count / runs_, longer_ = count % runs_;
  }

  int runs() const { return runs_; }
  int start(int run) const { return run * length_ + std::min(run, longer_); }
  int length(int run) const { return length_ + (run < longer_); }

 private:
  int runs_, length_ = 0, longer_ = 0;
};

// Memory that only grows, aligned to a cache line. Its contents do not survive growing.
class Workspace {
 public:
  void reserve(size_t bytes) {
    if (bytes > lines_.size() * sizeof(Line)) lines_ = std::vector<Line>(ceil_div(bytes, sizeof(Line)));
  }
  template <class T>
  T* as() {
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

class Pool;

// One entry of a program: a phase, or a kernel that runs as many phases as its step needs.
class Operation {
 public:
  virtual ~Operation() = default;
  virtual void execute(Pool& pool) = 0;
};

// Independent tasks between two barriers. No result may depend on which thread runs a task, or on their number.
class Phase : public Operation {
 public:
  void execute(Pool& pool) final;
  // Reads what this step holds, and returns the number of tasks. It runs alone, and only it may allocate.
  virtual int plan() = 0;
  virtual void run(int task, int thread) noexcept = 0;
};

// The caller is thread 0. Each thread starts on a run of neighbouring tasks, so that its reads form one stream,
// and then steals. A phase ends when its tasks are done, so a thread that has no core holds no one up.
//
// A phase costs about the same with any number of threads. The caller starts it with one store, from which each thread
// works out its own run. Threads steal and count finished tasks in teams, so that few of them write to any cache line.
class Pool {
 public:
  // Is told the number of tasks of each phase that has any.
  using Observer = void (*)(int tasks);

  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }
  void run(Phase& phase);
  void set_observer(Observer observer) { observer_ = observer; }

  // Runs `body(task)`, or `body(task, thread)`, as a phase.
  template <class Body>
  void for_each(int tasks, Body body) {
    struct Loop final : Phase {
      int tasks;
      Body body;

      Loop(int tasks, Body body) : tasks(tasks), body(body) {}
      int plan() override { return tasks; }
      void run(int task, [[maybe_unused]] int thread) noexcept override {
        if constexpr (std::is_invocable_v<Body, int>) {
          body(task);
        } else {
          body(task, thread);
        }
      }
    } loop(tasks, body);
    run(loop);
  }

  // For results that one phase hands to the next.
  Workspace& shared() { return shared_; }
  // For results that must outlast a matrix product, which packs its inputs into `shared`.
  Workspace& intermediate() { return intermediate_; }
  // For one thread's use within a task.
  Workspace& own(int thread) { return own_[thread]; }

 private:
  struct Round;

  // What is left of one thread's run.
  struct alignas(64) Queue {
    std::atomic<uint64_t> state{0};
  };

  struct Team {
    alignas(64) std::atomic<int> finished{0};      // Of the units in its queues. It is 0 between phases.
    alignas(64) std::atomic<uint64_t> emptied{0};  // The last round in which a thread found all its queues empty.
  };

  void serve(int thread);
  void work(Round round, int thread);
  int empty_queue(Round round, int owner, int thread);
  int claim(Round round, int owner, bool from_front);
  void report(Round round, int team, int units);
  void stop();

  const int threads_;
  std::vector<Queue> queues_;
  std::vector<Team> teams_;
  std::vector<Workspace> own_;
  std::vector<std::thread> workers_;
  Workspace shared_, intermediate_;
  Observer observer_ = nullptr;

  alignas(64) std::atomic<uint64_t> round_{0};
  std::atomic<bool> stopping_{false};
  // These are only read by a thread that holds a unit of the round.
  Phase* phase_ = nullptr;
  int tasks_ = 0, tasks_per_unit_ = 1;

  alignas(64) std::atomic<int> unfinished_teams_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

inline void Phase::execute(Pool& pool) { pool.run(*this); }

}  // namespace tp
