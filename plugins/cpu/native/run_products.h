// The general tile's arithmetic for weights of any width: it sums each run's products in 32 bits.
#pragma once

#include <numeric>

#include "stepped_tile.h"
#include "terms.h"

namespace tp {

struct RunProducts {
  static constexpr int kMostRows = Rounding::kMostRows;

  // These follow the chunks, as [run][row]. A run is the inputs that are rounded together: a group, or a part of one.
  struct Run {
    float scale;
    uint32_t start;  // What cancels the bias that made the weights unsigned.
    float sum;       // Of the rounded inputs, which the offsets multiply.
  };

  int inputs;
  int run_size;
  uint32_t bias;
  bool has_offsets;  // A zero point becomes one.

  static RunProducts of(const Matrix& matrix) {
    const Format& format = matrix.format;
    const int run_size = std::gcd(format.group_size, Rounding::longest_run(format.bits));
    return {matrix.inputs, run_size, uint32_t(format.has_codebook ? 128 : format.value_bias()),
            format.has_offsets || format.has_zeros};
  }

  size_t row_bytes() const {
    const size_t bytes = inputs / kChunk * sizeof(Rounding::Chunk) + inputs / run_size * sizeof(Run);
    return ceil_div<size_t>(bytes, kLine) * kLine;
  }

  void pack(const float* const* x, int rows, Slice slice, char* packed) const {
    auto* chunks = reinterpret_cast<Rounding::Chunk*>(packed);
    Run* run = reinterpret_cast<Run*>(chunks + int64_t{inputs} / kChunk * rows) + slice.first / run_size * rows;
    for (int64_t start = slice.first; start < slice.end; start += run_size) {
      for (int64_t r = 0; r < rows; ++r) {
        const Rounded rounded = Rounding::round(x[r] + start, run_size, chunks + start / kChunk * rows + r, rows);
        *run++ = {rounded.scale, -uint32_t(rounded.total) * bias, rounded.total * rounded.scale};
      }
    }
  }

  // As general_tile.h describes.
  template <int kBits, int kRows, int kPanels, class Level, class ForEachRun>
  TP_INLINE void multiply_runs(const char* packed, Panels<kPanels>& panels, Level level, Floats (*out)[kRows][2],
                               ForEachRun for_each_run) const {
    auto* chunk = reinterpret_cast<const Rounding::Chunk*>(packed);
    const Run* run = reinterpret_cast<const Run*>(chunk + int64_t{inputs} / kChunk * kRows);
    const int run_chunks = run_size / kChunk;
    const bool with_offsets = has_offsets;
    TP_UNROLL for (int p = 0; p < kPanels; ++p) clear(out[p]);
    for_each_run([&](const Terms<kPanels>& terms) TP_INLINE_LAMBDA {
      Words sums[kPanels][kRows][2];
      sum_run<kBits>(panels, run, chunk, run_chunks, sums, level);
      with_offsets ? add_run<true>(terms, run, sums, out) : add_run<false>(terms, run, sums, out);
      run += kRows;
    });
  }

  // Sums one run's products exactly, and moves `panels` and `chunk` past it.
  template <int kBits, int kRows, int kPanels, class Level>
  static TP_INLINE void sum_run(Panels<kPanels>& panels, const Run* run, const Rounding::Chunk*& chunk, int chunks,
                                Words (&sums)[kPanels][kRows][2], Level level) {
    TP_UNROLL for (int p = 0; p < kPanels; ++p) {
      TP_UNROLL for (int r = 0; r < kRows; ++r) sums[p][r][0] = sums[p][r][1] = spread(run[r].start);
    }
    do {
      panels.template prefetch<kBits * sizeof(Words), kIntegersAhead>(0);
      TP_UNROLL for (int q = 0; q < kChunk / 4; ++q) {
        TP_UNROLL for (int p = 0; p < kPanels; ++p) {
          const Words low = level(load_values<kBits>(panels.at[p], 2 * q));
          const Words high = level(load_values<kBits>(panels.at[p], 2 * q + 1));
          TP_UNROLL for (int r = 0; r < kRows; ++r) Rounding::accumulate(sums[p][r], low, high, chunk[r], q);
        }
      }
      panels.skip(kBits * sizeof(Words));
      chunk += kRows;
    } while (--chunks);
  }

  // Scales one run's sums, and adds them to the outputs.
  template <bool kOffsets, int kRows, int kPanels>
  static TP_INLINE void add_run(const Terms<kPanels>& terms, const Run* run, const Words (&sums)[kPanels][kRows][2],
                                Floats (*out)[kRows][2]) {
    TP_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats scale = splat(run[r].scale), sum = splat(run[r].sum);
      terms.for_each_half([&](int p, int half) TP_INLINE_LAMBDA {
        const Floats product = __builtin_convertvector((Ints)sums[p][r][half], Floats) * scale;
        const Floats total = fma(product, terms.scales[p][half], out[p][r][half]);
        out[p][r][half] = kOffsets ? fma(sum, terms.offsets[p][half], total) : total;
      });
    }
  }
};

}  // namespace tp
