// How threads, blocks and consecutive kernels work together.
#pragma once

#include "numbers.cuh"

constexpr u32 kWholeWarp = 0xffffffff;

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_index() { return threadIdx.x / 32; }

// From sm_90 a kernel may start while the one before it still runs. Every thread must call this before it returns or
// touches anything but a weight. It then lets the next kernel start, so at most two overlap.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The rows of a row-by-row kernel.
struct Rows {
  const int* live_count;  // Null if all are live.
  int count;

  DEVICE int live() const { return live_count ? *live_count : count; }
};

struct Sum {
  DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Largest {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  DEVICE u64 operator()(u64 a, u64 b) const { return a > b ? a : b; }
};

// Over each run of `kLanes` lanes. All of them get the result.
template <int kLanes, typename T, typename Combine>
DEVICE T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
}

template <typename T, typename Combine>
DEVICE T reduce_block(T value, T neutral, Combine combine) {
  __shared__ T of_warp[32];
  value = reduce_lanes<32>(value, combine);
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  value = lane_index() < blockDim.x / 32 ? of_warp[lane_index()] : neutral;
  __syncthreads();
  return reduce_lanes<32>(value, combine);
}

// Moves a value that all the block's threads have to shared memory, which frees its registers. One for each type.
template <typename T>
DEVICE const T& keep_in_shared_memory(const T& value) {
  __shared__ T kept;
  if (threadIdx.x == 0) kept = value;
  __syncthreads();
  return kept;
}

struct Scan {
  u64 before, total;  // The sums of the earlier threads' values, and of all.
};

template <int kThreads>
DEVICE Scan scan_block(u64 value) {
  Scan in_warp = {0, value};
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const u64 other = __shfl_xor_sync(kWholeWarp, in_warp.total, step);
    if (lane_index() & step) in_warp.before += other;
    in_warp.total += other;
  }
  __shared__ u64 of_warp[kThreads / 32];
  if (lane_index() == 0) of_warp[warp_index()] = in_warp.total;
  __syncthreads();
  Scan scan = {in_warp.before, 0};
#pragma unroll
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    if (warp < warp_index()) scan.before += of_warp[warp];
    scan.total += of_warp[warp];
  }
  __syncthreads();
  return scan;
}

// This lane's sum over `warps` warps, in their order. `of_thread` is in shared memory, with a value for each thread.
DEVICE Floats<4> sum_of_warps(const Floats<4>* of_thread, int warps) {
  Floats<4> sums = of_thread[lane_index()];
  for (int warp = 1; warp < warps; ++warp) {
    const Floats<4> other = of_thread[32 * warp + lane_index()];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += other[i];
  }
  return sums;
}

// Where the blocks that split one job leave their parts. Every counter is 0 between kernels.
struct Workspace {
  void* parts;
  u32* counters;

  // For one thread of each of the job's blocks. True in the last.
  DEVICE bool count_block(int job, int blocks) const { return atomicInc(counters + job, blocks - 1) == blocks - 1; }

  // True in the last of the job's blocks to get here, which may then read all their parts with `__ldcg`.
  DEVICE bool finishes(int job, int blocks) const {
    __threadfence();
    __syncthreads();
    const bool last = threadIdx.x == 0 && count_block(job, blocks);
    __threadfence();
    return __syncthreads_count(last);
  }
};
