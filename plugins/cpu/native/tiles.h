// The inner loops of a matrix product: a tile of a few rows of activations times one panel of weights.
//
// A tile is first packed as [chunk of inputs][row][input], so that a loop reads it through one pointer.
// Each output is one chain of multiply-adds along the inputs, so its bits do not depend on the tile that it is in.
#pragma once

#include "matrix.h"

namespace tp {

// Two sums a row, two vectors of weights and a broadcast fill the vector registers.
#if defined(TOKENPLANE_AVX512)
constexpr int kTileRows = 12;
#elif defined(TOKENPLANE_NEON)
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
        // A panel of 32 outputs is larger than the first-level cache, so it gets there in two moves.
        prefetch_near<kLanes == 16 ? 2 : 3>(ahead, 0);
        if (kLanes == 16) prefetch_near(at[0], offset + line + 512);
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
  static constexpr int kMostRows = kTileRows;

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

// Activations are rounded to integers from -64 to 64, so that a multiply-add of two bytes with unsigned weights cannot
// saturate. To make up for the lost bit each quad, or four inputs, has an integer step of its own, which is applied by
// the multiply that widens the sums. So a value is quad * step * scale, and a group's sum is an exact integer.
template <int kBits>
struct IntegerTile {
  static constexpr int kStreams = 3;
  static constexpr int kAhead = 512;
  static constexpr int kMostRows = kLanes == 8 ? 5 : kTileRows;  // The steps take one more register.
  static constexpr int kLargest = 64, kLargestStep = 2048;       // A group of 64 then stays within 31 bits.

  struct Chunk {
    uint32_t quads[kChunk / 4];
    uint32_t steps[kChunk / 4];
  };
  // These follow the tile's chunks, as [group][row].
  struct Group {
    float scale;
    uint32_t start;  // What cancels the offset that made the weights unsigned.
  };

  int inputs;
  int group_size;
  int groups = inputs / group_size;

  size_t row_bytes() const {
    return ceil_div<size_t>(inputs / kChunk * sizeof(Chunk) + groups * sizeof(Group), kLine) * kLine;
  }

  void pack(const float* x, int rows, char* packed) const {
    Chunk* chunks = reinterpret_cast<Chunk*>(packed);
    Group* group = reinterpret_cast<Group*>(chunks + inputs / kChunk * rows);
    for (int64_t start = 0; start < inputs; start += group_size) {
      for (int64_t r = 0; r < rows; ++r)
        *group++ = round_group(x + r * inputs + start, rows, chunks + start / kChunk * rows + r);
    }
  }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(const char* packed, Panels<kPanels> panels, Floats (*out)[kRows][2]) const {
    constexpr int kQuadBytes = 4 * kPanel * kBits / 8;
    const Chunk* chunk = reinterpret_cast<const Chunk*>(packed);
    const Group* group = reinterpret_cast<const Group*>(chunk + inputs / kChunk * kRows);
    const int group_chunks = group_size / kChunk;
    TP_UNROLL for (int p = 0; p < kPanels; ++p) clear(out[p]);
    for (int left = groups; left > 0; --left, group += kRows) {
      const Panels<kPanels> scales = panels;
      panels.template prefetch<kScaleBytes, kAhead>(0);
      panels.skip(kScaleBytes);
      Words sums[kPanels][kRows][2];
      TP_UNROLL for (int p = 0; p < kPanels; ++p) {
        TP_UNROLL for (int r = 0; r < kRows; ++r) sums[p][r][0] = sums[p][r][1] = spread(group[r].start);
      }
      int chunks = group_chunks;
      do {
        TP_UNROLL for (int q = 0; q < kChunk / 4; ++q) {
          panels.template prefetch<kQuadBytes, kAhead>(q * kQuadBytes);
          TP_UNROLL for (int p = 0; p < kPanels; ++p) {
            const Words low = weights(panels.at[p] + q * kQuadBytes, 0),
                        high = weights(panels.at[p] + q * kQuadBytes, 1);
            TP_UNROLL for (int r = 0; r < kRows; ++r) {
              const Words quad = spread(chunk[r].quads[q]), steps = spread(chunk[r].steps[q]);
              accumulate_quads(sums[p][r][0], low, quad, steps);
              accumulate_quads(sums[p][r][1], high, quad, steps);
            }
          }
        }
        panels.skip(kChunk / 4 * kQuadBytes);
        chunk += kRows;
      } while (--chunks);
      TP_UNROLL for (int p = 0; p < kPanels; ++p) {
        TP_UNROLL for (int half = 0; half < 2; ++half) {
          const Floats weight_scale = load(reinterpret_cast<const Half*>(scales.at[p]) + half * kLanes);
          TP_UNROLL for (int r = 0; r < kRows; ++r) {
            const Floats sum = __builtin_convertvector((Ints)sums[p][r][half], Floats);
            out[p][r][half] = fma(sum, weight_scale * group[r].scale, out[p][r][half]);
          }
        }
      }
    }
  }

  TP_INLINE Group round_group(const float* x, int rows, Chunk* chunk) const {
    // Magnitudes compare as integers, and NaN is then the largest, so it reaches the scale and the result.
    Ints peaks{};
    for (int k = 0; k < group_size; k += kLanes) {
      const Ints magnitudes = load_as<Ints>(x + k) & 0x7fffffff;
      peaks = magnitudes > peaks ? magnitudes : peaks;
    }
    const int32_t bits = max_lanes(peaks);
    const float peak = std::max(load_as<float>(&bits), 1e-33f);  // The floor keeps its inverse finite.
    const Floats inverse = splat(kLargestStep / peak);
    Floats totals{};  // Of whole numbers, and below 2^24, so it is exact.
    for (int k = 0; k < group_size; k += kChunk, chunk += rows) {
      TP_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
        const Floats value = load(x + k + i) * inverse;
        Floats largest = maximum(value, -value);
        largest = maximum(largest, exchange<1>(largest));
        largest = maximum(largest, exchange<2>(largest));
        const Floats step_bits = (largest + 0.501f) + kRounder, step = step_bits - kRounder;
        const Floats quad_bits = fma(value / step, splat(kLargest), splat(kRounder));
        totals = fma(quad_bits - kRounder, step, totals);
        store_bytes(chunk->quads + i / 4, (Ints)((Words)quad_bits << 24) >> 24);
        const Words steps = (Words)step_bits << 16 | ((Words)step_bits & 0xffff);
        TP_UNROLL for (int lane = 0; lane < kLanes; lane += 4) chunk->steps[(i + lane) / 4] = steps[lane];
      }
    }
    const float total = sum_lanes(totals);
    const uint32_t start = total == total ? -uint32_t(int32_t(total)) << (kBits - 1) : 0;
    return {peak * (1.0f / kLargest / kLargestStep), start};
  }

  // Each lane takes the value of the one whose index differs from its own by the bit kBit.
  template <int kBit>
  static TP_INLINE Floats exchange(Floats x) {
    Floats exchanged;
    TP_UNROLL for (int lane = 0; lane < kLanes; ++lane) exchanged[lane] = x[lane ^ kBit];
    return exchanged;
  }

  static TP_INLINE Words spread(uint32_t word) { return word + Words{}; }

  // One half of the panel's outputs, for one quad.
  static TP_INLINE Words weights(const char* quad, int half) {
    if constexpr (kBits == 8) return load_as<Words>(quad + half * sizeof(Words));
    return load_as<Words>(quad) >> 4 * half & 0x0f0f0f0f;
  }
};

}  // namespace tp
