// The activation functions.
#pragma once

#include "numbers.cuh"

enum class Function { kIdentity, kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSigmoid };

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-kLog2E * x)); }
DEVICE float relu(float x) { return x < 0 ? 0 : x; }  // Unlike fmaxf, it keeps a NaN.

template <int kCount, typename Apply>
DEVICE Floats<kCount> each(Floats<kCount> values, Apply apply) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = apply(values[i]);
  return values;
}

template <int kCount>
DEVICE Floats<kCount> activate(Function function, const Floats<kCount>& values) {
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

// The comparisons keep a NaN, as `relu` does.
DEVICE float clamped_gate(float gate, float up, float limit, float alpha) {
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return gate * sigmoid(alpha * gate) * (up + 1);
}
