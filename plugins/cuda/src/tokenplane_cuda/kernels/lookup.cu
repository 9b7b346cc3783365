// Embedding and Gather. A thread takes 8 columns, and the grid is [rows, parts of a row].
#include "cooperation.cuh"
#include "simple_weights.cuh"

DEVICE int first_column() { return 8 * (blockIdx.y * blockDim.x + threadIdx.x); }

extern "C" __global__ void copy_rows(Matrix table, const int* indices, Matrix out, Rows rows) {
  await_previous_kernel();
  const int row = blockIdx.x, column = first_column();
  if (row < rows.live() && column < out.pitch) out.store(row, column, table.load<8>(indices[row], column));
}

extern "C" __global__ void dequantize_rows(Weights table, int bits, const int* indices, Matrix out, Rows rows) {
  await_previous_kernel();
  const int row = blockIdx.x, column = first_column();
  if (row >= rows.live() || column >= out.pitch) return;
  const int index = indices[row];
  const u32* words = reinterpret_cast<const u32*>(table.data + size_t(index) * table.row_bytes + column / 8 * bits);
  const float scale = table.scale(index, column);
  Floats<8> values;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values[i] = bits == 8 ? scaled_byte(words[i / 4], i % 4, scale)
                          : (int(words[0] >> (i / 2 * 4 + i % 2 * 16) & 15) - 8) * scale;
  }
  out.store(row, column, values);
}
