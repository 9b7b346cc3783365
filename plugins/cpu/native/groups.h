// What the tiles for quantised weights share. Each rounds a group of inputs to integers, and sums it exactly.
#pragma once

#include "tiles.h"

namespace tp {

// How far ahead each stream is fetched. Wider vectors read faster, so they need more bytes under way.
constexpr int kIntegersAhead = kLanes == 16 ? 2048 : 256;

constexpr int kScaleBytes = kPanel * sizeof(Half);  // The header of a plain format's group.

// Some inputs, once they are rounded: what their integers are multiplied by, and the sum of those.
struct Rounded {
  float scale;
  int32_t total;
};

// These follow a tile's rounded inputs, as [group][row].
struct Group {
  float scale;
  uint32_t start;  // What cancels the offset that made the weights unsigned.

  static TP_INLINE Group of(Rounded rounded, int bits) {
    return {rounded.scale, -uint32_t(rounded.total) << (bits - 1)};
  }
};

TP_INLINE Words spread(uint32_t word) { return word + Words{}; }

// The largest magnitude. Magnitudes compare as integers, and NaN is then the largest, so it reaches the result.
TP_INLINE float group_peak(const float* x, int size) {
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints peaks{};
  for (int k = 0; k < size; k += kLanes) peaks = larger(load_as<Ints>(x + k) & 0x7fffffff, peaks);
  const int32_t bits = fold(peaks, larger);
  return std::max(load_as<float>(&bits), 1e-33f);  // The floor keeps its inverse finite.
}

// Stored values as the instruction takes them. One that needs signed bytes gets 128 less, where they fill a byte.
template <int kBits>
TP_INLINE Words as_multiplied(Words values) {
  return kBits == 8 && kDotsTakeSignedWeights ? values ^ 0x80808080 : values;
}

// Scales one group's sums for one panel, and adds them to the outputs.
template <int kRows>
TP_INLINE void add_group(const char* scales, const Group* group, const Words (&sums)[kRows][2],
                         Floats (&out)[kRows][2]) {
  TP_UNROLL for (int half = 0; half < 2; ++half) {
    const Floats weight_scale = load(reinterpret_cast<const Half*>(scales) + half * kLanes);
    TP_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats sum = __builtin_convertvector((Ints)sums[r][half], Floats);
      out[r][half] = fma(sum, weight_scale * group[r].scale, out[r][half]);
    }
  }
}

}  // namespace tp
