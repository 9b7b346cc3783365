// Hopper's tensor-core product (wgmma), which a warpgroup runs: four warps from a multiple of four. Only a unit with
// "wgmma" in its file's name may include this, since those are compiled for sm_90a.
//
// One wgmma adds A (64 x 16) times B (16 x N) to the sums, and runs beside the threads. The order of use is:
//
//   wgmma_fence(sums);  wgmma(...);  wgmma(...);  wgmma_commit();  ...  wgmma_wait<0>(sums);
//
// Until the wait, the sums and a register A may not be touched, nor the operands in shared memory written.
// Warp w of the four has rows 16w to 16w + 15. A lane's share of them is as in tensor_core.cuh: `sums[i]` is its part
// of the 8 columns from 8i, and a register A is that of mma.sync.
//
// An operand in shared memory is made of panels. A panel's rows have 64 elements and lie as `swizzled<128>` or TMA's
// 128-byte swizzle puts them, from a multiple of 1024 bytes. What a thread has stored or copied there by cp.async needs
// `fence_before_tma` in that thread, and then a barrier.
#pragma once

#include "async_copy.cuh"
#include "cooperation.cuh"

constexpr int kWarpgroupThreads = 128, kPanelColumns = 64, kPanelRowBytes = 128;

// The shuffle lets the compiler see that a warp's lanes agree, so that it keeps descriptors in uniform registers.
DEVICE int warpgroup_index() { return __shfl_sync(kWholeWarp, threadIdx.x / kWarpgroupThreads, 0); }

