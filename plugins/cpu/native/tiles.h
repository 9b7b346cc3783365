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

// The inputs that one task packs: the slice `index` of `count`. It holds whole runs of any format.
struct Slice {
  static constexpr int kMost = 8, kUnit = 64;

  int index, count;
  int first, end;

  static Slice of(int inputs, int index, int count) {
    const int length = ceil_div(inputs, count * kUnit) * kUnit;
    return {index, count, std::min(inputs, index * length), std::min(inputs, (index + 1) * length)};
  }
};

// Where a loop is in each of the panels that it reads side by side.
// A tile takes it by reference. Copying it for the call would wait for the stores of the tile before.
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
        prefetch_streams<kAhead>(offset + line);
      }
    }
  }

  // As `prefetch`, for a panel that is in the cache and that many tiles share, so that one line is enough.
  template <int kBytes>
  TP_INLINE void prefetch_once() {
    prefetch_near<2>(ahead, 0);
    ahead += stride * ceil_div(kBytes, kLine);
  }

  template <int kAhead>
  TP_INLINE void prefetch_streams(size_t offset) const {
    TP_UNROLL for (int p = 0; p < kCount; ++p) prefetch_near(at[p], offset + kAhead);
  }

  TP_INLINE void skip(int bytes) { TP_UNROLL for (int p = 0; p < kCount; ++p) at[p] += bytes; }
};

TP_INLINE void widen_pairs(Words bfloats, Floats& low, Floats& high) {
  low = (Floats)(bfloats << 16);
  high = (Floats)(bfloats & 0xffff0000);
}

// Adds the share of input `k` of a packed chunk to each row's sums.
template <int kRows>
TP_INLINE void add_input(Floats (&sums)[kRows][2], const float* values, int k, Floats low, Floats high) {
  TP_UNROLL for (int r = 0; r < kRows; ++r) {
    const Floats value = splat_element(values + r * kChunk, k);
    accumulate(sums[r][0], value, low);
    accumulate(sums[r][1], value, high);
  }
}

template <class T>
TP_INLINE void load_weights(const T* from, Floats& low, Floats& high) {
  if constexpr (std::is_same_v<T, BFloat>) {
    widen_pairs(load_as<Words>(from), low, high);
  } else {
    low = load(from);
    high = load(from + kLanes);
  }
}

template <class T>
struct FloatTile {
  static constexpr int kMostRows = kTileRows;

  // With so little arithmetic the hardware's prefetcher keeps up, and software prefetches only slow it.
  static constexpr int streams(int rows) { return std::min(4, kTileRows / rows); }

  int inputs;

  size_t panel_bytes() const { return sizeof(T) * kPanel * inputs; }
  size_t row_bytes() const { return ceil_div(inputs, kChunk) * kChunk * sizeof(float); }

  void pack(const float* const* x, int rows, Slice slice, char* packed) const {
    float* to = reinterpret_cast<float*>(packed) + int64_t{slice.first} * rows;
    for (int k = slice.first; k < slice.end; k += kChunk) {
      for (int64_t r = 0; r < rows; ++r, to += kChunk) {
        TP_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
          if (k + i < inputs) store(to + i, load_first(x[r] + k + i, inputs - k - i));
        }
      }
    }
  }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(const char* packed, const Panels<kPanels>& from,
                                          Floats (*out)[kRows][2]) const {
    Panels<kPanels> panels = from;
    constexpr int kInputBytes = kPanel * sizeof(T);
    const float* values = reinterpret_cast<const float*>(packed);
    Floats sums[kPanels][kRows][2];
    clear(sums);
    const auto take = [&](int k) __attribute__((always_inline)) {
      TP_UNROLL for (int p = 0; p < kPanels; ++p) {
        Floats low, high;
        load_weights(reinterpret_cast<const T*>(panels.at[p]) + k * kPanel, low, high);
        add_input(sums[p], values, k, low, high);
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

}  // namespace tp
