// The product of up to 16 rows with 8 rows of weights, where reading the weights is all the cost.
//
// Several warps share out the columns. Weights go from 16-byte loads straight into the tensor cores, never through
// shared memory: a sum may take its terms in any order, so each lane just pairs the weights that it loaded with the
// inputs of the same columns.
#pragma once

#include "tensor_core.cuh"
#include "weights.cuh"

using Half = HALF;
constexpr int kBits = WEIGHT_BITS;
constexpr int kMaxWarps = 8;
// Three blocks leave a thread 80 registers. With a ragged width, and from sm_100, the kernels would then spill.
constexpr int kBlocksPerMultiprocessor = RAGGED || __CUDA_ARCH__ >= 1000 ? 2 : 3;
constexpr int kLoads = kBits == 16 ? 4 : 2;  // Of one lane in a batch. Two batches are in flight.
constexpr int kWeightsPerLoad = 128 / kBits;
constexpr int kBatchBytes = kLoads * 64;  // Of one row, which 4 lanes share.

struct Batch {
  Chunk words[kLoads];
  float scales[kLoads];
};

// Which 16 bytes of its row a lane loads.
DEVICE int chunk_of(int batch, int load) { return (batch * kLoads + load) * 4 + lane_index() % 4; }

DEVICE Batch load_batch(const Weights& weights, int row, int index) {
  Batch batch = {};
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    const int chunk = chunk_of(index, load);
    if (row < weights.rows && chunk * 16 < weights.row_bytes) {
      Chunk& words = batch.words[load];
      // Not .nc, which would let the assembler move these loads below the wait for the previous kernel.
      asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "l"(weights.data + size_t(row) * weights.row_bytes + chunk * 16));
    }
    if (kBits < 16) batch.scales[load] = weights.scale(row, chunk * kWeightsPerLoad);
  }
  return batch;
}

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
struct ThinProduct {
  const Weights weights;
  const int output, warp, warps;
  Batch current, next;

  // Starts to load the weights.
  DEVICE ThinProduct(const Weights& weights, int first_output, int warp, int warps)
      : weights(weights), output(first_output + lane_index() / 4), warp(warp), warps(warps) {
    current = load_batch(weights, output, warp);
    next = load_batch(weights, output, warp + warps);
  }

  // A lane gives rows g and g + 8 of the inputs, and gets its sums of a tensor-core result.
  DEVICE Floats<4> multiply(InputRow upper_row, InputRow lower_row) {
    Floats<4> sums = {};
    for (int index = warp; index * kBatchBytes < weights.row_bytes; index += warps) {
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        constexpr int kPairsPerWord = 16 / kBits;
        const auto pair = [&](int at) {
          return weight_pair<Half, kBits>(current.words[load][at / kPairsPerWord], at % kPairsPerWord,
                                          current.scales[load]);
        };
#pragma unroll
        for (int eight = 0; eight < kWeightsPerLoad / 8; ++eight) {
          const int column = chunk_of(index, load) * kWeightsPerLoad + 8 * eight;
          const Chunk upper = load_inputs(upper_row.data, column, upper_row.width);
          const Chunk lower = load_inputs(lower_row.data, column, lower_row.width);
          multiply_add(Half{}, sums, {upper[0], lower[0], upper[1], lower[1]}, pair(4 * eight), pair(4 * eight + 1));
          multiply_add(Half{}, sums, {upper[2], lower[2], upper[3], lower[3]}, pair(4 * eight + 2),
                       pair(4 * eight + 3));
        }
      }
      current = next;
      next = load_batch(weights, output, index + 2 * warps);
    }
    return sums;
  }
};
