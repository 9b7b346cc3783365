// The grouped product for tiles of up to 16 pairs. A block takes 8 outputs of one tile.
// With a gate, the second half of its warps take the gate's matrix.
#include "grouped.cuh"
#include "thin_product.cuh"

// Two pieces of a general format would spill from sm_100, and so would two large ones before sm_90.
constexpr bool kTwoWouldSpill = __CUDA_ARCH__ >= 1000 || (__CUDA_ARCH__ < 900 && sizeof(Piece) > 24);
constexpr int kLoads = kIsGeneral && kTwoWouldSpill ? 1 : kUsualLoads;

extern "C" __global__ void __launch_bounds__(32 * kMaxWarps, kBlocksPerMultiprocessor)
    grouped_matvec(const __grid_constant__ Grouped grouped) {
  await_previous_kernel();  // Only then is it known which weights to load.
  const Tile tile = grouped.own_tile(16);
  if (tile.count <= 0) return;
  const int warps = blockDim.x / (grouped.is_gated() ? 64 : 32), stack = warp_index() >= warps;
  const int first_output = 8 * grouped.output_part(), group = lane_index() / 4;
  ThinProduct<kLoads> product(grouped.weights(stack, tile), first_output + group, warp_index() - stack * warps, warps);

  const auto input = [&](int index) {
    const int row = grouped.input_row(grouped.pair(tile, index));
    return InputRow{static_cast<const u16*>(grouped.x.data) + size_t(max(row, 0)) * grouped.x.pitch,
                    row < 0 ? 0 : grouped.inputs};
  };
  __shared__ Floats<4> of_thread[32 * kMaxWarps];
  of_thread[threadIdx.x] = product.multiply(input(group), input(group + 8));
  __syncthreads();
  if (warp_index() > 0) return;

  Floats<4> sums = sum_of_warps(of_thread, warps);
  Floats<4> gates = grouped.is_gated() ? sum_of_warps(of_thread + 32 * warps, warps) : Floats<4>{};
  const int column = first_output + lane_index() % 4 * 2;
  Piece::finish(grouped.weights(0, tile), column, sums);
  if (grouped.is_gated()) Piece::finish(grouped.weights(1, tile), column, gates);
  grouped.finish<2>(tile, grouped.pair(tile, group), column, {sums[0], sums[1]}, {gates[0], gates[1]});
  grouped.finish<2>(tile, grouped.pair(tile, group + 8), column, {sums[2], sums[3]}, {gates[2], gates[3]});
}
