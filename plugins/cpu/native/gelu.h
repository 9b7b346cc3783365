// Exact GELU: max(x, 0) - |x| * tail, where the tail is the normal distribution's mass beyond |x|.
#pragma once

#include "simd/vector.h"

namespace tp {

// Evaluates a polynomial, whose highest term comes first. The vectors take turns, since each is one long chain.
template <int kVectors, int kTerms>
TP_INLINE void evaluate(const float (&terms)[kTerms], const Floats (&x)[kVectors], Floats (&out)[kVectors]) {
  TP_UNROLL for (int v = 0; v < kVectors; ++v) out[v] = splat(terms[0]);
  TP_UNROLL for (int term = 1; term < kTerms; ++term) {
    TP_UNROLL for (int v = 0; v < kVectors; ++v) out[v] = in_order(fma(out[v], x[v], splat(terms[term])));
  }
}

// The tail's logarithm to base 2, as a polynomial in -|x|. It is fitted to give the tail within 3e-8.
constexpr float kLogOfTail[] = {-2.02859545e-6f, -3.01278069e-5f, -1.44582738e-4f, 2.30495428e-4f, 7.17459769e-3f,
                                5.25637778e-2f,  -0.459189655f,   1.15110683f,     -1.0f};
// A larger |x| counts as this one, whose tail is under 1e-18. That keeps the power of 2 within a float's range.
constexpr float kEndOfTail = 9;

template <int kVectors>
TP_INLINE void gelu(const float* x, float* out) {
  Floats negative[kVectors], exponent[kVectors], power[kVectors];
  TP_UNROLL for (int v = 0; v < kVectors; ++v) {
    negative[v] = maximum((Floats)((Words)load(x + v * kLanes) | 0x80000000), splat(-kEndOfTail));
  }
  evaluate(kLogOfTail, negative, exponent);
  // The exponent's nearest integer becomes a factor, and leaves the rest.
  TP_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Floats shifted = exponent[v] + kBiasedRounder;
    negative[v] *= (Floats)((Words)shifted << 23);
    exponent[v] -= shifted - kBiasedRounder;
  }
  evaluate(kPowerOfTwo, exponent, power);
  TP_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Floats value = load(x + v * kLanes);
    store(out + v * kLanes, fma(negative[v], power[v], value < 0.0f ? Floats{} : value));
  }
}

TP_INLINE Floats gelu(Floats x) {
  float lanes[kLanes];
  store(lanes, x);
  gelu<1>(lanes, lanes);
  return load(lanes);
}

}  // namespace tp
