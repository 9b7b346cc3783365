// The product of TILE rows with TILE rows of weights, on tensor cores. A block steps through the inputs 64 at a time,
// while a feed brings the next STAGES - 1 steps into shared memory. A stage holds the inputs, and then the weights.
#pragma once

#include "tensor_core.cuh"
#include "weights.cuh"

using Half = HALF;
constexpr int kBits = WEIGHT_BITS;
constexpr int kTile = TILE, kStages = STAGES, kDepth = 64;
constexpr int kWarpsAcross = kTile == 128 ? 4 : 2, kThreads = 2 * kWarpsAcross * 32;
constexpr int kSumsDown = kTile / 2 / 16, kSumsAcross = kTile / kWarpsAcross / 8;  // Of 16 x 8, in one warp.
constexpr int kInputRowBytes = 2 * kDepth, kWeightRowBytes = kDepth * kBits / 8;
constexpr int kInputBytes = kTile * kInputRowBytes, kStageBytes = kInputBytes + kTile * kWeightRowBytes;

using Sums = Floats<4>[kSumsDown][kSumsAcross];

// Where this warp's sums start in the tile.
DEVICE int warp_row() { return warp_index() / kWarpsAcross * 16 * kSumsDown; }
DEVICE int warp_output() { return warp_index() % kWarpsAcross * 8 * kSumsAcross; }

// A row in global memory. What lies past its `bytes` arrives as zeros.
struct RowSource {
  const void* base;
  size_t offset;
  int bytes;

  static DEVICE RowSource of(const Weights& weights, int row) {
    return {weights.data, size_t(row) * weights.row_bytes, row < weights.rows ? weights.row_bytes : 0};
  }

  static DEVICE RowSource of(const Matrix& x, int row, int width) {
    return {x.data, size_t(row) * x.pitch * 2, 2 * width};
  }
};

// Feeds the stages by cp.async. Each of its two functions gives the `RowSource` of a row of the tile.
template <typename InputSource, typename WeightSource>
struct CopyFeed {
  InputSource input_source;
  WeightSource weight_source;

  DEVICE CopyFeed(InputSource inputs, WeightSource weights) : input_source(inputs), weight_source(weights) {}

  DEVICE void request(char* stage, int step, bool is_past_the_end) const {
    if (!is_past_the_end) {
      copy_tile<kInputRowBytes>(stage, step, input_source);
      copy_tile<kWeightRowBytes>(stage + kInputBytes, step, weight_source);
    }
    commit_copies();  // An empty group too, so that `await` counts right at the end.
  }

  DEVICE void await(int) const { await_copies<kStages - 2>(); }

  DEVICE void release() const {}

  template <int kRowBytes, typename Source>
  static DEVICE void copy_tile(char* tile, int step, const Source& source) {
    constexpr int kChunks = kRowBytes / 16;
#pragma unroll
    for (int pass = 0; pass < ceil_div(kTile * kChunks, kThreads); ++pass) {
      const int row = (pass * kThreads + threadIdx.x) / kChunks, chunk = threadIdx.x % kChunks;
      const int start = step * kRowBytes + 16 * chunk;
      if (row < kTile) {
        const RowSource from = source(row);
        copy_async(tile + swizzled<kRowBytes>(row, chunk), from.base, from.offset + start, from.bytes - start);
      }
    }
  }
};

// A lane's scales for the two halves of a step.
struct Scales {
  float of[kSumsAcross][2];

  DEVICE void load(const Weights& weights, int first_output, int step) {
#pragma unroll
    for (int i = 0; i < 2 * kSumsAcross; ++i) {
      const int row = first_output + i / 2 * 8 + lane_index() / 4;
      of[i / 2][i % 2] = kBits < 16 ? weights.scale(row, step * kDepth + i % 2 * 32) : 0;
    }
  }
};

// The B operand of 8 rows and the 16 columns from 16 * `slice`, in a tile of integers.
DEVICE Vector<u32, 2> dequantize(const char* tile, int first_row, int slice, float scale) {
  const int row = first_row + lane_index() / 4, pair = lane_index() % 4;
  if constexpr (kBits == 8) {
    const u16* pairs = reinterpret_cast<const u16*>(tile + swizzled<kWeightRowBytes>(row, slice));
    return {weight_pair<Half, 8>(pairs[pair], 0, scale), weight_pair<Half, 8>(pairs[pair + 4], 0, scale)};
  } else {
    const auto words =
        reinterpret_cast<const Vector<u32, 2>*>(tile + swizzled<kWeightRowBytes>(row, slice / 2))[slice % 2];
    return {weight_pair<Half, 4>(words[0], pair, scale), weight_pair<Half, 4>(words[1], pair, scale)};
  }
}

DEVICE void multiply_stage(Sums& sums, const char* stage, int row, int output, const Scales& scales) {
#pragma unroll
  for (int slice = 0; slice < kDepth / 16; ++slice) {
    Vector<u32, 2> b[kSumsAcross];
#pragma unroll
    for (int across = 0; across < kSumsAcross; ++across) {
      if constexpr (kBits < 16) {
        b[across] = dequantize(stage + kInputBytes, output + 8 * across, slice, scales.of[across][slice / 2]);
      } else if (across % 2 == 0) {
        const Chunk both = load_b<kWeightRowBytes>(stage + kInputBytes, output + 8 * across, slice);
        b[across] = {both[0], both[1]};
        b[across + 1] = {both[2], both[3]};
      }
    }
#pragma unroll
    for (int down = 0; down < kSumsDown; ++down) {
      const Chunk a = load_a<kInputRowBytes>(stage, row + 16 * down, slice);
#pragma unroll
      for (int across = 0; across < kSumsAcross; ++across) {
        multiply_add(Half{}, sums[down][across], a, b[across][0], b[across][1]);
      }
    }
  }
}

// Adds the whole product to `sums`. This warp's rows of the weights start at `first_output` of `weights`.
// Only the first `live_rows` of the tile need be right.
template <typename Feed>
DEVICE void multiply_tile(Sums& sums, const Feed& feed, int inputs, int live_rows, const Weights& weights,
                          int first_output) {
  char* const stages = aligned_shared_memory();
  const auto stage = [&](int step) { return stages + step % kStages * kStageBytes; };
  const auto request = [&](int step) { feed.request(stage(step), step, step * kDepth >= inputs); };
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) request(step);

  Scales next_scales;
  next_scales.load(weights, first_output, 0);
#pragma unroll 1
  for (int step = 0; step * kDepth < inputs; ++step) {
    const Scales scales = next_scales;
    next_scales.load(weights, first_output, step + 1);
    feed.await(step);
    __syncthreads();  // Every warp has also left the stage that is filled next.
    request(step + kStages - 1);
    if (warp_row() < live_rows) multiply_stage(sums, stage(step), warp_row(), warp_output(), scales);
    feed.release();
  }
}

// Calls `visit(four sums, row, column)` for each of this lane's shares of a tensor-core result, with its place in the
// tile.
template <typename Visit>
DEVICE void visit_sums(const Sums& sums, Visit visit) {
#pragma unroll
  for (int i = 0; i < kSumsDown * kSumsAcross; ++i) {
    const int down = i / kSumsAcross, across = i % kSumsAcross;
    visit(sums[down][across], warp_row() + 16 * down + lane_index() / 4,
          warp_output() + 8 * across + lane_index() % 4 * 2);
  }
}
