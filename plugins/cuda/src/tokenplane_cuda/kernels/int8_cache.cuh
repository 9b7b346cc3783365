// An int8 KV cache: where a head's integers and scale lie, and how a head is rounded.
//
// A block has a row of signed bytes for each KV head and slot, padded to 16 bytes. Then it has a bfloat16 scale for
// each of those rows. They are padded to 16 bytes too, so every row is aligned for cp.async.
#pragma once

#include "cooperation.cuh"

// The offsets in bytes from the start of a cache. A `row` counts within its block, in the order [KV head, slot].
struct Int8Layout {
  u32 rows, pitch;  // The rows of a block, and the bytes of a row.

  DEVICE size_t block_bytes() const { return (size_t(rows) * (pitch + 2) + 15) / 16 * 16; }
  DEVICE size_t integers(size_t block, size_t row) const { return block * block_bytes() + row * pitch; }
  DEVICE size_t scale(size_t block, size_t row) const { return integers(block, rows) + 2 * row; }
};

template <typename T>
DEVICE T& at_offset(void* cache, size_t offset) {
  return *reinterpret_cast<T*>(static_cast<char*>(cache) + offset);
}

// The scale of a head whose largest magnitude has these bits. It is NaN if the head is not finite.
DEVICE u16 int8_scale(u32 largest) {
  constexpr u32 kInfinity = 0x7f800000;
  constexpr u16 kNan = 0x7fc0;
  if (largest >= kInfinity) return kNan;
  return Bfloat16::pack(fmaxf(__uint_as_float(largest) / 127, 0x1p-64f), 0);
}

// Rounds the `size` values that `value_at(column)` gives into one row of the cache. A whole warp calls it.
template <typename ValueAt>
DEVICE void store_int8_head(void* cache, const Int8Layout& layout, size_t block, size_t row, int size,
                            ValueAt value_at) {
  // Magnitudes are compared by their bits, since fmaxf would drop a NaN.
  u32 largest = 0;
#pragma unroll 1
  for (int column = lane_index(); column < size; column += 32) {
    largest = max(largest, __float_as_uint(value_at(column)) & 0x7fffffff);
  }
  const u16 scale = int8_scale(reduce_lanes<32>(largest, [](u32 a, u32 b) { return max(a, b); }));
  if (lane_index() == 0) at_offset<u16>(cache, layout.scale(block, row)) = scale;

#pragma unroll 1
  for (int first = 4 * lane_index(); first < size; first += 4 * 32) {
    u32 integers = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = first + i < size ? value_at(first + i) : 0;
      integers |= (__float2int_rn(value / Bfloat16::widen(scale)) & 0xffu) << 8 * i;  // A NaN converts to 0.
    }
    at_offset<u32>(cache, layout.integers(block, row) + first) = integers;
  }
}
