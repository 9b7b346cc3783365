// The inner loops of a matrix product: a few rows of activations times one panel of weights.
//
// Each output is one chain of multiply-adds along the inputs, so its bits do not depend on the tile that it is in.
#pragma once

#include "matrix.h"

namespace tp {

// Two sums a row, two vectors of weights and a broadcast fill the vector registers.
#if defined(TOKENPLANE_AVX512) || defined(TOKENPLANE_NEON)
constexpr int kTileRows = 8;
#else
constexpr int kTileRows = 6;
#endif

// Weights that a later tile needs, fetched a little in each turn of this tile's loop.
struct Prefetch {
  uintptr_t address;
  size_t stride;

  TP_INLINE void step() {
    __builtin_prefetch(reinterpret_cast<const void*>(address));
    address += stride;
  }
};

// A turn of either loop reads this much of the panel, and takes one step of its prefetch.
constexpr int kTurnBytes = 64;

TP_INLINE void load_weights(const float* from, Floats& low, Floats& high) {
  low = load(from);
  high = load(from + kLanes);
}

TP_INLINE void load_weights(const Half* from, Floats& low, Floats& high) {
  low = load(from);
  high = load(from + kLanes);
}

TP_INLINE void load_weights(const BFloat* from, Floats& low, Floats& high) {
  const Words pairs = load_as<Words>(from);
  low = (Floats)(pairs << 16);
  high = (Floats)(pairs & 0xffff0000);
}

template <class T>
struct FloatTile {
  const float* x;
  int inputs;

  template <int kRows>
  __attribute__((noinline)) void multiply(int64_t row, const char* panel, Prefetch ahead, Floats (*out)[2]) const {
    constexpr int kInputBytes = kPanel * sizeof(T);
    constexpr int kTurn = std::max(1, kTurnBytes / kInputBytes);
    const T* weights = reinterpret_cast<const T*>(panel);
    const int64_t stride = inputs;
    const float* values = x + row * stride;
    Floats sums[kRows][2] = {};
    const auto take = [&](int64_t k) __attribute__((always_inline)) {
      Floats low, high;
      load_weights(weights + k * kPanel, low, high);
      TP_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats value = splat(values[r * stride + k]);
        sums[r][0] = fma(value, low, sums[r][0]);
        sums[r][1] = fma(value, high, sums[r][1]);
      }
    };
    int64_t k = 0;
    for (; k + kTurn <= stride; k += kTurn) {
      TP_UNROLL for (int line = 0; line < kTurn * kInputBytes / kTurnBytes; ++line) ahead.step();
      TP_UNROLL for (int i = 0; i < kTurn; ++i) take(k + i);
    }
    for (; k < stride; ++k) take(k);
    TP_UNROLL for (int r = 0; r < kRows; ++r) out[r][0] = sums[r][0], out[r][1] = sums[r][1];
  }
};

// Activations rounded to 16 bits, with one scale for each row and weight group. A group's sum is an exact 32-bit
// integer: unlike a byte multiply-add, nothing here can saturate.
template <int kBits>
struct IntegerTile {
  const int16_t* x;
  const float* x_scales;
  int inputs;
  int group_size;

  template <int kRows>
  __attribute__((noinline)) void multiply(int64_t row, const char* panel, Prefetch ahead, Floats (*out)[2]) const {
    constexpr int kPairBytes = 2 * kPanel * kBits / 8;
    constexpr int kTurnPairs = std::max(kBits == 4 ? 2 : 1, kTurnBytes / kPairBytes);
    const int64_t stride = inputs, groups = inputs / group_size;
    const int16_t* values = x + row * stride;
    TP_UNROLL for (int r = 0; r < kRows; ++r) out[r][0] = out[r][1] = Floats{};
    for (int64_t group = 0; group < groups; ++group) {
      const Half* scales = reinterpret_cast<const Half*>(panel);
      panel += kScaleBytes;
      ahead.address += ahead.stride * kScaleBytes / kTurnBytes;
      Ints sums[kRows][2] = {};
      for (const int16_t* end = values + group_size; values < end; values += 2 * kTurnPairs) {
        ahead.step();
        TP_UNROLL for (int pair = 0; pair < kTurnPairs; ++pair) {
          const Shorts low = weights(panel, pair, 0), high = weights(panel, pair, 1);
          TP_UNROLL for (int r = 0; r < kRows; ++r) {
            const Shorts value = (Shorts)(load_as<int32_t>(values + r * stride + 2 * pair) + Ints{});
            sums[r][0] = dot_pairs(value, low, sums[r][0]);
            sums[r][1] = dot_pairs(value, high, sums[r][1]);
          }
        }
        panel += kTurnPairs * kPairBytes;
      }
      TP_UNROLL for (int half = 0; half < 2; ++half) {
        const Floats weight_scale = load(scales + half * kLanes);
        TP_UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats scale = weight_scale * x_scales[(row + r) * groups + group];
          out[r][half] = fma(__builtin_convertvector(sums[r][half], Floats), scale, out[r][half]);
        }
      }
    }
  }

  // One half of the panel's outputs, for one pair of inputs.
  static TP_INLINE Shorts weights(const char* turn, int pair, int half) {
    if constexpr (kBits == 8) return load_bytes(turn + (2 * pair + half) * kPanel);
    const auto words = load_as<UnsignedShorts>(turn + pair / 2 * sizeof(Shorts));
    return (Shorts)(words << (12 - 8 * (pair % 2) - 4 * half)) >> 12;
  }
};

}  // namespace tp
