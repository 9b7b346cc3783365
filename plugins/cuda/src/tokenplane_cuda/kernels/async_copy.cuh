// Copies from global to shared memory that run beside the threads: cp.async, and TMA from sm_90.
#pragma once

#include "numbers.cuh"

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A swizzle repeats every 1024 bytes, so tiles start at such a multiple. The launch gives that much extra.
DEVICE char* aligned_shared_memory() {
  extern __shared__ __align__(16) char dynamic_shared[];
  return dynamic_shared + (-shared_address(dynamic_shared) & 1023);
}

// The offset of a row's 16-byte chunk, placed so that 8 rows of one column fall in different banks.
// For rows of 32, 64 and 128 bytes it is TMA's swizzle of that width.
template <int kRowBytes>
DEVICE u32 swizzled(u32 row, u32 chunk) {
  const u32 turn = kRowBytes >= 128 ? row % 8 : row * kRowBytes / 128 % (kRowBytes / 16);
  return row * kRowBytes + (chunk ^ turn) * 16;
}

// Fills 16 bytes: the first `bytes` from `base + offset`, and zeros after them.
DEVICE void copy_async(char* to, const void* base, size_t offset, int bytes) {
  bytes = max(0, min(bytes, 16));
  const size_t from = __cvta_generic_to_global(base) + (bytes ? offset : 0);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies, but for its newest `kPending` groups.
template <int kPending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

struct alignas(128) TensorMap {
  u64 opaque[16];
};

#if __CUDA_ARCH__ >= 900
// A copy takes microseconds. One that is awaited for this long will never arrive, as after a wrong count of bytes.
constexpr u64 kLongestWaitNanoseconds = 10'000'000'000;

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

// Orders this thread's loads and stores of shared memory before later TMA copies and wgmma. A barrier alone does not,
// since those reach memory by another path (the async proxy).
DEVICE void fence_before_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// In shared memory. A phase ends when its count of threads have arrived, and all the bytes that they expect have come.
struct TransferBarrier {
  u64 state;

  // The block must synchronise before another thread uses it.
  DEVICE void initialize(int arrivals = 1) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    fence_before_tma();
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // This thread arrives once its earlier cp.async have finished.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // It arrives too.
  DEVICE void expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Whether the phase has ended. It may suspend the thread for a short time first.
  DEVICE bool try_await(u32 phase) {
    u32 done;
    asm volatile(
        "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(shared_address(this)), "r"(phase % 2)
        : "memory");
    return done;
  }

  // Traps if the phase never ends, so that the host gets an error and does not hang.
  DEVICE void await(u32 phase) {
    if (try_await(phase)) return;
    const u64 deadline = nanoseconds() + kLongestWaitNanoseconds;
    while (true) {
      // The clock is read before the last try, so a kernel that a debugger or another process held up goes on.
      const bool is_last_try = nanoseconds() > deadline;
      if (try_await(phase)) return;
      if (is_last_try) __trap();
    }
  }
};

// `map` must be a __grid_constant__ parameter. What lies outside the tensor arrives as zeros, and counts as bytes.
DEVICE void load_tile(char* to, const TensorMap& map, int column, int row, TransferBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cta.global.tile.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
      : "memory");
}
#endif
