// One layer's KV cache, and which sequence and position each row of a step is.
#pragma once

#include "numbers.cuh"

// The last of `count` indices for which `holds`, or else the first. Once it fails, it must fail for all later ones.
template <typename Test>
DEVICE int find_last(int count, Test holds) {
  int low = 0, high = count - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (holds(middle)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

struct Pages {
  Matrix keys, values;  // A row is one head of one slot, in the order [block, KV head, slot].
  const int* starts;
  const int* table;
  int sequences, table_width, kv_heads, block_size;

  // -1 where the table holds padding.
  DEVICE int block(int sequence, int column) const { return table[size_t(sequence) * table_width + column]; }

  // The cache's row for a position whose block is in `column` of the table. -1 where the table holds padding.
  DEVICE long long row(int sequence, int column, int kv_head, u32 position) const {
    const int block = this->block(sequence, column);
    return block < 0 ? -1 : (static_cast<long long>(block) * kv_heads + kv_head) * block_size + position % block_size;
  }

  // The last sequence for which `begins_by` holds, or else the first.
  template <typename Test>
  DEVICE int find_sequence(Test begins_by) const {
    return find_last(sequences, begins_by);
  }
};
