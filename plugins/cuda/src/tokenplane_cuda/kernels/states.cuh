// Which rows each sequence has in a step, and where its state is.
#pragma once

#include "activations.cuh"

struct Span {
  int slot, start, rows;
  bool fresh;  // It starts from zeros, whatever its slot holds.
};

struct StateBatch {
  const int* positions;
  const int* starts;
  const int* slots;

  // It has no rows if the sequence is padding.
  DEVICE Span span(int sequence) const {
    const int slot = slots[sequence], start = starts[sequence];
    int low = start, high = starts[sequence + 1];
    if (slot < 0 || high <= start) return {};
    const int first = positions[start];
    if (positions[high - 1] >= 0) low = high;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (positions[middle] >= 0) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return {slot, start, low - start, first == 0};
  }
};

// Calls `use` with the matrix's dtype as a constant, so that no branch stands between its loads.
template <typename Use>
DEVICE void with_dtype(const Matrix& matrix, Use use) {
  if (matrix.dtype == Matrix::kBfloat16) return use(Matrix{matrix.data, matrix.pitch, Matrix::kBfloat16});
  if (matrix.dtype == Matrix::kFloat16) return use(Matrix{matrix.data, matrix.pitch, Matrix::kFloat16});
  use(Matrix{matrix.data, matrix.pitch, Matrix::kFloat32});
}

DEVICE float exponential(float x) { return fast_exp2(x * kLog2E); }
