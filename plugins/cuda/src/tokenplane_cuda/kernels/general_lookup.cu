// Embedding from a table in a general format. A thread takes one piece, and the grid is [rows, parts of a row].
#include "cooperation.cuh"
#include "general_weights.cuh"

extern "C" __global__ void decode_rows(Weights table, const int* indices, Matrix out, Rows rows) {
  await_previous_kernel();
  const int row = blockIdx.x, index = blockIdx.y * blockDim.x + threadIdx.x;
  if (row >= rows.live()) return;
  StoredPiece piece = {};
  piece.fill(table, indices[row], index);
#pragma unroll
  for (int eight = 0; eight < StoredPiece::kColumns / 8; ++eight) {
    const int column = index * StoredPiece::kColumns + 8 * eight;
    if (column < table.columns) out.store(row, column, piece.weights(eight));
  }
}
