// LayerNorm. A block takes one row.
#include "cooperation.cuh"

struct LayerNorm {
  Matrix x, weight, bias, out;
  int width;
  float eps;
};

// The columns of a row that this thread reads and writes, `kCount` at a time. No other thread reads them, so `out` may
// be `x`. The first stay in registers, and with up to 1024 threads those are usually all that it has.
template <int kCount>
struct OwnColumns {
  const LayerNorm& norm;
  int row, first = kCount * threadIdx.x;
  Floats<kCount> kept = {};

  DEVICE OwnColumns(const LayerNorm& norm, int row) : norm(norm), row(row) {
    if (first < norm.width) kept = norm.x.load<kCount>(row, first);
  }

  template <typename Visit>
  DEVICE void for_each(Visit visit) const {
#pragma unroll 1
    for (int column = first; column < norm.width; column += kCount * blockDim.x) {
      Floats<kCount> values = kept;
      if (column > first) values = norm.x.load<kCount>(row, column);
      visit(column, values);
    }
  }
};

template <int kCount>
DEVICE void normalize(const LayerNorm& norm, int row) {
  const OwnColumns<kCount> columns(norm, row);
  float sum = 0;
  columns.for_each([&](int, Floats<kCount> values) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += values[i];
  });
  const float mean = reduce_block(sum, 0.0f, Sum{}) / norm.width;

  // A second pass, since mean(x ** 2) - mean ** 2 would lose the variance of a row with a large mean.
  float squares = 0;
  columns.for_each([&](int, Floats<kCount> values) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) squares = fmaf(values[i] - mean, values[i] - mean, squares);
  });
  const float factor = rsqrtf(reduce_block(squares, 0.0f, Sum{}) / norm.width + norm.eps);

  columns.for_each([&](int column, Floats<kCount> values) {
    const Floats<kCount> scales = norm.weight.load<kCount>(0, column);
    Floats<kCount> shifts = {};
    if (norm.bias.data) shifts = norm.bias.load<kCount>(0, column);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = fmaf((values[i] - mean) * factor, scales[i], shifts[i]);
    norm.out.store(row, column, values);
  });
}

extern "C" __global__ void __launch_bounds__(1024) layer_norm(LayerNorm norm, Rows rows) {
  await_previous_kernel();
  const int row = blockIdx.x;
  if (row >= rows.live()) return;
  if (norm.width % 8 == 0) {
    normalize<8>(norm, row);
  } else {
    normalize<1>(norm, row);
  }
}
