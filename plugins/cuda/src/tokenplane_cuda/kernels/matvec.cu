// Linear for up to 16 rows. A block takes 8 outputs, and loads its first weights while the previous kernel finishes.
#include "projection.cuh"
#include "thin_product.cuh"

extern "C" __global__ void __launch_bounds__(32 * kMaxWarps, kBlocksPerMultiprocessor)
    matvec(const __grid_constant__ Projections all, Matrix x, int inputs, Rows rows) {
  const int owner = all.owner(blockIdx.x), warps = blockDim.x / 32, group = lane_index() / 4;
  const Projection& part = all.parts[owner];
  const int first_output = (blockIdx.x - all.first_tiles[owner]) * 8;
  ThinProduct<> product(part.weights, first_output, warp_index(), warps);
  await_previous_kernel();

  // Padding rows are multiplied too, since that is free and the live count is then not waited for.
  const int live_rows = rows.live();
  const auto input_row = [&](int row) {
    return InputRow{static_cast<const u16*>(x.data) + size_t(row) * x.pitch, row < rows.count ? inputs : 0};
  };
  __shared__ Floats<4> of_thread[32 * kMaxWarps];
  of_thread[threadIdx.x] = product.multiply(input_row(group), input_row(group + 8));
  __syncthreads();
  if (warp_index() > 0) return;
  part.store(sum_of_warps(of_thread, warps), group, first_output + lane_index() % 4 * 2, live_rows);
}
