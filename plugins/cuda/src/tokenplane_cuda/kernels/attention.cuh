// Attention with mma.sync, for decode and prefill: tiles of keys and values that cp.async brings, and their products.
//
// The sums of a head of over 256 do not fit one warp's registers. So its columns are cut into slices, one for each of
// several neighbouring warps, which add up their shares of each score through shared memory.
#pragma once

#include "attention_softmax.cuh"
#include "tensor_core.cuh"

constexpr int kSlices = SLICES, kColumns = kHead / kSlices;
constexpr int kRowBytes = 2 * kHead, kTileBytes = kKeys * kRowBytes;
constexpr int kStageBytes = 2 * kTileBytes;  // Keys, then values. There are two stages.

DEVICE int slice_index() { return warp_index() % kSlices; }
DEVICE int team_index() { return warp_index() / kSlices; }  // A team is the warps that share the slices of a head.

DEVICE u32 offset_in_tile(int row, int chunk) { return swizzled<kRowBytes>(row, chunk); }

// Positions from `span.end` on arrive as zeros, since an unused slot may hold NaN.
template <int kThreads>
DEVICE void request_tile(char* stage, const Pages& pages, int head_size, const Span& span, int first) {
  constexpr int kKeysPerPass = kThreads / 8 < kKeys ? kThreads / 8 : kKeys, kPasses = kKeys / kKeysPerPass;
  constexpr int kThreadsPerKey = kThreads / kKeysPerPass, kChunks = kHead / 8;
  long long rows[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const u32 position = first + pass * kKeysPerPass + threadIdx.x / kThreadsPerKey;
    rows[pass] =
        position < span.end ? pages.row(span.sequence, position / pages.block_size, span.kv_head, position) : -1;
  }
#pragma unroll
  for (int i = 0; i < kPasses * ceil_div(kChunks, kThreadsPerKey); ++i) {
    const int pass = i % kPasses, chunk = i / kPasses * kThreadsPerKey + threadIdx.x % kThreadsPerKey;
    if (chunk >= kChunks) break;
    char* to = stage + swizzled<kRowBytes>(pass * kKeysPerPass + threadIdx.x / kThreadsPerKey, chunk);
    const size_t offset = 2 * rows[pass] * pages.keys.pitch + 16 * chunk;
    const int bytes = rows[pass] < 0 ? 0 : 2 * head_size - 16 * chunk;
    copy_async(to, pages.keys.data, offset, bytes);
    copy_async(to + kTileBytes, pages.values.data, offset, bytes);
  }
}

// Calls `visit(stage, first position)` for each tile of `span`, while the next one is on its way.
// `meanwhile` runs while the first one is, and what it stores in shared memory is visible to `visit`.
template <int kThreads, typename Meanwhile, typename Visit>
DEVICE void walk_tiles(char* stages, const Pages& pages, int head_size, const Span& span, Meanwhile meanwhile,
                       Visit visit) {
#pragma unroll 1
  for (int tile = 0, first = span.begin; first - kKeys < span.end; ++tile, first += kKeys) {
    if (first < span.end) request_tile<kThreads>(stages + tile % 2 * kStageBytes, pages, head_size, span, first);
    commit_copies();
    if (tile == 0) {
      meanwhile();
      continue;
    }
    await_copies<1>();
    __syncthreads();
    visit(stages + (tile - 1) % 2 * kStageBytes, first - kKeys);
    __syncthreads();
  }
}

// Gives each warp of a team the sum of their `scores`, with the same bits. All the block's threads must call it, and
// pass a barrier before they call it again.
template <int kThreads, int kResults>
DEVICE void add_slices(Floats<4> (&scores)[kResults]) {
  __shared__ Floats<4> shares[kResults][kThreads];
#pragma unroll
  for (int result = 0; result < kResults; ++result) shares[result][threadIdx.x] = scores[result];
  __syncthreads();
#pragma unroll
  for (int result = 0; result < kResults; ++result) {
    scores[result] = sum_of_warps(shares[result] + 32 * kSlices * team_index(), kSlices);
  }
}

// Takes `kCount` keys from `first_key` of the stage into this warp's slice of 16 queries from `first_query`.
template <int kThreads, int kCount>
DEVICE void attend(RunningSoftmax<kColumns>& softmax, const Attention& attention, const char* queries, int first_query,
                   const char* stage, int first_key, const Visible& visible) {
  Floats<4> scores[kCount / 8] = {};
  constexpr int kSteps = kColumns / 16;
  constexpr int kUnrolled = kColumns < 256 ? kSteps : kSteps / 4;  // The widest slices have no registers to spare.
  const int first_step = slice_index() * kSteps;
#pragma unroll kUnrolled
  for (int step = 0; step < kSteps; ++step) {
    const Chunk a = load_a<kRowBytes>(queries, first_query, first_step + step);
#pragma unroll
    for (int keys = 0; keys < kCount / 16; ++keys) {
      const Chunk b = load_b<kRowBytes>(stage, first_key + 16 * keys, first_step + step);
      multiply_add(Half{}, scores[2 * keys], a, b[0], b[1]);
      multiply_add(Half{}, scores[2 * keys + 1], a, b[2], b[3]);
    }
  }
  if constexpr (kSlices > 1) add_slices<kThreads>(scores);
  softmax.rescale(softmax.weigh(attention, scores, visible));
#pragma unroll
  for (int keys = 0; keys < kCount / 16; ++keys) {
    const Chunk a = as_operand(scores[2 * keys], scores[2 * keys + 1]);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Chunk b = load_b_transposed<kRowBytes>(stage + kTileBytes, first_key + 16 * keys, first_step + step);
      multiply_add(Half{}, softmax.sums[2 * step], a, b[0], b[1]);
      multiply_add(Half{}, softmax.sums[2 * step + 1], a, b[2], b[3]);
    }
  }
}
