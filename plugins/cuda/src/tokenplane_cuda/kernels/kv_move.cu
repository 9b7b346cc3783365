// KVMove. A thread takes the same 16 bytes of every slot, so it keeps the moves in order with no barrier.
// The grid is [parts of a slot, keys or values].
#include "cooperation.cuh"

// `chunks` is the 16-byte pieces in one head of one slot.
extern "C" __global__ void move_slots(Chunk* keys, Chunk* values, int kv_heads, int block_size, int chunks,
                                      const u32* sources, const u32* targets, Rows moves) {
  await_previous_kernel();
  const u32 item = blockIdx.x * blockDim.x + threadIdx.x, kv_head = item / chunks;
  if (kv_head >= kv_heads) return;
  Chunk* const own = (blockIdx.y ? values : keys) + item % chunks;
  const auto at = [&](u32 slot) -> Chunk& {
    return own[((size_t(slot / block_size) * kv_heads + kv_head) * block_size + slot % block_size) * chunks];
  };
  const int count = moves.live();
#pragma unroll 1
  for (int i = 0; i < count; ++i) at(targets[i]) = at(sources[i]);
}
