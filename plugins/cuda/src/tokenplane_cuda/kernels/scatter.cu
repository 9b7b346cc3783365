// Scatter. A thread takes one update.
#include "cooperation.cuh"

// `out` has `size` elements, which may hold `least` to `most`. `source` is null if the updates hold the values.
extern "C" __global__ void scatter(int* out, u32 size, int least, int most, const int2* updates, u32 count,
                                   const int* source, u32 source_size) {
  await_previous_kernel();
  const u32 item = blockIdx.x * blockDim.x + threadIdx.x;
  if (item >= count) return;
  const int2 update = updates[item];
  const u32 index = update.x;  // A negative index becomes one past every size.
  if (index >= size || (source && u32(update.y) >= source_size)) return;
  const int value = source ? source[update.y] : update.y;
  if (least <= value && value <= most) out[index] = value;
}
