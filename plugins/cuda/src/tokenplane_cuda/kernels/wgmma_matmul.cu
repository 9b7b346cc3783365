// Linear for many rows, on Hopper. Each multiprocessor has one block, which works through its share of the tiles.
//
// The block's first warpgroup is the producer, which fills a ring of stages. The other two are consumers, which take
// the tiles in turn: while one multiplies, the other runs the epilogue of its last tile.
#include "wgmma_stages.cuh"

constexpr int kConsumers = 2, kThreads = (1 + kConsumers) * kWarpgroupThreads;
// A thread starts with 168 registers, so the three warpgroups share 504.
constexpr int kProducerRegisters = kBits == 16 ? 40 : 104;
constexpr int kConsumerRegisters = (504 - kProducerRegisters) / kConsumers;
constexpr int kProductRows = 64, kProductsDown = kTileRows / kProductRows;
// A slab is one warp's 16 rows of one pair of runs. The padding puts the rows of a store in different banks.
constexpr int kSlabRows = 16, kSlabColumns = 2 * kTiledRunOutputs, kSlabPitch = kSlabColumns + 8;

using Sums = Floats<4>[kProductsDown][kTileOutputs / 8];

// Numbers the tiles of the live rows down bands of 1,024 rows, so that the blocks that run together share their inputs
// and their weights in L2.
struct Jobs {
  static constexpr u32 kBandTiles = 1024 / kTileRows;

  u32 down, across;

  DEVICE bool has(u32 turn) const { return index(turn) < down * across; }

  // This block's job of that turn.
  DEVICE Job at(const Projections& all, u32 turn) const {
    const u32 band_top = index(turn) / (kBandTiles * across) * kBandTiles, in_band = index(turn) - band_top * across;
    const u32 height = min(kBandTiles, down - band_top);
    const int tile = in_band / height, owner = all.owner(tile);
    return {int(band_top + in_band % height) * kTileRows, owner, (tile - all.first_tiles[owner]) * kPairs};
  }

  static DEVICE u32 index(u32 turn) { return turn * gridDim.x + blockIdx.x; }
};

// Starts the products of one stage. The first of a tile replace the sums.
DEVICE void start_step(Sums& sums, Cursor at, bool is_first) {
  const auto inputs = summed_along_rows(at.inputs(), 0);
  wgmma_fence(sums);
#pragma unroll
  for (int slice = 0; slice < kPanelColumns / 16; ++slice) {
#pragma unroll
    for (int down = 0; down < kProductsDown; ++down) {
      const auto a = inputs.after(down * kProductRows * kPanelRowBytes + 32 * slice);
      wgmma(Half{}, sums[down], a, inputs.after(kInputBytes + 32 * slice), slice > 0 || !is_first);
    }
  }
  wgmma_commit();
}

// Multiplies a whole tile, always with the next step started before the last is waited for. The other consumer may
// start as soon as this one's last step has.
DEVICE void multiply_tile(Sums& sums, Ring& ring, Cursor at, int steps, TransferBarrier& next_turn) {
  ring.await_full(at);
  start_step(sums, at, true);
#pragma unroll 1
  for (int step = 1; step < steps; ++step) {
    const u32 last_stage = at.stage;
    at.advance();
    ring.await_full(at);
    start_step(sums, at, false);
    wgmma_wait<1>();
    ring.release(last_stage);
  }
  if (lane_index() == 0) next_turn.arrive();
  wgmma_wait<0>(sums);
  ring.release(at.stage);
}

