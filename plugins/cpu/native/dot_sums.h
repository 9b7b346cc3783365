// How a tile's integer sums lie in its vectors, and how a chunk of inputs is added to them.
//
// A tile has two vectors for each row of each panel, one for each half of the panel's outputs.
#pragma once

#include "groups.h"

namespace tp {

// Each row has its own vectors, and takes one dot-product instruction for each four inputs.
struct SingleRows {
  // Stores 16 rounded inputs in a chunk, which is [row][input].
  static TP_INLINE void store_inputs(char* chunk, int row, int /*rows*/, const int8_t* inputs) {
    std::memcpy(chunk + row * kChunk, inputs, kChunk);
  }

  // For each lane of vector `r`, the value of its row, from an array with a value for each row.
  template <int kRows>
  static TP_INLINE Words by_row(const char* values, int r) {
    return spread(load_as<uint32_t>(values + r * sizeof(uint32_t)));
  }

  // For each lane of vector `r`, the value of its output, from a vector for half of the panel.
  template <int kRows>
  static TP_INLINE Floats by_output(Floats values, int /*r*/) {
    return values;
  }

  // Adds a chunk's products, from row kFirst on. `weights(p, vector)` gives one of a panel's eight vectors of bytes.
  template <int kFirst = 0, int kPanels, int kRows, class Weights>
  static TP_INLINE void add_chunk(Words (&sums)[kPanels][kRows][2], const char* chunk, Weights weights) {
    TP_UNROLL for (int quad = 0; quad < kChunk / 4; ++quad) add_quad<kFirst>(sums, chunk, quad, weights);
  }

  template <int kFirst, int kPanels, int kRows, class Weights>
  static TP_INLINE void add_quad(Words (&sums)[kPanels][kRows][2], const char* chunk, int quad, Weights weights) {
    TP_UNROLL for (int p = 0; p < kPanels; ++p) {
      const Words low = weights(p, 2 * quad), high = weights(p, 2 * quad + 1);
      // With 16 registers, there are none in which to keep several rows' inputs from one panel to the next.
      if (kRegisters == 16 && kRows > 1 && p > 0) chunk = afresh(chunk);
      TP_UNROLL for (int r = kFirst; r < kRows; ++r) accumulate_dots(sums[p][r], low, high, chunk + r * kChunk, quad);
    }
  }

  // Gives each row its own vectors of the finished outputs.
  template <int kRows>
  static TP_INLINE void separate_rows(Floats (&)[kRows][2]) {}
};

#if defined(TOKENPLANE_NEON_I8MM)
// i8mm multiplies eight inputs of two outputs by those of two rows. So two rows share their vectors: each vector holds
// [two outputs][two rows], with the lower two outputs of a half in the even row's place. An odd last row stays single.
struct PairedRows {
  // The weights must first be interleaved, which takes as long as one pair of rows saves.
  static constexpr int paired(int rows) { return rows < 4 ? 0 : rows / 2 * 2; }

  // A pair's part of a chunk is [eight inputs][row][input].
  static TP_INLINE void store_inputs(char* chunk, int row, int rows, const int8_t* inputs) {
    if (row >= paired(rows)) return SingleRows::store_inputs(chunk, row, rows, inputs);
    char* to = chunk + row / 2 * 2 * kChunk + row % 2 * 8;
    std::memcpy(to, inputs, 8);
    std::memcpy(to + 16, inputs + 8, 8);
  }

  template <int kRows>
  static TP_INLINE Words by_row(const char* values, int r) {
    if (r >= paired(kRows)) return SingleRows::by_row<kRows>(values, r);
    return (Words)vdupq_n_u64(load_as<uint64_t>(values + r / 2 * sizeof(uint64_t)));
  }

  template <int kRows>
  static TP_INLINE Floats by_output(Floats values, int r) {
    if (r >= paired(kRows)) return values;
    return r % 2 ? vzip2q_f32(values, values) : vzip1q_f32(values, values);
  }

  template <int kPanels, int kRows, class Weights>
  static TP_INLINE void add_chunk(Words (&sums)[kPanels][kRows][2], const char* chunk, Weights weights) {
    constexpr int kPaired = paired(kRows);
    TP_UNROLL for (int quad = 0; quad < kChunk / 4; quad += 2) {
      SingleRows::add_quad<kPaired>(sums, chunk, quad, weights);
      SingleRows::add_quad<kPaired>(sums, chunk, quad + 1, weights);
      TP_UNROLL for (int p = 0; p < kPanels; ++p) {
        TP_UNROLL for (int half = 0; half < 2; ++half) {
          const Words first = weights(p, 2 * quad + half), second = weights(p, 2 * quad + 2 + half);
          const Words lower = vzip1q_u32(first, second), upper = vzip2q_u32(first, second);
          TP_UNROLL for (int r = 0; r < kPaired; r += 2) {
            const Words inputs = load_as<Words>(chunk + r * kChunk + quad * 8);
            accumulate_block(sums[p][r][half], lower, inputs);
            accumulate_block(sums[p][r + 1][half], upper, inputs);
          }
        }
      }
    }
  }

  template <int kRows>
  static TP_INLINE void separate_rows(Floats (&out)[kRows][2]) {
    constexpr int kPaired = paired(kRows);
    TP_UNROLL for (int r = 0; r < kPaired; r += 2) {
      TP_UNROLL for (int half = 0; half < 2; ++half) {
        const Floats lower = out[r][half], upper = out[r + 1][half];
        out[r][half] = vuzp1q_f32(lower, upper);
        out[r + 1][half] = vuzp2q_f32(lower, upper);
      }
    }
  }
};

using DotSums = PairedRows;
#else
using DotSums = SingleRows;
#endif

}  // namespace tp
