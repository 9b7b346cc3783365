// The rotation of queries and keys, and where a row of the step goes in the cache.
#pragma once

#include "pages.cuh"

enum class Table { kDecode, kPrefillWrite };

// -1 if the row has no place in the cache. Its position is 0 or more.
DEVICE long long cache_row(const Pages& pages, Table table, const int* positions, int row, int kv_head) {
  const u32 position = positions[row];
  int sequence = row, column = position / pages.block_size;
  if (table == Table::kPrefillWrite) {
    sequence = pages.find_sequence([&](int s) { return pages.starts[s] <= row; });
    column -= max(0, positions[min(pages.starts[sequence], row)]) / pages.block_size;
  }
  return column < 0 ? -1 : pages.row(sequence, column, kv_head, position);
}

// The multiply-adds are written out, so that every kernel that rotates rounds in the same way.
DEVICE void rotate(float& low, float& high, float cos, float sin) {
  const float old_low = low;
  low = fmaf(low, cos, -(high * sin));
  high = fmaf(high, cos, old_low * sin);
}
