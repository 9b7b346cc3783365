// The threads of one device, and the unit of work that they share.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace tp {

template <class T>
constexpr T ceil_div(T value, T unit) {
  return (value + unit - 1) / unit;
}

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

// Independent tasks between two barriers. No result may depend on which thread runs a task, or on their number.
class Phase {
 public:
  virtual ~Phase() = default;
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

  // For results that one phase hands to the next.
  Workspace& shared() { return shared_; }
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
  Workspace shared_;
  alignas(64) std::atomic<uint64_t> generation_{0};
  Phase* phase_ = nullptr;  // Only read by a thread that holds one of its tasks.
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace tp
