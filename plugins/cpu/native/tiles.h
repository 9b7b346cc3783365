// The inner loops of a matrix product: a tile of a few rows of activations times one panel of weights.
//
// A tile is first packed as [chunk of inputs][row][input], so that a loop reads it through one pointer.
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

constexpr int kChunk = 16;
constexpr int kLine = 64;

// Where a loop is in each of the panels that it reads side by side.
template <int kCount>
struct Panels {
  const char* at[kCount];
  // With one panel: the weights that a later tile needs, and how far to go in them for each line that is read.
  uintptr_t ahead = 0;
  size_t stride = 0;

  // The loop is about to read kBytes from `offset`. Several streams are each fetched kAhead bytes on, if at all.
  template <int kBytes, int kAhead>
  TP_INLINE void prefetch(int offset) {
    TP_UNROLL for (int line = 0; line < kBytes; line += kLine) {
      if ((offset + line) % kLine) continue;
      if constexpr (kCount == 1) {
        prefetch_near(ahead, 0);
        ahead += stride;
      } else if constexpr (kAhead > 0) {
        TP_UNROLL for (int p = 0; p < kCount; ++p) prefetch_near(at[p], offset + line + kAhead);
      }
    }
  }

  TP_INLINE void skip(int bytes) { TP_UNROLL for (int p = 0; p < kCount; ++p) at[p] += bytes; }
};

template <class T>
TP_INLINE void load_weights(const T* from, Floats& low, Floats& high) {
  if constexpr (std::is_same_v<T, BFloat>) {
    const Words pairs = load_as<Words>(from);
    low = (Floats)(pairs << 16);
    high = (Floats)(pairs & 0xffff0000);
  } else {
    low = load(from);
    high = load(from + kLanes);
  }
}

template <class T>
struct FloatTile {
  // With so little arithmetic the hardware's prefetcher keeps up, and software prefetches only slow it.
  static constexpr int kStreams = 4;

  int inputs;

  size_t row_bytes() const { return ceil_div(inputs, kChunk) * kChunk * sizeof(float); }

  void pack(const float* x, int rows, char* packed) const {
    float* to = reinterpret_cast<float*>(packed);
    for (int k = 0; k < inputs; k += kChunk) {
      for (int64_t r = 0; r < rows; ++r, to += kChunk) {
        TP_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
          if (k + i < inputs) store(to + i, load_first(x + r * inputs + k + i, inputs - k - i));
        }
      }
    }
  }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(const char* packed, Panels<kPanels> panels, Floats (*out)[kRows][2]) const {
    constexpr int kInputBytes = kPanel * sizeof(T);
    const float* values = reinterpret_cast<const float*>(packed);
    Floats sums[kPanels][kRows][2];
    clear(sums);
    const auto take = [&](int k) __attribute__((always_inline)) {
      TP_UNROLL for (int p = 0; p < kPanels; ++p) {
        Floats low, high;
        load_weights(reinterpret_cast<const T*>(panels.at[p]) + k * kPanel, low, high);
        TP_UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats value = splat(values[r * kChunk + k]);
          accumulate(sums[p][r][0], value, low);
          accumulate(sums[p][r][1], value, high);
        }
      }
    };
    for (int chunks = inputs / kChunk; chunks > 0; --chunks, values += kChunk * kRows) {
      TP_UNROLL for (int k = 0; k < kChunk; ++k) {
        panels.template prefetch<kInputBytes, 0>(k * kInputBytes);
        take(k);
      }
      panels.skip(kChunk * kInputBytes);
    }
    for (int k = 0; k < inputs % kChunk; ++k) take(k);
    TP_UNROLL for (int p = 0; p < kPanels; ++p) {
      TP_UNROLL for (int r = 0; r < kRows; ++r) out[p][r][0] = sums[p][r][0], out[p][r][1] = sums[p][r][1];
    }
  }
};

// Activations are rounded to 16 bits, with a scale for each row and weight group, stored after the tile's values.
// A group's sum is an exact 32-bit integer: unlike a multiply-add of bytes, nothing here can saturate.
template <int kBits>
struct IntegerTile {
  static constexpr int kStreams = 3;
  static constexpr int kAhead = 512;

  int inputs;
  int group_size;
  int groups = inputs / group_size;

