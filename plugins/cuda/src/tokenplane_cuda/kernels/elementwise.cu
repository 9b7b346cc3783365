// Activation, Add, Multiply and GatedActivation: out = function(x), then plus or times y.
#include "cooperation.cuh"

enum class Function { kIdentity, kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSigmoid };

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-kLog2E * x)); }
DEVICE float relu(float x) { return x < 0 ? 0 : x; }  // Unlike fmaxf, it keeps a NaN.

template <typename Apply>
DEVICE Floats<8> each(Floats<8> values, Apply apply) {
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = apply(values[i]);
  return values;
}

DEVICE Floats<8> activate(Function function, const Floats<8>& values) {
  constexpr float kRootHalf = 0.70710678f, kRootEightOverPi = 1.59576912f;
  if (function == Function::kSilu) return each(values, [](float x) { return x * sigmoid(x); });
  if (function == Function::kGelu) return each(values, [](float x) { return x / 2 * (1 + erff(kRootHalf * x)); });
  if (function == Function::kGeluTanh) {
    return each(values, [](float x) { return x * sigmoid(kRootEightOverPi * x * (1 + 0.044715f * x * x)); });
  }
  if (function == Function::kRelu) return each(values, [](float x) { return relu(x); });
  if (function == Function::kRelu2) return each(values, [](float x) { return relu(x) * relu(x); });
  if (function == Function::kSigmoid) return each(values, [](float x) { return sigmoid(x); });
  return values;
}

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
