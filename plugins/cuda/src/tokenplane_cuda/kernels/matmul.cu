// Linear for over 16 rows. A block takes TILE rows and TILE_OUTPUTS outputs. TMA feeds it from sm_90, and cp.async
// before. The grid is [tiles, splits], where the splits of a tile share out its inputs.
#include "epilogue.cuh"
#include "tiled_product.cuh"

constexpr int kPairs = kTileOutputs / (2 * kTiledRunOutputs);
// Two blocks of 256 threads leave each 128 registers. A quantised format would then spill in the largest tile. So would
// a general one in the others, except on sm_90, and int8 where cp.async needs registers for its addresses.
constexpr bool kNeedsMoreRegisters =
    (kBits < 16 && kTileRows == 128) || (kIsGeneral && __CUDA_ARCH__ != 900) || (kBits == 8 && __CUDA_ARCH__ < 900);
constexpr int kBlocksPerMultiprocessor = kThreads == 256 && kNeedsMoreRegisters ? 1 : 2;

// The runs of weights in one tile: low, high, low, high.
struct TileRuns {
  const Projections& all;
  int owner, first_pair;

  DEVICE Run at(int index) const { return all.run<kTiledRunOutputs>(owner, first_pair + index / 2, index % 2); }
};

struct Maps {  // Not read before sm_90.
  TensorMap x;
  TensorMap weights[3];
};

#if __CUDA_ARCH__ >= 900
struct TmaFeed {
  const Maps& maps;
  TileRuns runs;
  int first_row;

  static DEVICE TransferBarrier& barrier(int step) {
    __shared__ TransferBarrier barriers[kStages];
    return barriers[step % kStages];
  }

  DEVICE void prepare() const {
    if (threadIdx.x < kStages) barrier(threadIdx.x).initialize();
    __syncthreads();
  }

  DEVICE void request(char* stage, int step, Steps steps) const {
    if (threadIdx.x > 0 || step >= steps.count) return;
    barrier(step).expect(kStageBytes);
    load_tile(stage, maps.x, (steps.first + step) * kDepth, first_row, barrier(step));
    constexpr int kCopiedRuns = kIsGeneral ? 0 : 2 * kPairs;
#pragma unroll
    for (int index = 0; index < kCopiedRuns; ++index) {
      const Run run = runs.at(index);
      char* const to = stage + kInputBytes + index * kTiledRunOutputs * kWeightRowBytes;
      load_tile(to, maps.weights[run.part], (steps.first + step) * kWeightRowBytes, run.first_output, barrier(step));
    }
  }

  DEVICE void await(int step) const { barrier(step).await(step / kStages); }

  // Each thread calls it after its last read of a stage, and before the barrier that lets the stage be filled again.
  DEVICE void release() const { fence_before_tma(); }
};
#endif

// Adds up the sums of the blocks that split one tile, in the order of their steps. It is true in the last of those
// blocks to get here, which then has the totals.
DEVICE bool add_splits(Sums& sums, const Workspace& workspace, bool is_live_warp) {
  constexpr int kFours = kSumsDown * kSumsAcross;
  const int splits = gridDim.y;
  float4* const of_tile = static_cast<float4*>(workspace.parts) + blockIdx.x * splits * kFours * kThreads + threadIdx.x;
  const auto part = [&](int split, int i) { return of_tile + (split * kFours + i) * kThreads; };
  if (is_live_warp) {
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      Floats<4>& four = sums[i / kSumsAcross][i % kSumsAcross];
      *part(blockIdx.y, i) = {four[0], four[1], four[2], four[3]};
      four = {};
    }
  }
  if (!workspace.finishes(blockIdx.x, splits)) return false;
#pragma unroll 1
  for (int split = 0; is_live_warp && split < splits; ++split) {
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      Floats<4>& four = sums[i / kSumsAcross][i % kSumsAcross];
      const float4 added = __ldcg(part(split, i));
      four = {four[0] + added.x, four[1] + added.y, four[2] + added.z, four[3] + added.w};
    }
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    matmul(const __grid_constant__ Maps maps, const __grid_constant__ Projections all, Matrix x, int inputs, Rows rows,
           Workspace workspace) {
  // Neighbouring blocks take the same weights, which then come from L2.
  const int tiles_down = ceil_div(rows.count, kTileRows), tile = blockIdx.x / tiles_down, owner = all.owner(tile);
  const int first_row = blockIdx.x % tiles_down * kTileRows;
  const TileRuns runs = {all, owner, (tile - all.first_tiles[owner]) * kPairs};
  const int every_step = ceil_div(inputs, kDepth), steps_each = ceil_div(every_step, gridDim.y);
  const int first_step = blockIdx.y * steps_each;
#if __CUDA_ARCH__ >= 900
  const TmaFeed feed = {maps, runs, first_row};
  feed.prepare();
#endif
  await_previous_kernel();
  const int live_rows = min(rows.live() - first_row, kTileRows);
  if (live_rows <= 0) return;
  const auto weight_source = [&](int row) {
    const Run run = runs.at(row / kTiledRunOutputs);
    return WeightRow{all.parts[run.part].weights, run.first_output + row % kTiledRunOutputs};
  };
#if __CUDA_ARCH__ < 900
  const CopyFeed feed([&](int row) { return RowSource::of(x, first_row + row, row < live_rows ? inputs : 0); },
                      weight_source);
#endif

  Sums sums = {};
  multiply_tile(sums, feed, {first_step, min(steps_each, every_step - first_step)}, live_rows, weight_source);
  if (gridDim.y > 1 && !add_splits(sums, workspace, warp_row() < live_rows)) return;

  constexpr int kRowsEach = kTileRows * 32 / kThreads < 8 ? 8 : kTileRows * 32 / kThreads;  // Of a warp.
  const int row = warp_index() * kRowsEach;
  finish_rows(all, owner, runs.first_pair, kPairs, share_sums(sums) + row * kResultPitch, kResultPitch, first_row + row,
              min(live_rows - row, kRowsEach));
}
