// Attention with mma.sync, for decode, prefill and packed rows: the products with tiles of keys and values.
//
// The sums of a head of over 256 do not fit one warp's registers. So its columns are cut into slices, one for each of
// several neighbouring warps, which add up their shares of each score through shared memory.
#pragma once

#include "attention_softmax.cuh"
#include "tensor_core.cuh"

#ifdef INT8_CACHE
#include "attention_int8_tiles.cuh"
#else
#include "attention_float_tiles.cuh"
#endif

constexpr int kSlices = SLICES, kColumns = kHead / kSlices;

DEVICE int slice_index() { return warp_index() % kSlices; }
DEVICE int team_index() { return warp_index() / kSlices; }  // A team is the warps that share the slices of a head.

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