  size_t row_bytes() const {
    return ceil_div<size_t>(inputs * sizeof(int16_t) + groups * sizeof(float), kLine) * kLine;
  }

  void pack(const float* x, int rows, char* packed) const {
    int16_t* values = reinterpret_cast<int16_t*>(packed);
    float* scales = reinterpret_cast<float*>(values + int64_t{rows} * inputs);
    for (int64_t start = 0; start < inputs; start += group_size) {
      for (int64_t r = 0; r < rows; ++r) {
        *scales++ = round_group(x + r * inputs + start, rows, values + start * rows + r * kChunk);
      }
    }
  }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(const char* packed, Panels<kPanels> panels, Floats (*out)[kRows][2]) const {
    constexpr int kPairBytes = 2 * kPanel * kBits / 8;
    const int16_t* values = reinterpret_cast<const int16_t*>(packed);
    const float* row_scales = reinterpret_cast<const float*>(values + int64_t{kRows} * inputs);
    const int chunks = group_size / kChunk;
    TP_UNROLL for (int p = 0; p < kPanels; ++p) clear(out[p]);
    for (int left = groups; left > 0; --left, row_scales += kRows) {
      const Panels<kPanels> scales = panels;
      panels.template prefetch<kScaleBytes, kAhead>(0);
      panels.skip(kScaleBytes);
      Ints sums[kPanels][kRows][2];
      clear(sums);
      int chunk = chunks;
      do {
        TP_UNROLL for (int pair = 0; pair < kChunk / 2; ++pair) {
          panels.template prefetch<kPairBytes, kAhead>(pair * kPairBytes);
          TP_UNROLL for (int p = 0; p < kPanels; ++p) {
            const Shorts low = weights(panels.at[p], pair, 0), high = weights(panels.at[p], pair, 1);
            TP_UNROLL for (int r = 0; r < kRows; ++r) {
              accumulate_pairs(sums[p][r][0], sums[p][r][1], values + r * kChunk + 2 * pair, low, high);
            }
          }
        }
        panels.skip(kChunk / 2 * kPairBytes);
        values += kChunk * kRows;
      } while (--chunk);
      TP_UNROLL for (int p = 0; p < kPanels; ++p) {
        TP_UNROLL for (int half = 0; half < 2; ++half) {
          const Floats weight_scale = load(reinterpret_cast<const Half*>(scales.at[p]) + half * kLanes);
          TP_UNROLL for (int r = 0; r < kRows; ++r) {
            const Floats sum = __builtin_convertvector(sums[p][r][half], Floats);
            out[p][r][half] = fma(sum, weight_scale * row_scales[r], out[p][r][half]);
          }
        }
      }
    }
  }

  // Returns the group's scale.
  TP_INLINE float round_group(const float* x, int rows, int16_t* rounded) const {
    using Narrow = int16_t __attribute__((vector_size(2 * kLanes)));
    // Magnitudes compare as integers, and NaN is then the largest, so it reaches the scale and the result.
    Ints peaks{};
    for (int k = 0; k < group_size; k += kLanes) {
      const Ints magnitudes = load_as<Ints>(x + k) & 0x7fffffff;
      peaks = magnitudes > peaks ? magnitudes : peaks;
    }
    const int32_t bits = max_lanes(peaks);
    const float peak = std::max(load_as<float>(&bits), 1e-33f);  // The floor keeps its inverse finite.
    const Floats inverse = splat(32767 / peak);
    for (int k = 0; k < group_size; k += kChunk) {
      TP_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
        const Ints nearest = (Ints)fma(load(x + k + i), inverse, splat(kRounder));
        store(rounded + k * rows + i, __builtin_convertvector(nearest, Narrow));
      }
    }
    return peak * (1.0f / 32767);
  }

  // One half of the panel's outputs, for one pair of a chunk's inputs.
  static TP_INLINE Shorts weights(const char* chunk, int pair, int half) {
    if constexpr (kBits == 8) return load_bytes(chunk + (2 * pair + half) * kPanel);
    const auto words = load_as<UnsignedShorts>(chunk + pair / 2 * sizeof(Shorts));
    return (Shorts)(words << (12 - 8 * (pair % 2) - 4 * half)) >> 12;
  }
};

}  // namespace tp
