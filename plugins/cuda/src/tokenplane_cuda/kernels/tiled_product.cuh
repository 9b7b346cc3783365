// The product of TILE rows with TILE_OUTPUTS rows of weights, on tensor cores. A block steps through the inputs 64 at a
// time, while a feed brings the next STAGES - 1 steps into shared memory. A stage holds the inputs, and then the
// weights unless their format is general.
#pragma once

#include "tile_weights.cuh"

// The steps that one block takes. The other functions count steps from the first of these.
struct Steps {
  int first, count;
};

// A row in global memory. What lies past its `bytes` arrives as zeros.
struct RowSource {
  const void* base;
  size_t offset;
  int bytes;

  static DEVICE RowSource of(const Matrix& x, int row, int width) {
    return {x.data, size_t(row) * x.pitch * 2, 2 * width};
  }
};

// Feeds the stages by cp.async. For a row of the tile, its functions give a `RowSource` and a `WeightRow`.
template <typename InputSource, typename WeightSource>
struct CopyFeed {
  InputSource input_source;
  WeightSource weight_source;

  DEVICE CopyFeed(InputSource inputs, WeightSource weights) : input_source(inputs), weight_source(weights) {}

  DEVICE void request(char* stage, int step, Steps steps) const {
    if (step < steps.count) {
      copy_tile<kTileRows, kInputRowBytes>(stage, steps.first + step, input_source);
      if constexpr (!kIsGeneral) {
        copy_tile<kTileOutputs, kWeightRowBytes>(
            stage + kInputBytes, steps.first + step, [&](int tile_row) -> RowSource {
              const auto [weights, row] = weight_source(tile_row);
              return {weights.data, size_t(row) * weights.row_bytes, row < weights.rows ? weights.row_bytes : 0};
            });
      }
    }
    commit_copies();  // An empty group too, so that `await` counts right at the end.
  }

  DEVICE void await(int) const { await_copies<kStages - 2>(); }

  DEVICE void release() const {}

  template <int kRows, int kRowBytes, typename Source>
  static DEVICE void copy_tile(char* tile, int step, const Source& source) {
    constexpr int kChunks = kRowBytes / 16;
#pragma unroll
    for (int pass = 0; pass < ceil_div(kRows * kChunks, kThreads); ++pass) {
      const int row = (pass * kThreads + threadIdx.x) / kChunks, chunk = threadIdx.x % kChunks;
      const int start = step * kRowBytes + 16 * chunk;
      if (row < kRows) {
        const RowSource from = source(row);
        copy_async(tile + swizzled<kRowBytes>(row, chunk), from.base, from.offset + start, from.bytes - start);
      }
    }
  }
};

DEVICE void multiply_stage(Sums& sums, const char* stage, int row, int output, const TileWeights& weights, int step) {
#pragma unroll
  for (int slice = 0; slice < kDepth / 16; ++slice) {
    Operands b;
    weights.load_operands(b, stage, step, output, slice);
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

// Puts the product over `steps` into `sums`, which start as zeros. `weight_source` gives the `WeightRow` of a row of
// the tile. Only the first `live_rows` of the tile need be right.
template <typename Feed, typename WeightSource>
DEVICE void multiply_tile(Sums& sums, const Feed& feed, Steps steps, int live_rows, WeightSource weight_source) {
  char* const stages = aligned_shared_memory();
  const auto stage = [&](int step) { return stages + step % kStages * kStageBytes; };
  const auto request = [&](int step) { feed.request(stage(step), step, steps); };
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) request(step);

  TileWeights weights(weight_source(TileWeights::own_row()), steps.first);
#pragma unroll 1
  for (int first = 0; first < steps.count; first += TileWeights::kStepsAhead) {
#pragma unroll
    for (int turn = 0; turn < TileWeights::kStepsAhead; ++turn) {
      const int step = first + turn;
      if (turn > 0 && step >= steps.count) break;
      weights.prepare(step, turn);
      feed.await(step);
      __syncthreads();  // Every warp has also left the stage that is filled next.
      request(step + kStages - 1);
      if (warp_row() < live_rows) multiply_stage(sums, stage(step), warp_row(), warp_output(), weights, step);
      feed.release();
    }
  }

  const WeightRow of_warp = weight_source(warp_output());
#pragma unroll
  for (int i = 0; i < kSumsDown * kSumsAcross; ++i) {
    const int down = i / kSumsAcross, across = i % kSumsAcross;
    Piece::finish(of_warp.weights, of_warp.row + 8 * across + lane_index() % 4 * 2, sums[down][across]);
  }
}

constexpr int kResultPitch = kTileOutputs + 8;  // So that a warp's stores fall in different banks.

// Puts the tile's sums in the place of the stages, with `kResultPitch` floats to a row, where any thread may read them.
DEVICE const float* share_sums(const Sums& sums) {
  float* const results = reinterpret_cast<float*>(aligned_shared_memory());
  float* const first = results + (warp_row() + lane_index() / 4) * kResultPitch + warp_output() + lane_index() % 4 * 2;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSumsDown * kSumsAcross; ++i) {
    const int down = i / kSumsAcross, across = i % kSumsAcross;
    const Floats<4>& four = sums[down][across];
    float* const upper = first + 16 * down * kResultPitch + 8 * across;
    *reinterpret_cast<Floats<2>*>(upper) = {four[0], four[1]};
    *reinterpret_cast<Floats<2>*>(upper + 8 * kResultPitch) = {four[2], four[3]};
  }
  __syncthreads();
  return results;
}
