// Low-rank adapters, read straight from their pages. A task is a few neighbouring rows of one adapter.
//
// A hidden value is lane-wise chains along the inputs, then one fold; an output is one chain along the ranks.
// So a row's bits do not depend on the rows beside it.
#include "program.h"

namespace tp {

struct AdapterPages {
  const int32_t* slots;  // These three start at the module's column, and a row is `modules` long.
  const int32_t* ranks;
  const float* scales;
  Dtype dtype;
  int32_t modules, slot_width, block_slots, last_block_slots;
};

namespace {

constexpr int kMaxRank = 512;
constexpr int kRows = 4;
constexpr int kWide = kLanes == 16 ? 4 : 2;  // Ranks, or vectors of outputs, that are summed side by side.

// The first `count` weights, widened. No more than those are read.
template <class T>
TP_INLINE Floats load_some(const T* from, int count) {
  if (count >= kLanes) return load(from);
  T lanes[kLanes] = {};
  std::copy_n(from, count, lanes);
  return load(lanes);
}

template <class T>
class LoraPhase final : public Phase {
 public:
  struct Operands {
    const int32_t* choices;
    const float *x, *base;
    float* out;
    int inputs, outputs;
  };

  LoraPhase(Rows rows, AdapterPages pages, std::vector<const void*> blocks, Operands operands)
      : rows_(rows), pages_(pages), blocks_(std::move(blocks)), o_(operands) {}

  int plan() override {
    tasks_.clear();
    for (int row = 0, live = rows_.count(), end; row < live; row = end) {
      for (end = row + 1; end < std::min(live, row + kRows) && o_.choices[end] == o_.choices[row];) ++end;
      const Task task = find(row, end - row);
      if (task.rank || o_.out != o_.base) tasks_.push_back(task);
    }
    return tasks_.size();
  }

  void run(int index, int) noexcept override {
    const Task& task = tasks_[index];
    if (!task.rank) {
      std::copy_n(o_.base + task.row * o_.outputs, int64_t{task.rows} * o_.outputs, o_.out + task.row * o_.outputs);
      return;
    }
    // A module's weights are too few for the hardware's prefetcher to get going. So each task fetches the next one's,
    // and the last fetches what follows its own, which is the next module's.
    const T* next = index + 1 < int(tasks_.size()) ? tasks_[index + 1].weights : nullptr;
    const uintptr_t own_bytes = task.rank * (int64_t{o_.inputs} + o_.outputs) * sizeof(T);
    const uintptr_t ahead = next ? (uintptr_t)next - (uintptr_t)task.weights : own_bytes;
    with_constant<kRows>(task.rows, [&](auto rows) { apply<decltype(rows)::value>(task, ahead); });
  }

 private:
  struct Task {
    int64_t row;
    int rows, rank;
    float scale;
    const T* weights;
  };

  Task find(int row, int rows) const {
    const Task none{row, rows, 0, 0, nullptr};
    if (o_.choices[row] < 0) return none;
    const int64_t entry = int64_t{o_.choices[row]} * pages_.modules;
    const size_t block = pages_.slots[entry] / pages_.block_slots;
    const int64_t slot = pages_.slots[entry] % pages_.block_slots;
    const int64_t room = (block + 1 < blocks_.size() ? pages_.block_slots : pages_.last_block_slots) - slot;
    const int rank = pages_.ranks[entry];
    if (rank * (int64_t{o_.inputs} + o_.outputs) > room * pages_.slot_width) return none;
    return {row, rows, rank, pages_.scales[entry], static_cast<const T*>(blocks_[block]) + slot * pages_.slot_width};
  }

