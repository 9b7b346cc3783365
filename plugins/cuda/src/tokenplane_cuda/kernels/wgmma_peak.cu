// The loop of peaks.cu that reaches the tensor cores' limit, on wgmma. On Hopper, mma.sync falls well short of that.
#include "wgmma.cuh"

constexpr int kColumns = 256;

// Each warpgroup does one product of 64 x 256 x 16 a round. The total is that of `multiply_in_registers`.
extern "C" __global__ void __launch_bounds__(256) multiply_in_warpgroups(int rounds, float* total) {
  await_previous_kernel();
  constexpr u32 kOne = Bfloat16::kOne;
  const Chunk ones = {kOne, kOne, kOne, kOne};
  char* const panel = aligned_shared_memory();
  for (int i = threadIdx.x; i < kColumns * kPanelRowBytes / 16; i += blockDim.x)
    reinterpret_cast<Chunk*>(panel)[i] = ones;
  fence_before_tma();
  __syncthreads();

  Floats<4> sums[kColumns / 8];
#pragma unroll
  for (int i = 0; i < kColumns / 8; ++i) sums[i] = {float(i)};
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    wgmma_fence(sums);
    wgmma(Bfloat16{}, sums, summed_along_rows(panel, 0), summed_along_rows(panel, 1));
    wgmma_commit();
    wgmma_wait<1>();
  }
  wgmma_wait<0>(sums);
  float of_thread = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) of_thread += sums[i][0];
  if (blockIdx.x == 0 && threadIdx.x == 0) *total = of_thread;
}
