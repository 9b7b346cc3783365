// The product of up to 16 rows with 8 rows of weights, where reading the weights is all the cost.
//
// Several warps share out the columns. Weights go from 16-byte loads straight into the tensor cores, never through
// shared memory: a sum may take its terms in any order, so each lane just pairs the weights that it loaded with the
// inputs of the same columns.
#pragma once

#include "tensor_core.cuh"
#include "weights.cuh"

constexpr int kMaxWarps = 8;
// Three blocks leave a thread 80 registers. With a ragged width or a general format, and from sm_100, the kernels would
// then spill.
constexpr int kBlocksPerMultiprocessor = RAGGED || kIsGeneral || __CUDA_ARCH__ >= 1000 ? 2 : 3;
// The pieces of one lane in a batch. Two batches are in flight, and four large pieces would spill.
constexpr int kUsualLoads = kBits == 16 ? 4 : kIsGeneral && sizeof(Piece) > 28 ? 1 : 2;

// Eight inputs from `column`, with zeros from `width` on.
DEVICE Chunk load_inputs(const u16* row, int column, int width) {
  Chunk inputs = {};
  if (column < width) inputs = *reinterpret_cast<const Chunk*>(row + column);
#if RAGGED  // The width is no multiple of 8, and the row's padding may hold NaN.
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const int left = width - column - 2 * pair;
    inputs[pair] &= left > 1 ? 0xffffffff : left == 1 ? 0xffff : 0;
  }
#endif
  return inputs;
}

struct InputRow {
  const u16* data;
  int width;  // 0 for a row that is not there.
};

// The share of warp number `warp` among `warps`.
template <int kLoads = kUsualLoads>
struct ThinProduct {
  static constexpr int kBatchPieces = 4 * kLoads;  // Of one row, which 4 lanes share.

  struct Batch {
    Piece pieces[kLoads];
  };

  const Weights weights;
  const int output, warp, warps;
  Batch current, next;
  float factor;

  // Starts to load the weights. Lanes 4g to 4g + 3 name the row of weights that gives column g of the result.
  DEVICE ThinProduct(const Weights& weights, int output, int warp, int warps)
      : weights(weights), output(output), warp(warp), warps(warps) {
    current = load_batch(warp);
    next = load_batch(warp + warps);
    factor = Piece::row_factor(weights, output);
  }

  // Which piece of its row a lane loads.
  static DEVICE int piece_of(int batch, int load) { return (batch * kLoads + load) * 4 + lane_index() % 4; }

  DEVICE Batch load_batch(int index) const {
    Batch batch;
#pragma unroll
    for (int load = 0; load < kLoads; ++load) batch.pieces[load] = Piece::load(weights, output, piece_of(index, load));
    return batch;
  }

  // A lane gives rows g and g + 8 of the inputs, and gets its sums of a tensor-core result, before `Piece::finish`.
  DEVICE Floats<4> multiply(InputRow upper_row, InputRow lower_row) {
    Floats<4> sums = {};
    for (int index = warp; Piece::is_in_a_row(weights, index * kBatchPieces); index += warps) {
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
#pragma unroll
        for (int eight = 0; eight < Piece::kColumns / 8; ++eight) {
          const int column = piece_of(index, load) * Piece::kColumns + 8 * eight;
          const Chunk upper = load_inputs(upper_row.data, column, upper_row.width);
          const Chunk lower = load_inputs(lower_row.data, column, lower_row.width);
          const Chunk pairs = current.pieces[load].pairs(eight, factor);
          multiply_add(Half{}, sums, {upper[0], lower[0], upper[1], lower[1]}, pairs[0], pairs[1]);
          multiply_add(Half{}, sums, {upper[2], lower[2], upper[3], lower[3]}, pairs[2], pairs[3]);
        }
      }
      current = next;
      next = load_batch(index + 2 * warps);
    }
    return sums;
  }
};
