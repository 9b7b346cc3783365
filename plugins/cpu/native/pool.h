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
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }
  void run(Phase& phase);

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
  Workspace& own(int thread) { return slots_[thread].workspace; }

 private:
  struct alignas(64) Slot {
    std::atomic<uint64_t> tasks{0};  // The next task in the low half, and the end in the high half.
    Workspace workspace;
  };

  void serve(int thread);
  void drain(int thread);
  void stop();

  const int threads_;
  std::unique_ptr<Slot[]> slots_;
  std::vector<std::thread> workers_;
  Workspace shared_, intermediate_;
  alignas(64) std::atomic<uint64_t> generation_{0};
  Phase* phase_ = nullptr;  // Only read by a thread that holds one of its tasks.
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

inline void Phase::execute(Pool& pool) { pool.run(*this); }

}  // namespace tp
