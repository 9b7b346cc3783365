// The grouped product for tiles of up to TILE pairs. A block takes TILE outputs of one tile. With a gate it takes half
// as many, and the second half of its weights are the gate's. cp.async feeds it, since TMA cannot gather the rows.
#include "grouped.cuh"
#include "tiled_product.cuh"

constexpr int kResultPitch = kTile + 8;  // So that a warp's stores fall in different banks.

extern "C" __global__ void __launch_bounds__(kThreads, kBits == 16 ? 2 : 1)
    grouped_matmul(const __grid_constant__ Grouped grouped) {
  await_previous_kernel();
  const Tile tile = grouped.own_tile(kTile);
  if (tile.count <= 0) return;
  __shared__ int pairs[kTile], input_rows[kTile];
  if (threadIdx.x < kTile) {
    const int pair = grouped.pair(tile, threadIdx.x);
    pairs[threadIdx.x] = pair;
    input_rows[threadIdx.x] = grouped.input_row(pair);
  }
  __syncthreads();

  const int outputs = grouped.is_gated() ? kTile / 2 : kTile, first_output = outputs * grouped.output_part();
  const auto weight_source = [&](int row) {
    return WeightRow{grouped.weights(row >= outputs, tile), first_output + (row < outputs ? row : row - outputs)};
  };
  const CopyFeed feed(
      [&](int row) { return RowSource::of(grouped.x, input_rows[row], row < tile.count ? grouped.inputs : 0); },
      weight_source);
  Sums sums = {};
  multiply_tile(sums, feed, grouped.inputs, tile.count, weight_source);

  // A gate is in another warp than its product, so the sums go through shared memory, in the place of the stages.
  float* const results = reinterpret_cast<float*>(aligned_shared_memory());
  const auto result = [&](int row, int column) { return results + row * kResultPitch + column; };
  __syncthreads();
  visit_sums(sums, [&](const Floats<4>& four, int row, int column) {
    *reinterpret_cast<Floats<2>*>(result(row, column)) = {four[0], four[1]};
    *reinterpret_cast<Floats<2>*>(result(row + 8, column)) = {four[2], four[3]};
  });
  __syncthreads();

  const int threads_per_row = outputs / 8, column = threadIdx.x % threads_per_row * 8;
#pragma unroll 1
  for (int row = threadIdx.x / threads_per_row; row < tile.count; row += kThreads / threads_per_row) {
    const Floats<8>* own = reinterpret_cast<Floats<8>*>(result(row, column));
    grouped.finish(tile, pairs[row], first_output + column, *own, grouped.is_gated() ? own[kTile / 16] : Floats<8>{});
  }
}
