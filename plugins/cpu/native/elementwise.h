// The activation functions, and the loop that applies a function along a row.
#pragma once

#include <cmath>

#include "program.h"

namespace tp {

// Numbered as `_FUNCTION_CODES` in lowering.py.
enum class Function : int32_t { kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSigmoid };

// The normal distribution's mass below x, for x of at most 0. The polynomial is fitted to its logarithm, within 3e-8 of
// the mass itself, which is less than rounding adds.
TP_INLINE Floats normal_tail(Floats x) {
  Floats series = splat(-1.40611522e-6f);
  TP_UNROLL for (float term : {-2.08830044e-5f, -1.00217117e-4f, 1.59767256e-4f, 4.97305216e-3f, 3.64344344e-2f,
                               -0.318286015f, 0.797886456f, -0.693147181f}) series = fma(series, x, splat(term));
  return exp_of_negative(series);
}

template <Function kFunction>
TP_INLINE Floats activate(Floats x) {
  if constexpr (kFunction == Function::kSilu) return x / (1.0f + exp(-x));
  if constexpr (kFunction == Function::kSigmoid) return 1.0f / (1.0f + exp(-x));
  if constexpr (kFunction == Function::kGeluTanh) return x / (1.0f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
  const Floats positive = x < 0.0f ? Floats{} : x;
  if constexpr (kFunction == Function::kGelu) {
    // The tail is exactly 0 from 16 on. The limit keeps an infinite x from making NaN of that.
    const Floats negative = maximum((Floats)((Words)x | 0x80000000), splat(-16.0f));
    return fma(negative, normal_tail(negative), positive);
  }
  return kFunction == Function::kRelu ? positive : positive * positive;
}

// out = combine(x, y). A row's last, partial vector takes the same operations as the others.
template <class Combine>
TP_INLINE void map(const float* x, const float* y, float* out, int width, Combine combine) {
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) store(out + i, combine(load(x + i), load(y + i)));
  if (i < width) store_first(out + i, combine(load_first(x + i, width - i), load_first(y + i, width - i)), width - i);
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