// Puts this warp's sums of one product and one pair of runs into its slab.
DEVICE void fill_slab(float* slab, const Floats<4>* sums, const Projections& all, Job job, int pair) {
  const int row = lane_index() / 4, column = lane_index() % 4 * 2;
#pragma unroll
  for (int i = 0; i < kSlabColumns / 8; ++i) {
    const Run run = job.run(all, 2 * pair + 8 * i / kTiledRunOutputs);
    Floats<4> four = sums[i];
    Piece::finish(all.parts[run.part].weights, run.first_output + 8 * i % kTiledRunOutputs + column, four);
    float* const to = slab + row * kSlabPitch + 8 * i + column;
    *reinterpret_cast<Floats<2>*>(to) = {four[0], four[1]};
    *reinterpret_cast<Floats<2>*>(to + 8 * kSlabPitch) = {four[2], four[3]};
  }
}

// Each warp finishes its own rows, a slab at a time. The loop stays rolled, so that the epilogue's code is there only
// once. Registers cannot be indexed, so the sums that are left move to the front instead.
DEVICE void finish_tile(const Sums& sums, const Projections& all, Job job, int live_rows) {
  constexpr int kSlabs = kProductsDown * kPairs, kFoursInSlab = kSlabColumns / 8, kFoursAcross = kTileOutputs / 8;
  float* const slabs = reinterpret_cast<float*>(aligned_shared_memory() + kStages * kStageBytes);
  float* const slab = slabs + (warp_index() - kWarpsInGroup) * kSlabRows * kSlabPitch;
  Floats<4> left[kSlabs * kFoursInSlab];
#pragma unroll
  for (int i = 0; i < kSlabs * kFoursInSlab; ++i) left[i] = sums[i / kFoursAcross][i % kFoursAcross];
#pragma unroll 1
  for (int index = 0; index < kSlabs; ++index) {
    const int first_row = job.first_row + index / kPairs * kProductRows + warp_index() % kWarpsInGroup * kSlabRows;
    if (first_row >= live_rows) break;
    fill_slab(slab, left, all, job, index % kPairs);
#pragma unroll
    for (int i = 0; i < (kSlabs - 1) * kFoursInSlab; ++i) left[i] = left[i + kFoursInSlab];
    __syncwarp();
    finish_rows(all, job.owner, job.first_pair + index % kPairs, 1, slab, kSlabPitch, first_row,
                min(live_rows - first_row, kSlabRows));
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    wgmma_matmul(const __grid_constant__ Maps maps, const __grid_constant__ Projections all, int inputs, Rows rows,
                 int tiles_across) {
  __shared__ Ring ring;
  // A consumer waits here for the other to have taken all its stages. Before that, it could not tell the ring's laps
  // apart, since an mbarrier shows only the parity of its phase.
  __shared__ TransferBarrier turns[kConsumers];
  if (threadIdx.x < kStages) ring.initialize(threadIdx.x);
  if (threadIdx.x < kConsumers) turns[threadIdx.x].initialize(kWarpsInGroup);
  __syncthreads();
  await_previous_kernel();
  // The shuffle lets the compiler see that the lanes agree, so that it keeps the loops in uniform registers.
  const int live_rows = __shfl_sync(kWholeWarp, rows.live(), 0);
  const int steps = ceil_div(inputs, kPanelColumns), group = warpgroup_index();
  const Jobs jobs = {u32(ceil_div(live_rows, kTileRows)), u32(tiles_across)};

  if (group == 0) {
    release_registers<kProducerRegisters>();
    if (kBits == 16 && threadIdx.x > 0) return;
    Cursor at = {};
#pragma unroll 1
    for (u32 turn = 0; jobs.has(turn); ++turn) produce(ring, at, maps, all, jobs.at(all, turn), steps);
  } else {
    acquire_registers<kConsumerRegisters>();
#pragma unroll 1
    for (u32 turn = group - 1; jobs.has(turn); turn += kConsumers) {
      if (turn > 0) turns[turn % kConsumers].await((turn - 1) / kConsumers);
      Sums sums;
      multiply_tile(sums, ring, Cursor::at(turn * steps), steps, turns[(turn + 1) % kConsumers]);
      finish_tile(sums, all, jobs.at(all, turn), live_rows);
    }
  }
}