  template <int kCount>
  void apply(const Task& task, uintptr_t ahead) const {
    float hidden[kCount][kMaxRank];
    int rank = 0;
    for (; rank + kWide <= task.rank; rank += kWide) shrink<kCount, kWide>(task, ahead, rank, hidden);
    for (; rank < task.rank; ++rank) shrink<kCount, 1>(task, ahead, rank, hidden);
    int column = 0;
    for (; column + kWide * kLanes <= o_.outputs; column += kWide * kLanes) {
      expand<kCount, kWide>(task, ahead, hidden, column, kLanes);
    }
    for (; column < o_.outputs; column += kLanes) expand<kCount, 1>(task, ahead, hidden, column, o_.outputs - column);
  }

  // The hidden values of kRanks ranks from `first`.
  template <int kCount, int kRanks>
  TP_INLINE void shrink(const Task& task, uintptr_t ahead, int first, float (*hidden)[kMaxRank]) const {
    const int64_t inputs = o_.inputs;
    const float* x = o_.x + task.row * inputs;
    const T* a = task.weights + first * inputs;
    Floats sums[kCount][kRanks];
    clear(sums);
    const auto take = [&](int k, int count) __attribute__((always_inline)) {
      TP_UNROLL for (int j = 0; j < kRanks; ++j) {
        if (kCount == 1) prefetch_near<2>(a + j * inputs + k, ahead);
        const Floats weights = load_some(a + j * inputs + k, count);
        TP_UNROLL for (int r = 0; r < kCount; ++r) {
          accumulate(sums[r][j], load_first(x + r * inputs + k, count), weights);
        }
      }
    };
    int k = 0;
    for (; k + kLanes <= inputs; k += kLanes) take(k, kLanes);
    if (k < inputs) take(k, inputs - k);
    TP_UNROLL for (int r = 0; r < kCount; ++r) {
      TP_UNROLL for (int j = 0; j < kRanks; ++j) hidden[r][first + j] = sum_lanes(sums[r][j]) * task.scale;
    }
  }

  // kVectors vectors of outputs from `column`, each of `count` lanes.
  template <int kCount, int kVectors>
  TP_INLINE void expand(const Task& task, uintptr_t ahead, const float (*hidden)[kMaxRank], int column,
                        int count) const {
    const T* b = task.weights + int64_t{task.rank} * o_.inputs + column;
    Floats sums[kCount][kVectors];
    clear(sums);
    TP_UNROLL for (int r = 0; r < kCount; ++r) {  // Another core may have written these.
      TP_UNROLL for (int v = 0; v < kVectors; ++v) {
        prefetch_near(o_.base + (task.row + r) * o_.outputs + column, (kVectors + v) * sizeof(Floats));
      }
    }
    for (int j = 0; j < task.rank; ++j, b += o_.outputs) {
      TP_UNROLL for (int v = 0; v < kVectors; ++v) {
        if (kCount == 1) prefetch_near<2>(b + v * kLanes, ahead);
        const Floats weights = load_some(b + v * kLanes, count);
        TP_UNROLL for (int r = 0; r < kCount; ++r) accumulate(sums[r][v], splat(hidden[r][j]), weights);
      }
    }
    TP_UNROLL for (int r = 0; r < kCount; ++r) {
      TP_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t at = (task.row + r) * o_.outputs + column + v * kLanes;
        store_first(o_.out + at, load_first(o_.base + at, count) + sums[r][v], count);
      }
    }
  }

  Rows rows_;
  AdapterPages pages_;
  std::vector<const void*> blocks_;
  Operands o_;
  std::vector<Task> tasks_;
};

}  // namespace

TP_EXPORT int tp_add_lora(Program* program, Rows rows, const AdapterPages* pages, const void* const* blocks, int count,
                          int inputs, int outputs, const int32_t* choices, const float* x, const float* base,
                          float* out) {
  return guarded([&] {
    with_float_type(pages->dtype, [&](auto type) {
      using Lora = LoraPhase<decltype(type)>;
      program->add<Lora>(rows, *pages, std::vector<const void*>(blocks, blocks + count),
                         typename Lora::Operands{choices, x, base, out, inputs, outputs});
    });
  });
}

}  // namespace tp
