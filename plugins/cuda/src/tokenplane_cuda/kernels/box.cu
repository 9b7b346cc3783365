// Loads one box through a tensor map of RANK dimensions, tiled or IM2COL, and copies it out as it lies in shared
// memory.
#include "async_copy.cuh"
#include "cooperation.cuh"

struct Corner {
  int at[5];
  u16 offsets[4];  // The filter tap, for im2col.
};

#define TEXT_OF(value) #value
#define TEXT(value) TEXT_OF(value)
#define COORDINATES_1 "%3"
#define COORDINATES_2 "%3, %4"
#define COORDINATES_3 "%3, %4, %5"
#define COORDINATES_4 "%3, %4, %5, %6"
#define COORDINATES_5 "%3, %4, %5, %6, %7"
#define OFFSETS_3 ", {%8}"
#define OFFSETS_4 ", {%8, %9}"
#define OFFSETS_5 ", {%8, %9, %10}"
#define JOINED(prefix, rank) prefix##rank
#define OF_RANK(prefix, rank) JOINED(prefix, rank)

#if IM2COL
#define MODE "im2col"
#define OFFSETS OF_RANK(OFFSETS_, RANK)
#else
#define MODE "tile"
#define OFFSETS ""
#endif

extern "C" __global__ void load_box(const __grid_constant__ TensorMap map, Corner corner, int bytes, u32* out) {
  await_previous_kernel();
  __shared__ TransferBarrier barrier;
  const u32* box = reinterpret_cast<u32*>(aligned_shared_memory());
  if (threadIdx.x == 0) {
    barrier.initialize();
    barrier.expect(bytes);
    asm volatile("cp.async.bulk.tensor." TEXT(RANK) "d.shared::cta.global." MODE
                                                    ".mbarrier::complete_tx::bytes [%0], [%1, {" OF_RANK(
                                                        COORDINATES_, RANK) "}], [%2]" OFFSETS ";"
                 :
                 : "r"(shared_address(box)), "l"(&map), "r"(shared_address(&barrier)), "r"(corner.at[0]),
                   "r"(corner.at[1]), "r"(corner.at[2]), "r"(corner.at[3]), "r"(corner.at[4]), "h"(corner.offsets[0]),
                   "h"(corner.offsets[1]), "h"(corner.offsets[2])
                 : "memory");
  }
  __syncthreads();
  barrier.await(0);
  for (int word = threadIdx.x; word < bytes / 4; word += blockDim.x) out[word] = box[word];
}
