// Linear for up to 16 rows, where reading the weights is all the cost.
//
// A block takes 8 outputs, and its warps share out the columns. Weights go from 16-byte loads straight into the tensor
// cores, never through shared memory: a sum may take its terms in any order, so each lane just pairs the weights that
// it loaded with the inputs of the same columns.
#include "projection.cuh"
#include "tensor_core.cuh"

constexpr int kMaxWarps = 8;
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

extern "C" __global__ void __launch_bounds__(32 * kMaxWarps, RAGGED ? 2 : 3)
    matvec(const __grid_constant__ Projections all, Matrix x, int inputs, Rows rows) {
  const int owner = all.owner(blockIdx.x), warps = blockDim.x / 32, group = lane_index() / 4;
  const Projection& part = all.parts[owner];
  const Weights weights = part.weights;
  const int first_output = (blockIdx.x - all.first_tiles[owner]) * 8;

  Batch current = load_batch(weights, first_output + group, warp_index());
  Batch next = load_batch(weights, first_output + group, warp_index() + warps);
  await_previous_kernel();

  // Padding rows are multiplied too, since that is free and the live count is then not waited for.
  const int live_rows = rows.live();
  const u16* upper_row = static_cast<const u16*>(x.data) + size_t(group) * x.pitch;
  const u16* lower_row = upper_row + size_t(8) * x.pitch;
  const int upper_width = group < rows.count ? inputs : 0, lower_width = group + 8 < rows.count ? inputs : 0;

  Floats<4> sums = {};
  for (int index = warp_index(); index * kBatchBytes < weights.row_bytes; index += warps) {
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
        const Chunk upper = load_inputs(upper_row, column, upper_width);
        const Chunk lower = load_inputs(lower_row, column, lower_width);
        multiply_add(Half{}, sums, {upper[0], lower[0], upper[1], lower[1]}, pair(4 * eight), pair(4 * eight + 1));
        multiply_add(Half{}, sums, {upper[2], lower[2], upper[3], lower[3]}, pair(4 * eight + 2), pair(4 * eight + 3));
      }
    }
    current = next;
    next = load_batch(weights, first_output + group, index + 2 * warps);
  }

  __shared__ Floats<4> of_thread[32 * kMaxWarps];
  of_thread[threadIdx.x] = sums;
  __syncthreads();
  if (warp_index() > 0) return;
  for (int warp = 1; warp < warps; ++warp) {
    const Floats<4> other = of_thread[32 * warp + lane_index()];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += other[i];
  }
  part.store(sums, group, first_output + lane_index() % 4 * 2, live_rows);
}
