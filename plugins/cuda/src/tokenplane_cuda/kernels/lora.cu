// Lora, in two launches that read adapters straight from their pages. Both grids are [rows, parts of a row].
#include "cooperation.cuh"

constexpr int kBlocksPerLaunch = 64;

struct Lora {
  char* blocks[kBlocksPerLaunch];  // From `first_block` on.
  Matrix x, base, out;
  const int* choices;
  const int* slots;  // These two point at the module's column.
  const int* ranks;
  Matrix scales;
  float* hidden;  // [the launch's rows, most_rank]
  int first_row, inputs, outputs, module, modules, most_rank;
  int first_block, block_slots, all_slots, slot_width;
  Matrix::Dtype dtype;

  DEVICE bool is_aligned() const { return (inputs | outputs | slot_width) % 8 == 0; }
  DEVICE float* hidden_row() const { return hidden + size_t(blockIdx.x) * most_rank; }
};

// One row's weights: A, and then B. The rank is 0 if this launch has nothing to add to the row.
struct Adapter {
  Matrix weights;
  int rank;
  float scale;
};

DEVICE Adapter adapter_of(const Lora& lora, int row) {
  const int choice = lora.choices[row];
  if (choice < 0) return {};
  const int slot = lora.slots[size_t(choice) * lora.modules], rank = lora.ranks[size_t(choice) * lora.modules];
  const int offset = u32(slot) % lora.block_slots;
  const u32 block = u32(slot) / lora.block_slots - lora.first_block;
  const size_t room = size_t(min(lora.block_slots - offset, lora.all_slots - slot)) * lora.slot_width;
  if (block >= kBlocksPerLaunch || size_t(rank) * (lora.inputs + lora.outputs) > room) return {};
  char* const start = lora.blocks[block] + size_t(offset) * lora.slot_width * (lora.dtype == Matrix::kFloat32 ? 4 : 2);
  return {{start, 0, lora.dtype}, rank, lora.scales.get(choice, lora.module)};
}

template <int kCount>
DEVICE float lane_product(const Lora& lora, const Adapter& adapter, int row, int component) {
  float sum = 0;
#pragma unroll 2
  for (int column = kCount * lane_index(); column < lora.inputs; column += 32 * kCount) {
    const Floats<kCount> a = adapter.weights.load<kCount>(0, size_t(component) * lora.inputs + column);
    const Floats<kCount> x = lora.x.load<kCount>(row, column);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += a[i] * x[i];
  }
  return sum;
}

// hidden = scale * A x. A warp takes one component.
extern "C" __global__ void lora_shrink(const __grid_constant__ Lora lora, Rows rows) {
  await_previous_kernel();
  const int row = lora.first_row + blockIdx.x, component = blockIdx.y * (blockDim.x / 32) + warp_index();
  if (row >= rows.live()) return;
  const Adapter adapter = adapter_of(lora, row);
  if (component >= adapter.rank) return;
  const float own = lora.is_aligned() ? lane_product<8>(lora, adapter, row, component)
                                      : lane_product<1>(lora, adapter, row, component);
  const float sum = reduce_lanes<32>(own, Sum{});
  if (lane_index() == 0) lora.hidden_row()[component] = adapter.scale * sum;
}

template <int kCount>
DEVICE void expand(const Lora& lora, int row) {
  const int column = kCount * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= lora.outputs) return;
  const Adapter adapter = adapter_of(lora, row);
  Floats<kCount> values = lora.base.load<kCount>(row, column), update = {};
#pragma unroll 4
  for (int component = 0; component < adapter.rank; ++component) {
    const size_t start = size_t(adapter.rank) * lora.inputs + size_t(component) * lora.outputs;
    const Floats<kCount> b = adapter.weights.load<kCount>(0, start + column);
    const float hidden = lora.hidden_row()[component];
#pragma unroll
    for (int i = 0; i < kCount; ++i) update[i] += hidden * b[i];
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = adapter.rank ? values[i] + update[i] : values[i];
  lora.out.store(row, column, values);
}

// out = base + hidden B. A thread takes 8 columns, or 1 if rows of B are not aligned.
extern "C" __global__ void lora_expand(const __grid_constant__ Lora lora, Rows rows) {
  await_previous_kernel();
  const int row = lora.first_row + blockIdx.x;
  if (row >= rows.live()) return;
  if (lora.is_aligned()) {
    expand<8>(lora, row);
  } else {
    expand<1>(lora, row);
  }
}
