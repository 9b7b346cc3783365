// The shape of the tiled product, and the two ways in which its weights reach the tensor cores.
#pragma once

#include "tensor_core.cuh"
#include "weights.cuh"

constexpr int kTileRows = TILE, kTileOutputs = TILE_OUTPUTS, kStages = STAGES, kDepth = 64;
constexpr int kWarpsAcross = kTileOutputs == 128 ? 4 : 2, kThreads = 2 * kWarpsAcross * 32;
constexpr int kSumsDown = kTileRows / 2 / 16, kSumsAcross = kTileOutputs / kWarpsAcross / 8;  // Of 16 x 8, in one warp.
constexpr int kInputRowBytes = 2 * kDepth, kWeightRowBytes = kIsGeneral ? 0 : kDepth * kBits / 8;  // In a stage.
constexpr int kInputBytes = kTileRows * kInputRowBytes, kStageBytes = kInputBytes + kTileOutputs * kWeightRowBytes;

using Sums = Floats<4>[kSumsDown][kSumsAcross];

// Where this warp's sums start in the tile.
DEVICE int warp_row() { return warp_index() / kWarpsAcross * 16 * kSumsDown; }
DEVICE int warp_output() { return warp_index() % kWarpsAcross * 8 * kSumsAcross; }

struct WeightRow {
  Weights weights;
  int row;
};

// A warp's B operands: the tile's rows from `output`, and the 16 columns from 16 * `slice`.
using Operands = Vector<u32, 2>[kSumsAcross];

// From a swizzled tile of 16-bit weights.
DEVICE void load_half_operands(Operands& b, const char* tile, int output, int slice) {
#pragma unroll
  for (int across = 0; across < kSumsAcross; across += 2) {
    const Chunk both = load_b<kInputRowBytes>(tile, output + 8 * across, slice);
    b[across] = {both[0], both[1]};
    b[across + 1] = {both[2], both[3]};
  }
}

#ifdef SCALE_TYPE
// A general format has too many terms for each warp to load those of all its rows. So a thread loads one piece for each
// step, and decodes it into a tile of 16-bit weights. Two such tiles follow the stages, and take turns.
struct TileWeights {
  static constexpr int kPiecesPerStep = kDepth / Piece::kColumns;
  // A smaller tile has shorter steps, so it loads further ahead.
  static constexpr int kStepsAhead = 128 / (kTileRows < kTileOutputs ? kTileRows : kTileOutputs);

  const WeightRow own;
  const int first_step;
  float factor = 1;
  Piece pieces[kStepsAhead];

  static DEVICE int own_row() { return threadIdx.x / kPiecesPerStep; }
  static DEVICE bool has_a_row() { return kThreads <= kTileOutputs * kPiecesPerStep || own_row() < kTileOutputs; }
  static DEVICE char* tile(int step) {
    return aligned_shared_memory() + kStages * kStageBytes + step % 2 * kTileOutputs * kInputRowBytes;
  }

  DEVICE TileWeights(const WeightRow& own, int first_step) : own(own), first_step(first_step), pieces{} {
    if (!has_a_row()) return;  // Then `own` may be of a matrix that is left out.
    factor = Piece::row_factor(own.weights, own.row);
#pragma unroll
    for (int step = 0; step < kStepsAhead; ++step) pieces[step] = load(step);
  }

  DEVICE Piece load(int step) const {
    return Piece::load(own.weights, own.row, (first_step + step) * kPiecesPerStep + threadIdx.x % kPiecesPerStep);
  }

  // Comes before the step's barrier. `turn` is the step modulo `kStepsAhead`, as a constant.
  DEVICE void prepare(int step, int turn) {
    if (!has_a_row()) return;
    constexpr int kChunks = Piece::kColumns / 8;
#pragma unroll
    for (int eight = 0; eight < kChunks; ++eight) {
      const u32 place = swizzled<kInputRowBytes>(own_row(), threadIdx.x % kPiecesPerStep * kChunks + eight);
      *reinterpret_cast<Chunk*>(tile(step) + place) = pieces[turn].pairs(eight, factor);
    }
    pieces[turn] = load(step + kStepsAhead);
  }

  DEVICE void load_operands(Operands& b, const char*, int step, int output, int slice) const {
    load_half_operands(b, tile(step), output, slice);
  }
};
#else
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

// Simple weights come through the stages as they are stored, and each warp dequantises its own.
struct TileWeights {
  static constexpr int kStepsAhead = 1;  // Of the scales.

  const WeightRow first;  // Of this warp.
  const int first_step;
  Scales scales, next_scales;

  static DEVICE int own_row() { return warp_output(); }

  DEVICE TileWeights(const WeightRow& first, int first_step) : first(first), first_step(first_step) {
    next_scales.load(first.weights, first.row, first_step);
  }

  DEVICE void prepare(int step, int) {
    scales = next_scales;
    next_scales.load(first.weights, first.row, first_step + step + 1);
  }

  DEVICE void load_operands(Operands& b, const char* stage, int, int output, int slice) const {
    if constexpr (kBits == 16) {
      load_half_operands(b, stage + kInputBytes, output, slice);
    } else {
#pragma unroll
      for (int across = 0; across < kSumsAcross; ++across) {
        b[across] = dequantize(stage + kInputBytes, output + 8 * across, slice, scales.of[across][slice / 2]);
      }
    }
  }
};
#endif
