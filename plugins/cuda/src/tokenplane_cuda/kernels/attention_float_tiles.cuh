// Brings the tiles of a 16-bit cache to shared memory, by cp.async into two stages.
#pragma once

#include "attention_tiles.cuh"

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

// As `pipeline_tiles`, over the cache.
template <int kThreads, typename Meanwhile, typename Visit>
DEVICE void walk_tiles(char* stages, const Pages& pages, int head_size, const Span& span, Meanwhile meanwhile,
                       Visit visit) {
  const auto request = [&](char* stage, int first) { request_tile<kThreads>(stage, pages, head_size, span, first); };
  pipeline_tiles(stages, span, request, meanwhile, visit);
}
