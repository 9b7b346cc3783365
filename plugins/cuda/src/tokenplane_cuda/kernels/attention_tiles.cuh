// A tile of keys or values in shared memory, as the kernels with mma.sync read it.
#pragma once

#include "attention_queries.cuh"

// The swizzle takes rows of 64 bytes, or of a multiple of 128.
constexpr int kRowBytes = kHead == 32 ? 64 : 128 * ((kHead + 63) / 64), kTileBytes = kKeys * kRowBytes;
constexpr int kStageBytes = 2 * kTileBytes;  // Keys, then values. There is room for two stages.

DEVICE u32 offset_in_tile(int row, int chunk) { return swizzled<kRowBytes>(row, chunk); }

// Calls `visit(stage, first position)` for each tile of `span`, while the next one is on its way.
// `request(stage, first position)` brings a tile, by cp.async or by plain stores. `meanwhile` runs while the first one
// is on its way, and what it stores in shared memory is visible to `visit`.
template <typename Request, typename Meanwhile, typename Visit>
DEVICE void pipeline_tiles(char* stages, const Span& span, Request request, Meanwhile meanwhile, Visit visit) {
#pragma unroll 1
  for (int tile = 0, first = span.begin; first - kKeys < span.end; ++tile, first += kKeys) {
    if (first < span.end) request(stages + tile % 2 * kStageBytes, first);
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
