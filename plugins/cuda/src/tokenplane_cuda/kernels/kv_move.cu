// KVMove. A thread takes the same 16 bytes of every slot, so it keeps the moves in order with no barrier.
// The grid is [parts of a slot, keys or values].
#include "cooperation.cuh"
#include "int8_cache.cuh"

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

// The same for an int8 cache. The thread that takes the first 16 bytes of a head also takes its scale.
extern "C" __global__ void move_int8_slots(void* keys, void* values, int kv_heads, int block_size, int chunks,
                                           const u32* sources, const u32* targets, Rows moves) {
  await_previous_kernel();
  const u32 item = blockIdx.x * blockDim.x + threadIdx.x, kv_head = item / chunks, chunk = item % chunks;
  if (kv_head >= kv_heads) return;
  void* const cache = blockIdx.y ? values : keys;
  const Int8Layout layout = {u32(kv_heads * block_size), 16u * chunks};
  const auto row_of = [&](u32 slot) { return kv_head * block_size + slot % block_size; };
  const auto integers = [&](u32 slot) -> Chunk& {
    return at_offset<Chunk>(cache, layout.integers(slot / block_size, row_of(slot)) + 16 * chunk);
  };
  const auto scale = [&](u32 slot) -> u16& {
    return at_offset<u16>(cache, layout.scale(slot / block_size, row_of(slot)));
  };
  const int count = moves.live();
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const u32 source = sources[i], target = targets[i];
    integers(target) = integers(source);
    if (chunk == 0) scale(target) = scale(source);
  }
}
