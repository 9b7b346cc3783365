// How a layer's keys and values are stored, and how a step's rows find their pages.
//
// Both are [KV head][block][block_size * head_size], so neighbouring blocks of a head form one stream. A block of
// values is [position][head_size]. A block of keys is tiles of [head_size][position], so that a vector holds
// neighbouring positions and a score needs no sum across lanes.
#pragma once

#include "program.h"

namespace tp {

// The positions in a tile of keys. A block whose size is no multiple of this is one tile.
constexpr int kKeyTile = 16;

struct Cache {
  void* keys;
  void* values;  // A vector may be read from the last element on: the allocation has room for that.
  Dtype dtype;
  int32_t blocks, kv_heads, block_size, head_size;

  int tile_width() const { return block_size % kKeyTile ? block_size : kKeyTile; }

  // Where a position's row of values starts. For the first position of a tile, its keys start there too.
  int64_t value_offset(int head, int block, int slot) const {
    return ((int64_t{head} * blocks + block) * block_size + slot) * head_size;
  }

  // Where a position's key starts. Its elements are `tile_width()` apart.
  int64_t key_offset(int head, int block, int slot) const {
    const int lane = slot % tile_width();
    return value_offset(head, block, slot - lane) + lane;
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