// Waits for the `threads` that use this barrier. `name` is 1 to 15, since __syncthreads has 0.
DEVICE void await_named_barrier(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Counts towards the barrier, and goes on.
DEVICE void arrive_at_named_barrier(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// A warpgroup lowers or raises its threads' registers, to a multiple of 8. The block's total stays within what it was
// launched with, which both numbers of __launch_bounds__ must set.
template <int kCount>
DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
DEVICE void acquire_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// A matrix descriptor. `kTransposed` says that the sum runs down the panels' columns, and not along their rows.
template <bool kTransposed>
struct SharedOperand {
  u32 low_word;  // Where it starts, and from bit 16 the distance between its panels. Both are in units of 16 bytes.

  // The same operand, so many bytes further on.
  DEVICE SharedOperand after(u32 bytes) const { return {low_word + bytes / 16}; }

  DEVICE u64 descriptor() const {
    constexpr u32 kEightRows = 8 * kPanelRowBytes / 16, kSwizzle128 = 1u << 30;
    return u64{kSwizzle128 | kEightRows} << 32 | low_word;
  }
};

// The bits of a shared address above these name a block in its cluster, and would spill into the next field.
DEVICE u32 descriptor_address(const char* panel) { return (shared_address(panel) & 0x3ffff) / 16; }

// Columns 16 * `slice` to 16 * `slice` + 15 of a panel: 64 rows as A, or N rows as B. `slice` is 0 to 3.
DEVICE SharedOperand<false> summed_along_rows(const char* panel, int slice) {
  return {descriptor_address(panel) + 2 * slice + (1 << 16)};
}

// As B, rows 16 * `slice` to 16 * `slice` + 15 and N columns, which go on in a next panel every `panel_bytes`.
DEVICE SharedOperand<true> summed_down_columns(const char* panel, int slice, u32 panel_bytes) {
  return {descriptor_address(panel) + slice * kPanelRowBytes + (panel_bytes / 16 << 16)};
}

// The compiler does not know that a wgmma goes on after its statement. These stop it from moving a use of the registers
// across a fence or a wait.
DEVICE void pin_registers(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin_registers(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <typename T, int kCount>
DEVICE void pin_registers(Vector<T, kCount>& values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin_registers(values[i]);
}

template <typename T, int kCount>
DEVICE void pin_registers(T (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin_registers(values[i]);
}

// Comes between any other use of sums or of a register A, which it is given, and a wgmma that takes them.
template <typename... Registers>
DEVICE void wgmma_fence(Registers&... registers) {
  (pin_registers(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Makes a group of the wgmma since the last one.
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all groups but the newest `kPending`. It is given the registers that are then free to use.
template <int kPending, typename... Registers>
DEVICE void wgmma_wait(Registers&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin_registers(registers), ...);
}

// An asm statement must spell out each of its N / 2 sums, and number the operands that follow them.
#define WGMMA_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WGMMA_NAMES_32 WGMMA_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_NAMES_64 WGMMA_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_NAMES_128                                                              \
  WGMMA_NAMES_64                                                                     \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_NAMES_256                                                                          \
  WGMMA_NAMES_128                                                                                \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define WGMMA_SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define WGMMA_SUMS_16(i) WGMMA_SUMS_8(i), WGMMA_SUMS_8(i + 1)
#define WGMMA_SUMS_32(i) WGMMA_SUMS_16(i), WGMMA_SUMS_16(i + 2)
#define WGMMA_SUMS_64(i) WGMMA_SUMS_32(i), WGMMA_SUMS_32(i + 4)
#define WGMMA_SUMS_128(i) WGMMA_SUMS_64(i), WGMMA_SUMS_64(i + 8)
#define WGMMA_SUMS_256(i) WGMMA_SUMS_128(i), WGMMA_SUMS_128(i + 16)

// clang-format off
#define WGMMA_OPENING(N, type, adds_at)                        \
  "{ .reg .pred adds; setp.ne.b32 adds, %" #adds_at ", 0;\n"   \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type " {" WGMMA_NAMES_##N "}, "

#define WGMMA_DEFINE_FOR(Half, type, N, adds_at, b_at, transposed_at, a0, a1, a2, a3)                                 \
  template <bool kTransposed>                                                                                         \
  DEVICE void wgmma(Half, Floats<4> (&sums)[N / 8], SharedOperand<false> a, SharedOperand<kTransposed> b,             \
                    bool adds = true) {                                                                               \
    asm volatile(WGMMA_OPENING(N, type, adds_at) "%" #a0 ", %" #b_at ", adds, 1, 1, 0, %" #transposed_at "; }"        \
                 : WGMMA_SUMS_##N(0)                                                                                  \
                 : "r"(int(adds)), "l"(b.descriptor()), "n"(int(kTransposed)), "l"(a.descriptor()));                      \
  }                                                                                                                   \
  template <bool kTransposed>                                                                                         \
  DEVICE void wgmma(Half, Floats<4> (&sums)[N / 8], const Chunk& a, SharedOperand<kTransposed> b, bool adds = true) { \
    asm volatile(WGMMA_OPENING(N, type, adds_at) "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_at                  \
                 ", adds, 1, 1, %" #transposed_at "; }"                                                               \
                 : WGMMA_SUMS_##N(0)                                                                                  \
                 : "r"(int(adds)), "l"(b.descriptor()), "n"(int(kTransposed)), "r"(a[0]), "r"(a[1]), "r"(a[2]),         \
                   "r"(a[3]));                                                                                        \
  }
// clang-format on

#define WGMMA_DEFINE(...) WGMMA_DEFINE_FOR(Bfloat16, "bf16", __VA_ARGS__) WGMMA_DEFINE_FOR(Float16, "f16", __VA_ARGS__)

// wgmma(Half{}, sums, a, b, adds), for these N. If `adds` is false, the product replaces the sums.
WGMMA_DEFINE(16, 8, 9, 10, 11, 12, 13, 14)
WGMMA_DEFINE(32, 16, 17, 18, 19, 20, 21, 22)
WGMMA_DEFINE(64, 32, 33, 34, 35, 36, 37, 38)
WGMMA_DEFINE(128, 64, 65, 66, 67, 68, 69, 70)
WGMMA_DEFINE(256, 128, 129, 130, 131, 132, 133, 134)
