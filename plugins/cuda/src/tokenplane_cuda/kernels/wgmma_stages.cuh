// The ring of stages through which a producer warpgroup feeds the consumers of the wgmma product, and how it fills
// them. A stage holds 64 inputs of a tile's rows, and then those of its weights, in 16 bits whatever their format.
#pragma once

#include "epilogue.cuh"
#include "wgmma.cuh"

constexpr int kTileRows = TILE, kTileOutputs = 128, kStages = STAGES;
constexpr int kPairs = kTileOutputs / (2 * kTiledRunOutputs);
constexpr int kInputBytes = kTileRows * kPanelRowBytes, kStageBytes = kInputBytes + kTileOutputs * kPanelRowBytes;
constexpr int kWarpsInGroup = kWarpgroupThreads / 32;

struct Maps {
  TensorMap x;
  TensorMap weights[3];  // Read only for 16-bit weights.
};

// One tile of the output.
struct Job {
  int first_row, owner, first_pair;

  // Its runs of weights are low, high, low, high.
  DEVICE Run run(const Projections& all, int index) const {
    return all.run<kTiledRunOutputs>(owner, first_pair + index / 2, index % 2);
  }
};

// A place in the ring. Producer and consumers count the same steps, through all of a block's jobs.
struct Cursor {
  u32 stage, lap;

  static DEVICE Cursor at(u32 step) { return {step % kStages, step / kStages}; }

  DEVICE void advance() {
    if (++stage < kStages) return;
    stage = 0;
    ++lap;
  }

  DEVICE char* inputs() const { return aligned_shared_memory() + stage * kStageBytes; }
  DEVICE char* weights() const { return inputs() + kInputBytes; }
};

struct Ring {
  TransferBarrier full[kStages], empty[kStages];

  // A stage is filled by one thread's copies and, for a quantised format, by the warps that decode. It is emptied by
  // the warps of one consumer.
  DEVICE void initialize(int stage) {
    full[stage].initialize(kBits == 16 ? 1 : 1 + kWarpsInGroup);
    empty[stage].initialize(kWarpsInGroup);
  }

  // On the first lap this asks for the phase before the barrier's first, which counts as ended.
  DEVICE void await_empty(Cursor at) { empty[at.stage].await(at.lap + 1); }
  DEVICE void await_full(Cursor at) { full[at.stage].await(at.lap); }

  // Each warp of a consumer calls it, once its wgmma of that stage are done.
  DEVICE void release(u32 stage) {
    if (lane_index() == 0) empty[stage].arrive();
  }
};

#if WEIGHT_BITS == 16
// One thread starts all the copies.
DEVICE void produce(Ring& ring, Cursor& at, const Maps& maps, const Projections& all, Job job, int steps) {
  Run runs[2 * kPairs];
#pragma unroll
  for (int i = 0; i < 2 * kPairs; ++i) runs[i] = job.run(all, i);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, at.advance()) {
    ring.await_empty(at);
    TransferBarrier& full = ring.full[at.stage];
    full.expect(kStageBytes);
    load_tile(at.inputs(), maps.x, step * kPanelColumns, job.first_row, full);
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      char* const to = at.weights() + i * kTiledRunOutputs * kPanelRowBytes;
      load_tile(to, maps.weights[runs[i].part], step * kPanelRowBytes, runs[i].first_output, full);
    }
  }
}
#else
// One thread's share of a tile's quantised weights. Neighbouring threads take the pieces of one row's step, and the
// warpgroup passes over the tile's rows as many times.
struct WeightShare {
  static constexpr int kPasses = kPanelColumns / Piece::kColumns, kRowsInPass = kTileOutputs / kPasses;
  using Pieces = Piece[kPasses];

  const Projections& all;
  int parts[kPasses], rows[kPasses];
  float factors[kPasses];

  static DEVICE int tile_row(int pass) { return pass * kRowsInPass + threadIdx.x / kPasses; }

  DEVICE WeightShare(const Projections& all, Job job) : all(all) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Run run = job.run(all, tile_row(pass) / kTiledRunOutputs);
      parts[pass] = run.part;
      rows[pass] = run.first_output + tile_row(pass) % kTiledRunOutputs;
      factors[pass] = Piece::row_factor(all.parts[run.part].weights, rows[pass]);
    }
  }

  DEVICE void load(Pieces& pieces, int step) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      pieces[pass] = Piece::load(all.parts[parts[pass]].weights, rows[pass], step * kPasses + threadIdx.x % kPasses);
    }
  }

  DEVICE void decode(const Pieces& pieces, char* panel) const {
    constexpr int kChunks = Piece::kColumns / 8;
#pragma unroll
    for (int i = 0; i < kPasses * kChunks; ++i) {
      const int pass = i / kChunks, eight = i % kChunks;
      const u32 place = swizzled<kPanelRowBytes>(tile_row(pass), threadIdx.x % kPasses * kChunks + eight);
      *reinterpret_cast<Chunk*>(panel + place) = pieces[pass].pairs(eight, factors[pass]);
    }
  }
};

// One thread starts the copies of the inputs. All decode weights, which they have loaded two steps before.
DEVICE void produce(Ring& ring, Cursor& at, const Maps& maps, const Projections& all, Job job, int steps) {
  constexpr int kStepsAhead = 2;
  const WeightShare share(all, job);
  WeightShare::Pieces pieces[kStepsAhead];
#pragma unroll
  for (int step = 0; step < kStepsAhead; ++step) share.load(pieces[step], step);
#pragma unroll 1
  for (int first = 0; first < steps; first += kStepsAhead) {
#pragma unroll
    for (int ahead = 0; ahead < kStepsAhead; ++ahead) {
      const int step = first + ahead;
      if (step == steps) break;
      ring.await_empty(at);
      TransferBarrier& full = ring.full[at.stage];
      if (threadIdx.x == 0) {
        full.expect(kInputBytes);
        load_tile(at.inputs(), maps.x, step * kPanelColumns, job.first_row, full);
      }
      share.decode(pieces[ahead], at.weights());
      fence_before_tma();
      __syncwarp();
      if (lane_index() == 0) full.arrive();
      share.load(pieces[ahead], step + kStepsAhead);
      at.advance();
    }
  }
}
#endif
