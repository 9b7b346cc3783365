// The grouped product for tiles of up to TILE pairs. A block takes TILE outputs of one tile. With a gate it takes half
// as many, and the second half of its weights are the gate's. cp.async feeds it, since TMA cannot gather the rows.
#include "grouped.cuh"
#include "tiled_product.cuh"

constexpr int kTile = kTileRows;
static_assert(kTileOutputs == kTile);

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
  multiply_tile(sums, feed, {0, ceil_div(grouped.inputs, kDepth)}, tile.count, weight_source);

  // A gate is in another warp than its product, so the sums go through shared memory.
  const float* const results = share_sums(sums);

  const int threads_per_row = outputs / 8, column = threadIdx.x % threads_per_row * 8;
#pragma unroll 1
  for (int row = threadIdx.x / threads_per_row; row < tile.count; row += kThreads / threads_per_row) {
    const Floats<8>* own = reinterpret_cast<const Floats<8>*>(results + row * kResultPitch + column);
    grouped.finish(tile, pairs[row], first_output + column, *own, grouped.is_gated() ? own[kTile / 16] : Floats<8>{});
  }
}
