// A rank orders candidates by value and then by lower column, so no two are equal. 0 is no candidate.
#pragma once

#include "numbers.cuh"

using Rank = u64;

DEVICE Rank rank_by_value(float value, int column) {
  const u32 bits = value == 0 ? 0 : __float_as_uint(value);  // -0 equals 0.
  return Rank(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~u32(column);
}

DEVICE int column_of(Rank rank) { return ~u32(rank); }

DEVICE float value_of(Rank rank) {
  const u32 ordered = rank >> 32;
  return __uint_as_float(ordered >> 31 ? ordered & 0x7fffffff : ~ordered);
}

// Sorts `count` ranks in shared memory, largest first, with a bitonic network. The whole block calls it.
// They are first padded with zeros to a power of two that is at least `least_size`, for which there must be room.
DEVICE void sort_ranks(Rank* ranks, int count, int least_size = 1) {
  int size = 1;
  while (size < max(count, least_size)) size *= 2;
#pragma unroll 1
  for (int i = count + threadIdx.x; i < size; i += blockDim.x) ranks[i] = 0;
  __syncthreads();
  for (int run = 2; run <= size; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
#pragma unroll 1
      for (int pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
        const int low = 2 * pair - (pair & (gap - 1));
        const Rank a = ranks[low], b = ranks[low + gap];
        if ((a < b) == ((low & run) == 0)) {
          ranks[low] = b;
          ranks[low + gap] = a;
        }
      }
      __syncthreads();
    }
  }
}
