// A list of operations that runs as one call, and what the exported functions that add to it have in common.
#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <type_traits>
#include <vector>

#include "pool.h"
#include "simd/vector.h"

// Each is declared again in native.py. One that returns int gives 0, or 1 if it ran out of memory.
#define TP_EXPORT extern "C" __attribute__((visibility("default")))

namespace tp {

struct Program {
  Pool& pool;
  std::vector<std::unique_ptr<Operation>> operations;

  template <class Kind, class... Arguments>
  Kind& add(Arguments&&... arguments) {
    operations.push_back(std::make_unique<Kind>(std::forward<Arguments>(arguments)...));
    return static_cast<Kind&>(*operations.back());
  }
};

template <class Action>
int guarded(Action action) noexcept {
  try {
    action();
    return 0;
  } catch (const std::exception&) {
    return 1;
  }
}

// A buffer's rows, of which only the first `*live` matter in a step.
struct Rows {
  const int32_t* live;
  int32_t capacity;

  int count() const { return live ? *live : capacity; }
};

// Only a KV cache holds kInt8.
enum class Dtype : int32_t { kFloat32, kFloat16, kBFloat16, kInt8 };

// Calls `action` with a value of the float type that `dtype` names.
template <class Action>
auto with_float_type(Dtype dtype, Action action) {
  if (dtype == Dtype::kFloat32) return action(float{});
  if (dtype == Dtype::kFloat16) return action(Half{});
  return action(BFloat{});
}

// Calls `action` with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, class Action>
TP_INLINE void with_constant(int count, Action action) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, action);
  }
  action(std::integral_constant<int, kMost>{});
}

// Calls `body(row)` for each live row. `cost`, about the elements in a row, sets how many rows make a task.
template <class Body>
class RowPhase final : public Phase {
 public:
  RowPhase(Rows rows, int64_t cost, Body body) : rows_(rows), per_task_(ceil_div<int64_t>(8192, cost)), body_(body) {}

  int plan() override { return ceil_div<int64_t>(rows_.count(), per_task_); }

  void run(int task, int) noexcept override {
    const int64_t end = std::min<int64_t>((task + 1) * per_task_, rows_.count());
    for (int64_t row = task * per_task_; row < end; ++row) body_(row);
  }

 private:
  Rows rows_;
  int64_t per_task_;
  Body body_;
};

template <class Body>
int add_rows(Program* program, Rows rows, int64_t cost, Body body) {
  return guarded([&] { program->add<RowPhase<Body>>(rows, cost, body); });
}

}  // namespace tp
