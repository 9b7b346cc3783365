// HeadLinear with no tensor cores, for any dtypes and any sizes. Linear is the case of one head.
// `kLanes` lanes share an output, and the grid is [rows, parts of a row].
#include "cooperation.cuh"

struct PlainProduct {
  Matrix x, weight, bias, out;
  int inputs, outputs;  // Of one head.
  int width;            // Of `out`.
};

template <int kLanes>
DEVICE void multiply(const PlainProduct& product, const Rows& rows) {
  await_previous_kernel();
  const int row = blockIdx.x, lane = threadIdx.x % kLanes;
  const int column = blockIdx.y * (blockDim.x / kLanes) + threadIdx.x / kLanes;
  if (row >= rows.live() || column >= product.width) return;
  const int first_input = u32(column) / product.outputs * product.inputs;
  float sum = 0;
#pragma unroll 4
  for (int input = lane; input < product.inputs; input += kLanes) {
    sum += product.x.get(row, first_input + input) * product.weight.get(column, input);
  }
  sum = reduce_lanes<kLanes>(sum, Sum{});
  if (lane == 0) product.out.set(row, column, product.bias.data ? sum + product.bias.get(0, column) : sum);
}

extern "C" __global__ void multiply_by_thread(PlainProduct product, Rows rows) { multiply<1>(product, rows); }
extern "C" __global__ void multiply_by_warp(PlainProduct product, Rows rows) { multiply<32>(product, rows); }
