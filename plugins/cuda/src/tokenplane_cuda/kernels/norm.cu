// RmsNorm and AddRmsNorm. A block takes one run of `size` columns of one row.
#include "cooperation.cuh"

struct Norm {
  Matrix x, addend, sum;  // With no addend, `sum` is `x`.
  Matrix weight, out;
  int size;
  float eps;
};

// A thread's first `kCount` values stay in registers, and with up to 1024 threads those are usually all that it has.
template <int kCount>
DEVICE void normalize(const Norm& norm, int row, int start) {
  const int first = kCount * threadIdx.x, stride = kCount * blockDim.x;
  Floats<kCount> values, scales, kept = {};
  if (first < norm.size) scales = norm.weight.load<kCount>(0, first);
  float squares = 0;
#pragma unroll 1
  for (int column = first; column < norm.size; column += stride) {
    values = norm.x.load<kCount>(row, start + column);
    if (norm.addend.data) {
      const Floats<kCount> added = norm.addend.load<kCount>(row, start + column);
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] += added[i];
      norm.sum.store(row, start + column, values);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) squares = fmaf(values[i], values[i], squares);
    if (column == first) kept = values;
  }
  const float factor = rsqrtf(reduce_block(squares, 0.0f, Sum{}) / norm.size + norm.eps);
#pragma unroll 1
  for (int column = first; column < norm.size; column += stride) {
    if (column > first) {
      kept = norm.sum.load<kCount>(row, start + column);
      scales = norm.weight.load<kCount>(0, column);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = kept[i] * factor * scales[i];
    norm.out.store(row, start + column, values);
  }
}

extern "C" __global__ void __launch_bounds__(1024) rms_norm(Norm norm, int runs, Rows rows) {
  await_previous_kernel();
  const int row = blockIdx.x / runs, start = blockIdx.x % runs * norm.size;
  if (row >= rows.live()) return;
  if (norm.size % 8 == 0) {
    normalize<8>(norm, row, start);
  } else {
    normalize<1>(norm, row, start);
  }
}
