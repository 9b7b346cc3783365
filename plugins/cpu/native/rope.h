// The rotary position embedding of one head.
#pragma once

#include "simd/vector.h"

namespace tp {

struct RotaryTables {
  const float *cos, *sin;  // [position][half]
  int32_t head_size, half;

  // `out` may be `x`.
  void rotate(const float* x, int position, float* out) const {
    const int64_t angles = int64_t{position} * half;
    const auto rotate_lanes = [=, *this](int i, int count) TP_INLINE_LAMBDA {
      const Floats c = load_first(cos + angles + i, count), s = load_first(sin + angles + i, count);
      const Floats a = load_first(x + i, count), b = load_first(x + half + i, count);
      store_first(out + i, a * c - b * s, count);
      store_first(out + half + i, b * c + a * s, count);
    };
    int i = 0;
    for (const int end = half; i + kLanes <= end; i += kLanes) rotate_lanes(i, kLanes);
    if (i < half) rotate_lanes(i, half - i);
    for (i = 2 * half; i < head_size; ++i) out[i] = x[i];
  }
};

}  // namespace tp
