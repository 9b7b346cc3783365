// Loops that reach the card's limits, for benchmarks. They store a result, so that they are not compiled away.
#include "tensor_core.cuh"

// `count` is a multiple of four times the threads.
extern "C" __global__ void read_memory(const Chunk* data, int count, u32* sink) {
  await_previous_kernel();
  const int threads = gridDim.x * blockDim.x;
  u32 folded = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += 4 * threads) {
#pragma unroll
    for (int load = 0; load < 4; ++load) {
      const Chunk chunk = data[i + load * threads];
      folded ^= chunk[0] ^ chunk[1] ^ chunk[2] ^ chunk[3];
    }
  }
  if (folded == 1) *sink = folded;
}

// Each warp does 8 independent products a round.
extern "C" __global__ void multiply_in_registers(int rounds, float* total) {
  await_previous_kernel();
  constexpr u32 kOne = Bfloat16::kOne;
  Floats<4> sums[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = {float(i)};
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int i = 0; i < 8; ++i) multiply_add(Bfloat16{}, sums[i], {kOne, kOne, kOne, kOne}, kOne, kOne);
  }
  float of_thread = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) of_thread += sums[i][0];
  if (blockIdx.x == 0 && threadIdx.x == 0) *total = of_thread;
}
