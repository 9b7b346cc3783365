// Brings the tiles of an int8 cache to shared memory, as the 16-bit floats that the tensor cores take.
//
// cp.async brings the integers into one of two small stages. The thread that asked for 16 of them then multiplies them
// by their scale, which it has kept in a register, and stores them in the one stage that the products read.
#pragma once

#include "attention_tiles.cuh"
#include "int8_cache.cuh"
#include "simple_weights.cuh"

constexpr int kInt8TileBytes = kTileBytes / 2, kInt8StageBytes = kStageBytes / 2;

// One thread's share of a tile: a few chunks of 16 integers, from one key and value in each pass.
template <int kThreads>
struct Int8Share {
  static constexpr int kChunks = kHead / 16, kLeastThreadsPerKey = kChunks < 8 ? kChunks : 8;
  static constexpr int kKeysPerPass = kThreads / kLeastThreadsPerKey < kKeys ? kThreads / kLeastThreadsPerKey : kKeys;
  static constexpr int kPasses = kKeys / kKeysPerPass, kThreadsPerKey = kThreads / kKeysPerPass;

  u16 key_scales[kPasses] = {}, value_scales[kPasses] = {};

  // Positions from `span.end` on arrive as zeros with a scale of zero, since an unused slot may hold NaN.
  static DEVICE Int8Share request(char* stage, const Pages& pages, int head_size, const Span& span, int first) {
    const Int8Layout layout = {u32(pages.kv_heads * pages.block_size), u32(pages.keys.pitch)};
    Int8Share share;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const u32 position = first + key_of(pass);
      const int block = position < span.end ? pages.block(span.sequence, position / pages.block_size) : -1;
      const u32 row = span.kv_head * pages.block_size + position % pages.block_size;
      if (block >= 0) {
        share.key_scales[pass] = at_offset<u16>(pages.keys.data, layout.scale(block, row));
        share.value_scales[pass] = at_offset<u16>(pages.values.data, layout.scale(block, row));
      }
      for_own_chunks([&](int chunk) {
        char* to = stage + key_of(pass) * kHead + 16 * chunk;
        const size_t offset = layout.integers(block, row) + 16 * chunk;
        const int bytes = block < 0 ? 0 : head_size - 16 * chunk;
        copy_async(to, pages.keys.data, offset, bytes);
        copy_async(to + kInt8TileBytes, pages.values.data, offset, bytes);
      });
    }
    return share;
  }

  // The thread's own copies into `from` must have arrived.
  DEVICE void widen(char* to, const char* from) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      for_own_chunks([&](int chunk) {
        widen_chunk(to, from, key_of(pass), chunk, key_scales[pass]);
        widen_chunk(to + kTileBytes, from + kInt8TileBytes, key_of(pass), chunk, value_scales[pass]);
      });
    }
  }

 private:
  static DEVICE int key_of(int pass) { return pass * kKeysPerPass + threadIdx.x / kThreadsPerKey; }

  template <typename Visit>
  static DEVICE void for_own_chunks(Visit visit) {
#pragma unroll 1
    for (int chunk = threadIdx.x % kThreadsPerKey; chunk < kChunks; chunk += kThreadsPerKey) visit(chunk);
  }

  static DEVICE void widen_chunk(char* tile, const char* int8_tile, int key, int chunk, u16 scale) {
    const Chunk integers = *reinterpret_cast<const Chunk*>(int8_tile + key * kHead + 16 * chunk);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Chunk pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 as_weights = integers[2 * half + i / 2] ^ 0x80808080;  // Those are stored with 128 added.
        pairs[i] = weight_pair<Half, 8>(as_weights, i % 2, Bfloat16::widen(scale));
      }
      *reinterpret_cast<Chunk*>(tile + offset_in_tile(key, 2 * chunk + half)) = pairs;
    }
  }
};

// As `walk_tiles` of attention_float_tiles.cuh, and in as much shared memory.
template <int kThreads, typename Meanwhile, typename Visit>
DEVICE void walk_tiles(char* stages, const Pages& pages, int head_size, const Span& span, Meanwhile meanwhile,
                       Visit visit) {
  const auto int8_stage = [&](int tile) { return stages + kStageBytes + tile % 2 * kInt8StageBytes; };
  Int8Share<kThreads> requested;
#pragma unroll 1
  for (int tile = 0, first = span.begin; first - kKeys < span.end; ++tile, first += kKeys) {
    const Int8Share<kThreads> previous = requested;
    if (first < span.end) requested = Int8Share<kThreads>::request(int8_stage(tile), pages, head_size, span, first);
    commit_copies();
    if (tile == 0) {
      meanwhile();
      continue;
    }
    await_copies<1>();
    previous.widen(stages, int8_stage(tile - 1));
    __syncthreads();
    visit(stages, first - kKeys);
    __syncthreads();
  }
}
