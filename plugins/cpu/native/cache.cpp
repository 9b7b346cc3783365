// Stores a step's keys and values in their pages, and moves them between slots.
#include "cache.h"

#include <cmath>

#include "rope.h"

namespace tp {

// The rotation of the queries and keys, in place, that may come before a write.
struct Rotation {
  RotaryTables tables;
  Rows rows;
  float* queries;
  int32_t query_heads;
};

namespace {

// Stores `size` elements `stride` apart. `round(to, vector)` stores one vector of them side by side.
template <class T, class Round>
TP_INLINE void store_head(const float* from, int size, T* to, int64_t stride, Round round) {
  T rounded[kLanes];
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    round(stride == 1 ? to + i : rounded, load(from + i));
    if (stride == 1) continue;
    TP_UNROLL for (int lane = 0; lane < kLanes; ++lane) to[(i + lane) * stride] = rounded[lane];
  }
  if (i == size) return;
  round(rounded, load_first(from + i, size - i));
  for (int lane = 0; lane < size - i; ++lane) to[(i + lane) * stride] = rounded[lane];
}

// The scale that takes a head's largest element to 127, or NaN if an element is not finite.
BFloat int8_scale(const float* x, int size) {
  constexpr float kSmallestScale = 0x1p-64f;
  Ints magnitudes{};  // As integers they are in the floats' order, and NaN is the largest.
  for (int i = 0; i < size; i += kLanes) {
    const Ints next = (Ints)load_first(x + i, size - i) & INT32_MAX;
    magnitudes = next > magnitudes ? next : magnitudes;
  }
  const int32_t bits = max_lanes(magnitudes);
  const float largest = load_as<float>(&bits);
  BFloat scales[kLanes];
  store_rounded(scales, splat(std::isfinite(largest) ? std::max(largest / 127, kSmallestScale) : NAN));
  return scales[0];
}

template <class T>
void round_head(const float* from, int size, T* to, int64_t stride, [[maybe_unused]] void* scale_at) {
  if constexpr (kScaled<T>) {
    const BFloat stored = int8_scale(from, size);
    store(scale_at, stored);
    store_head(from, size, to, stride, [scale = widen(stored)](T* at, Floats x) {
      const Ints nearest = (Ints)(x / scale + kRounder) - (Ints)splat(kRounder);
      store_bytes(at, std::isnan(scale) ? Ints{} : nearest);
    });
  } else {
    store_head(from, size, to, stride, [](T* at, Floats x) { store_rounded(at, x); });
  }
}

// A task is some rows of some KV heads, with the query heads that use them.
template <class T>
class WritePhase final : public Phase {
 public:
  WritePhase(Cache cache, Batch batch, bool from_first_row, float* keys, const float* values, const Rotation* rotation)
      : cache_(cache), batch_(batch), from_first_row_(from_first_row), keys_(keys), values_(values) {
    if (rotation) rotation_ = *rotation;
  }

  int plan() override {
    rows_ = std::max(batch_.starts[batch_.sequences], rotation_.rows.count());
    heads_ = EvenSplit(cache_.kv_heads, ceil_div(kTaskElements, cache_.head_size));
    return heads_.runs() * ceil_div(rows_, kTilePositions);
  }

  void run(int task, int) noexcept override {
    const int row_runs = ceil_div(rows_, kTilePositions), first_row = task % row_runs * kTilePositions;
    const int first_head = heads_.start(task / row_runs), end_head = heads_.start(task / row_runs + 1);
    const int32_t* starts = batch_.starts;
    for (int row = first_row; row < std::min(first_row + kTilePositions, rows_); ++row) {
      if (batch_.positions[row] < 0) continue;
      if (row < rotation_.rows.count()) rotate(row, first_head, end_head);
      const int sequence = std::upper_bound(starts, starts + batch_.sequences + 1, row) - starts - 1;
      if (sequence >= 0 && sequence < batch_.sequences) write(sequence, row, first_head, end_head);
    }
  }

 private:
  // Of one row's keys. They are few, because every second one falls in a cache line of its own.
  static constexpr int kTaskElements = 256;

  void rotate(int64_t row, int64_t first_head, int64_t end_head) const {
    const auto rotate_heads = [&](float* x, int heads) {
      for (int64_t head = first_head * heads / cache_.kv_heads; head < end_head * heads / cache_.kv_heads; ++head) {
        float* at = x + (row * heads + head) * cache_.head_size;
        rotation_.tables.rotate(at, batch_.positions[row], at);
      }
    };
    rotate_heads(rotation_.queries, rotation_.query_heads);
    rotate_heads(keys_, cache_.kv_heads);
  }

  void write(int sequence, int64_t row, int first_head, int end_head) const {
    const int size = cache_.block_size, position = batch_.positions[row];
    const int skipped = from_first_row_ ? std::max(0, batch_.positions[batch_.starts[sequence]]) / size : 0;
    const int block = position / size < skipped ? -1 : batch_.pages(sequence)[position / size - skipped];
    if (block < 0) return;
    const int slot = cache_.tile_slot(position % size);
    for (int head = first_head; head < end_head; ++head) {
      const int64_t from = (row * cache_.kv_heads + head) * cache_.head_size;
      const CacheTile<T> tile = cache_.tile<T>(head, block, position % size);
      round_head(keys_ + from, tile.head_size, tile.key(slot), tile.width, tile.key_scale(slot));
      round_head(values_ + from, tile.head_size, tile.value(slot), 1, tile.value_scale(slot));
    }
  }

  Cache cache_;
  Batch batch_;
  bool from_first_row_;  // The table's columns count from the block of the sequence's first row.
  float* keys_;
  const float* values_;
  Rotation rotation_{};  // It has no rows if there is none.
  int rows_ = 0;
  EvenSplit heads_{0, 1};
};

template <class T>
void move_slot(const Cache& cache, int head, int source, int target) {
  const int size = cache.block_size;
  const CacheTile<T> from = cache.tile<T>(head, source / size, source % size);
  const CacheTile<T> to = cache.tile<T>(head, target / size, target % size);
  to.copy_slot(cache.tile_slot(target % size), from, cache.tile_slot(source % size));
}

}  // namespace

TP_EXPORT int tp_add_kv_move(Program* program, Rows moves, const Cache* layer, const int32_t* sources,
                             const int32_t* targets) {
  const int64_t cost = int64_t{layer->head_size} * kTilePositions;  // A key's elements lie all over its tile.
  return add_rows(program, {nullptr, layer->kv_heads}, cost, [=, cache = *layer](int head) {
    with_cache_type(cache.dtype, [&](auto type) {
      for (int i = 0; i < moves.count(); ++i) move_slot<decltype(type)>(cache, head, sources[i], targets[i]);
    });
  });
}

// `rotation` may be null.
TP_EXPORT int tp_add_kv_write(Program* program, const Cache* cache, const Batch* batch, int from_first_row, float* keys,
                              const float* values, const Rotation* rotation) {
  return guarded([&] {
    with_cache_type(cache->dtype, [&](auto type) {
      program->add<WritePhase<decltype(type)>>(*cache, *batch, from_first_row != 0, keys, values, rotation);
    });
  });
}

}  // namespace tp
