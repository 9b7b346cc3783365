// The 16 x 8 x 16 tensor-core product, and the loads that feed it.
//
// With g = lane / 4 and t = lane % 4, a lane holds these pairs, as (row, first column):
//   A, 16 x 16:             (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8)
//   B, transposed, 8 x 16:  (g, 2t), (g, 2t + 8)
//   the sums, 16 x 8:       (g, 2t), (g + 8, 2t)
#pragma once

#include "async_copy.cuh"
#include "cooperation.cuh"

#define MULTIPLY_ADD(type)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

DEVICE void multiply_add(Bfloat16, Floats<4>& sums, const Chunk& a, u32 b0, u32 b1) { MULTIPLY_ADD("bf16"); }
DEVICE void multiply_add(Float16, Floats<4>& sums, const Chunk& a, u32 b0, u32 b1) { MULTIPLY_ADD("f16"); }

#define LOAD_MATRICES(modifier, address)                                                      \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(loaded[0]), "=r"(loaded[1]), "=r"(loaded[2]), "=r"(loaded[3])           \
               : "r"(address)                                                                 \
               : "memory")

// Each loads 16 rows from `row` and 16 columns from 16 * `step` of a swizzled tile in shared memory.

template <int kRowBytes>
DEVICE Chunk load_a(const char* tile, int row, int step) {
  Chunk loaded;
  const int lane = lane_index();
  LOAD_MATRICES("", shared_address(tile) + swizzled<kRowBytes>(row + lane % 16, 2 * step + lane / 16));
  return loaded;
}

// Two B operands, of 8 rows each, from a tile whose rows are summed along.
template <int kRowBytes>
DEVICE Chunk load_b(const char* tile, int row, int step) {
  Chunk loaded;
  const int lane = lane_index();
  LOAD_MATRICES("",
                shared_address(tile) + swizzled<kRowBytes>(row + lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
  return loaded;
}

// Two B operands, of 8 columns each, from a tile whose columns are summed along.
template <int kRowBytes>
DEVICE Chunk load_b_transposed(const char* tile, int row, int step) {
  Chunk loaded;
  const int lane = lane_index();
  LOAD_MATRICES(".trans", shared_address(tile) + swizzled<kRowBytes>(row + lane % 16, 2 * step + lane / 16));
  return loaded;
}
