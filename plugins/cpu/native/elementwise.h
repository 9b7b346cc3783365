// The activation functions, and the loop that applies a function along a row.
#pragma once

#include <cmath>

#include "gelu.h"
#include "program.h"

namespace tp {

// Numbered as `_FUNCTION_CODES` in lowering.py.
enum class Function : int32_t { kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSigmoid };

template <Function kFunction>
TP_INLINE Floats activate(Floats x) {
  if constexpr (kFunction == Function::kSilu) return x / (1.0f + exp(-x));
  if constexpr (kFunction == Function::kSigmoid) return 1.0f / (1.0f + exp(-x));
  if constexpr (kFunction == Function::kGeluTanh) return x / (1.0f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
  if constexpr (kFunction == Function::kGelu) return gelu(x);
  const Floats positive = x < 0.0f ? Floats{} : x;
  return kFunction == Function::kRelu ? positive : positive * positive;
}

// out = combine(x, y). A row's last, partial vector takes the same operations as the others.
template <class Combine>
TP_INLINE void map(const float* x, const float* y, float* out, int width, Combine combine) {
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) store(out + i, combine(load(x + i), load(y + i)));
  if (i < width) store_first(out + i, combine(load_first(x + i, width - i), load_first(y + i, width - i)), width - i);
}

// GELU with no gate, as an encoder's MLP has it. `map` takes several vectors of it at once.
struct PlainGelu {};

TP_INLINE void map(const float* x, const float*, float* out, int width, PlainGelu) {
  constexpr int kVectors = 4;
  int i = 0;
  for (; i + kVectors * kLanes <= width; i += kVectors * kLanes) gelu<kVectors>(x + i, out + i);
  for (; i < width; i += kLanes) store_first(out + i, gelu(load_first(x + i, width - i)), width - i);
}

// Calls `action` with a function of two vectors: function(x), times `up` if it is gated.
template <class Action>
void with_activation(Function function, bool gated, Action action) {
  with_constant<int(Function::kSigmoid) + 1>(int(function) + 1, [&](auto constant) {
    constexpr auto kFunction = Function(decltype(constant)::value - 1);
    // Two loops: GCC 12 turns a choice between vectors by a bool into an AVX-512 mask of one lane.
    if (gated) return action([](Floats x, Floats up) { return activate<kFunction>(x) * up; });
    action([](Floats x, Floats) { return activate<kFunction>(x); });
  });
}

}  // namespace tp
