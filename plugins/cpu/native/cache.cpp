// Stores a step's keys and values in their pages, and moves them between slots.
#include "cache.h"

namespace tp {
namespace {

template <class T>
void store_head(const float* from, int size, T* to, int64_t stride) {
  for (int i = 0; i < size; i += kLanes) {
    T rounded[kLanes];
    store_rounded(rounded, load_first(from + i, size - i));
    for (int lane = 0; lane < std::min(kLanes, size - i); ++lane) to[(i + lane) * stride] = rounded[lane];
  }
}

template <class T>
class WritePhase final : public Phase {
 public:
  WritePhase(Cache cache, Batch batch, bool from_first_row, const float* keys, const float* values)
      : cache_(cache), batch_(batch), from_first_row_(from_first_row), keys_(keys), values_(values) {}

  int plan() override { return ceil_div(batch_.starts[batch_.sequences], kTaskRows); }

  void run(int task, int) noexcept override {
    const int end = std::min((task + 1) * kTaskRows, batch_.starts[batch_.sequences]);
    int sequence = 0;
    for (int row = std::max(task * kTaskRows, batch_.starts[0]); row < end; ++row) {
      while (batch_.starts[sequence + 1] <= row) ++sequence;
      if (batch_.positions[row] >= 0) write(sequence, row);
    }
  }

 private:
  static constexpr int kTaskRows = 2 * kKeyTile;

  void write(int sequence, int64_t row) const {
    const int size = cache_.block_size, position = batch_.positions[row];
    const int skipped = from_first_row_ ? std::max(0, batch_.positions[batch_.starts[sequence]]) / size : 0;
    const int block = position / size < skipped ? -1 : batch_.pages(sequence)[position / size - skipped];
    if (block < 0) return;
    for (int head = 0; head < cache_.kv_heads; ++head) {
      const int64_t from = (row * cache_.kv_heads + head) * cache_.head_size;
      T* key = static_cast<T*>(cache_.keys) + cache_.key_offset(head, block, position % size);
      T* value = static_cast<T*>(cache_.values) + cache_.value_offset(head, block, position % size);
      store_head(keys_ + from, cache_.head_size, key, cache_.tile_width());
      store_head(values_ + from, cache_.head_size, value, 1);
    }
  }

  Cache cache_;
  Batch batch_;
  bool from_first_row_;  // The table's columns count from the block of the sequence's first row.
  const float* keys_;
  const float* values_;
};

template <class T>
void move_slot(const Cache& cache, int head, int source, int target) {
  const int size = cache.block_size;
  T *keys = static_cast<T*>(cache.keys), *values = static_cast<T*>(cache.values);
  const T* key = keys + cache.key_offset(head, source / size, source % size);
  const T* value = values + cache.value_offset(head, source / size, source % size);
  T* new_key = keys + cache.key_offset(head, target / size, target % size);
  T* new_value = values + cache.value_offset(head, target / size, target % size);
  for (int64_t d = 0, width = cache.tile_width(); d < cache.head_size; ++d) {
    new_key[d * width] = key[d * width];
    new_value[d] = value[d];
  }
}

}  // namespace

TP_EXPORT int tp_add_kv_move(Program* program, Rows moves, const Cache* layer, const int32_t* sources,
                             const int32_t* targets) {
  return add_rows(program, {nullptr, layer->kv_heads}, layer->head_size, [=, cache = *layer](int head) {
    with_float_type(cache.dtype, [&](auto type) {
      for (int i = 0; i < moves.count(); ++i) move_slot<decltype(type)>(cache, head, sources[i], targets[i]);
    });
  });
}

TP_EXPORT int tp_add_kv_write(Program* program, const Cache* cache, const Batch* batch, int from_first_row,
                              const float* keys, const float* values) {
  return guarded([&] {
    with_float_type(cache->dtype, [&](auto type) {
      program->add<WritePhase<decltype(type)>>(*cache, *batch, from_first_row != 0, keys, values);
    });
  });
}

}  // namespace tp
