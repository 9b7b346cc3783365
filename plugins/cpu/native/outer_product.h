// The step of attention's inner loops, which keeps an array of sums in registers.
#pragma once

#include "program.h"

namespace tp {

// Calls `body(i)` for each i under kCount. A compiler unrolls a loop too late to keep an array of sums in registers.
template <int kCount, class Body>
TP_INLINE void unrolled(Body body) {
  if constexpr (kCount > 1) unrolled<kCount - 1>(body);
  body(kCount - 1);
}

// sums[i][j] += a(i) * b(j). Only the shorter side is held in registers; the other is loaded as it is used.
template <int kA, int kB, class A, class B>
TP_INLINE void add_outer_product(Floats (&sums)[kA][kB], A a, B b) {
  constexpr int kLonger = std::max(kA, kB), kShorter = std::min(kA, kB);
  Floats held[kShorter];
  unrolled<kShorter>([&](int i) TP_INLINE_LAMBDA { held[i] = kA < kB ? a(i) : b(i); });
  unrolled<kLonger>([&](int j) TP_INLINE_LAMBDA {
    const Floats passing = kA < kB ? b(j) : a(j);
    unrolled<kShorter>([&](int i) TP_INLINE_LAMBDA {
      Floats sum = kA < kB ? sums[i][j] : sums[j][i];
      accumulate(sum, held[i], passing);
      (kA < kB ? sums[i][j] : sums[j][i]) = sum;
    });
  });
}

}  // namespace tp
