// How a layer's keys and values are stored, and how a step's rows find their pages.
//
// Both are [KV head][block][tile], so neighbouring blocks of a head form one stream. A tile of values is
// [position][head_size]. A tile of keys is [head_size][position], so that a vector holds neighbouring positions and a
// score needs no sum across lanes. A tile of int8 ends with a bfloat16 scale for each position.
#pragma once

#include "program.h"

namespace tp {

// The positions in a tile. A block whose size is no multiple of this is one tile.
constexpr int kTilePositions = 16;

template <class T>
constexpr bool kScaled = std::is_same_v<T, int8_t>;

// Calls `action` with a value of the type that a cache of `dtype` holds.
template <class Action>
void with_cache_type(Dtype dtype, Action action) {
  if (dtype == Dtype::kInt8) return action(int8_t{});
  with_float_type(dtype, action);
}

// The keys and values of `width` neighbouring positions of one KV head.
template <class T>
struct CacheTile {
  T *keys, *values;
  int width, head_size;

  // The size of either half, in elements.
  static int64_t size(int width, int head_size) {
    return width * (int64_t{head_size} + (kScaled<T> ? sizeof(BFloat) : 0));
  }

  // A key's elements are `width` apart.
  T* key(int slot) const { return keys + slot; }
  T* value(int slot) const { return values + int64_t{slot} * head_size; }

  // Scales need not be aligned.
  void* key_scale(int slot) const { return keys + int64_t{width} * head_size + slot * sizeof(BFloat); }
  void* value_scale(int slot) const { return values + int64_t{width} * head_size + slot * sizeof(BFloat); }

  void copy_slot(int slot, const CacheTile& source, int source_slot) const {
    T* to = key(slot);
    const T* from = source.key(source_slot);
    for (int64_t d = 0, stride = width, source_stride = source.width, count = head_size; d < count; ++d) {
      to[d * stride] = from[d * source_stride];
    }
    std::memmove(value(slot), source.value(source_slot), sizeof(T) * head_size);
    if constexpr (kScaled<T>) {
      store(key_scale(slot), load_as<BFloat>(source.key_scale(source_slot)));
      store(value_scale(slot), load_as<BFloat>(source.value_scale(source_slot)));
    }
  }
};

struct Cache {
  void* keys;
  void* values;  // A vector may be read from the last element on: the allocation has room for that.
  Dtype dtype;
  int32_t blocks, kv_heads, block_size, head_size;

  bool has_whole_tiles() const { return block_size % kTilePositions == 0; }
  int tile_width() const { return has_whole_tiles() ? kTilePositions : block_size; }

  // Where a block's slot lies within its tile.
  int tile_slot(int slot) const { return has_whole_tiles() ? slot % kTilePositions : slot; }

  // The tile that holds a block's slot.
  template <class T>
  CacheTile<T> tile(int head, int block, int slot) const {
    const int64_t first = (int64_t{head} * blocks + block) * block_size + slot - tile_slot(slot);
    const int64_t offset = first * CacheTile<T>::size(1, head_size);
    return {static_cast<T*>(keys) + offset, static_cast<T*>(values) + offset, tile_width(), head_size};
  }
};

// One sequence's positions in one KV head.
template <class T>
struct Context {
  const Cache& cache;
  const int32_t* pages;
  int head;

  // Calls `action(tile, start)` for each tile that has some of the positions from `first` to `end`.
  template <class Action>
  TP_INLINE void for_each_tile(int first, int end, Action action) const {
    if (first >= end) return;
    const Cache layout = cache;  // A copy, which no store can change.
    int column = first / layout.block_size, slot = first % layout.block_size;
    slot -= layout.tile_slot(slot);
    for (int start = column * layout.block_size + slot; start < end; start += layout.tile_width()) {
      action(layout.tile<T>(head, std::max(0, pages[column]), slot), start);
      slot += layout.tile_width();
      if (slot == layout.block_size) slot = 0, ++column;
    }
  }
};

// Core has proved that every position fits the table, and that every entry is a block or -1.
struct Batch {
  const int32_t* positions;
  const int32_t* starts;
  const int32_t* table;
  int32_t rows, sequences, width;

  const int32_t* pages(int sequence) const { return table + int64_t{sequence} * width; }

  int live_rows(int sequence) const {
    int row = starts[sequence];
    while (row < starts[sequence + 1] && positions[row] >= 0) ++row;
    return row - starts[sequence];
  }
};

}  // namespace tp
