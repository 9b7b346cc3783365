// Activation, Add, Multiply and GatedActivation: out = function(x), then plus or times y.
#include "activations.cuh"
#include "cooperation.cuh"

// The three matrices have one pitch, so their live rows are walked as one long row.
extern "C" __global__ void elementwise(Matrix x, Function function, Matrix y, int multiplies, Matrix out, Rows rows) {
  await_previous_kernel();
  const size_t at = 8 * (size_t(blockIdx.x) * blockDim.x + threadIdx.x);
  if (at >= size_t(rows.live()) * x.pitch) return;
  Floats<8> values = x.load<8>(0, at);
  const Floats<8> others = y.data ? y.load<8>(0, at) : Floats<8>{};
  values = activate(function, values);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = multiplies ? values[i] * others[i] : values[i] + others[i];
  out.store(0, at, values);
}
