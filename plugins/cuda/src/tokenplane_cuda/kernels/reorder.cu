// Copies the 16-bit inputs of a reordered weight into the order of its columns, so that any product can then take them.
// A thread takes 8 columns, and the grid is [pairs, parts of a row]. In Linear a pair is a row.
#include "cooperation.cuh"

struct Reordering {
  Matrix x;             // Pair p reads row p / pairs_per_input.
  Chunk* out;           // [pairs, width], with no padding.
  const u32* orders;    // [1 or the matrices, width].
  const int* matrices;  // In Experts: for each pair, its matrix, or a negative number if it has none.
  int* live_rows;       // In Linear: where the product finds how many rows of this pass are live.
  int first_row;        // Of this pass, in the step.
  int pairs_per_row, pairs_per_input;
  int width;
  int has_many_orders;
};

extern "C" __global__ void reorder_columns(Reordering job, Rows step) {
  await_previous_kernel();
  const u32 pair = blockIdx.x, column = 8 * (blockIdx.y * blockDim.x + threadIdx.x), width = job.width;
  const int live_rows = step.live() - job.first_row;
  if (job.live_rows && pair == 0 && column == 0) *job.live_rows = max(0, min(live_rows, int(gridDim.x)));
  if (int(pair / job.pairs_per_row) >= live_rows || column >= width) return;
  const int matrix = job.matrices ? job.matrices[pair] : 0;
  if (matrix < 0) return;

  const u32* order = job.orders + size_t(job.has_many_orders ? matrix : 0) * width;
  const auto sources = *reinterpret_cast<const Vector<u32, 8>*>(order + column);
  const u16* row = static_cast<const u16*>(job.x.data) + size_t(pair / job.pairs_per_input) * job.x.pitch;
  const auto input = [&](int i) -> u32 { return row[min(sources[i], width - 1)]; };  // An unwritten order is anything.
  Chunk inputs;
#pragma unroll
  for (int i = 0; i < 4; ++i) inputs[i] = input(2 * i) | input(2 * i + 1) << 16;
  job.out[(size_t(pair) * width + column) / 8] = inputs;
}
