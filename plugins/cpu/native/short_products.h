// The general tile's arithmetic for narrow weights, on a processor that cannot sum bytes straight into 32 bits.
//
// Inputs are rounded to integers from -127 to 127, in runs of 16 or 32. A weight of a few bits times such an input is
// so small that a whole run's products add up in the two 16-bit halves of a lane. They are widened once for the run.
//
// The multiply that widens them also applies the run's integer step. So an input is `value * step * scale`, where the
// scale belongs to the whole row, and is applied last.
#pragma once

#include <cmath>

#include "groups.h"
#include "simd/short_sums.h"
#include "terms.h"

namespace tp {

struct ShortProducts {
  static constexpr int kMostRows = kTileRows;
  static constexpr int kLargest = 127, kLargestStep = INT16_MAX;
  // A whole step below this would waste too much of the inputs' range. Such a run gets a fraction instead.
  static constexpr int kSmallestStep = 16;

  // A packed tile is this header, and then for each run its [row] of `Run` and its [row][run_size] values.
  struct alignas(16) Header {
    float scales[kMostRows];
    bool has_fractions[Slice::kMost];  // For each slice that it was packed in.
  };

  static_assert(sizeof(Header::has_fractions) == sizeof(uint64_t));

  struct Run {
    uint32_t start;  // For each half of a lane, what cancels the bias that made the weights unsigned.
    uint32_t steps;  // The step, in both halves.
    float sum;       // Of the values, times their step and fraction. The offsets multiply it.
    float fraction;  // A further factor. It is exactly 1 unless the run is thousands of times smaller than its row.
  };

  int inputs;
  int run_size;  // 0 if the weights are too wide.
  uint32_t bias;
  bool has_offsets;  // A zero point becomes one.

  static ShortProducts of(const Matrix& matrix) {
    const Format& format = matrix.format;
    int bias = format.value_bias();
    int largest = format.has_offsets ? (1 << format.bits) - 1 : bias;
    if (format.has_codebook) {
      const auto [lowest, highest] = std::minmax_element(format.codebook, format.codebook + 16);
      bias = largest = std::max(std::abs(*lowest), std::abs(*highest));
    }
    const auto fits = [&](int size) {
      return format.group_size % size == 0 && size / 2 * largest * kLargest <= INT16_MAX;
    };
    int run_size = 2 * kChunk;
    while (run_size > 0 && !fits(run_size)) run_size -= kChunk;
    return {matrix.inputs, run_size, uint32_t(bias), format.has_offsets || format.has_zeros};
  }

  size_t row_bytes() const {
    return ceil_div<size_t>(sizeof(Header) + inputs + inputs / run_size * sizeof(Run), kLine) * kLine;
  }

  void pack(const float* const* x, int rows, Slice slice, char* packed) const {
    Header& header = *reinterpret_cast<Header*>(packed);
    header.has_fractions[slice.index] = false;
    if (slice.index == 0) std::fill(header.has_fractions + slice.count, std::end(header.has_fractions), false);
    for (int r = 0; r < rows; ++r) {
      with_constant<2>(run_size / kChunk,
                       [&](auto chunks) TP_INLINE_LAMBDA { pack_row<chunks * kChunk>(x[r], r, rows, slice, header); });
    }
  }

  // As general_tile.h describes.
  template <int kBits, int kRows, int kPanels, class Level, class ForEachRun>
  TP_INLINE void multiply_runs(const char* packed, Panels<kPanels>& panels, Level level, Floats (*out)[kRows][2],
                               ForEachRun for_each_run) const {
    constexpr int kMostChunks = kBits == 6 ? 1 : 2;
    with_constant<kMostChunks>(run_size / kChunk, [&](auto chunks) TP_INLINE_LAMBDA {
      multiply_runs_of<chunks * kChunk, kBits>(
          packed, panels, level, out, has_offsets, bias != 0, [&](auto take) TP_INLINE_LAMBDA {
            for_each_run([&](const Terms<kPanels>& terms) TP_INLINE_LAMBDA {
              take([&]() TP_INLINE_LAMBDA -> const Terms<kPanels>& { return terms; });
            });
          });
    });
  }

  // The same for runs of kSize. Here `take` is given a function that reads the terms.
  template <int kSize, int kBits, int kRows, int kPanels, class Level, class ForEachRun>
  TP_INLINE void multiply_runs_of(const char* packed, Panels<kPanels>& panels, Level level, Floats (*out)[kRows][2],
                                  bool with_offsets, bool with_bias, ForEachRun for_each_run) const {
    const Header& header = *reinterpret_cast<const Header*>(packed);
    const bool with_fractions = load_as<uint64_t>(header.has_fractions) != 0;
    const char* at = packed + sizeof(Header);
    Floats totals[kPanels][kRows][2];
    clear(totals);
    for_each_run([&](auto read_terms) TP_INLINE_LAMBDA {
      const Run* run = reinterpret_cast<const Run*>(at);
      Words sums[kPanels][kRows][2];
      sum_run<kSize, kBits>(panels, run, with_bias, level, sums);
      const Terms<kPanels>& terms = read_terms();
      if (__builtin_expect(with_fractions, false)) {
        add_run<true>(terms, run, sums, with_offsets, totals);
      } else if (with_offsets) {
        add_run<false>(terms, run, sums, true, totals);
      } else {
        add_run<false>(terms, run, sums, false, totals);
      }
      at += kRows * (sizeof(Run) + kSize);
    });
    TP_UNROLL for (int r = 0; r < kRows; ++r) {
      Terms<kPanels>::for_each_half([&](int p, int half)
                                        TP_INLINE_LAMBDA { out[p][r][half] = totals[p][r][half] * header.scales[r]; });
    }
  }

 private:
  template <int kSize>
  TP_INLINE void pack_row(const float* x, int row, int rows, Slice slice, Header& header) const {
    const float row_peak = group_peak(x, inputs), to_steps = kLargestStep / row_peak;
    if (slice.index == 0) header.scales[row] = row_peak * (1.0f / kLargest / kLargestStep);
    char* at = reinterpret_cast<char*>(&header + 1) + slice.first / kSize * rows * (sizeof(Run) + kSize);
    for (int k = slice.first; k < slice.end; k += kSize, at += rows * (sizeof(Run) + kSize)) {
      const float peak = group_peak(x + k, kSize), exact_step = peak * to_steps;
      // Written so that NaN, which spoils the row through its scale, gives a step too.
      int step = exact_step < kLargestStep ? int(exact_step) + 1 : kLargestStep;
      float fraction = 1, inverse = to_steps / step * kLargest;
      if (exact_step < kSmallestStep) {
        step = 1, fraction = exact_step, inverse = kLargest / peak;
        header.has_fractions[slice.index] = true;
      }
      char* values = at + rows * sizeof(Run) + row * kSize;
      Words totals{};
      TP_UNROLL for (int i = 0; i < kSize; i += kLanes) {
        const Words value = (Words)fma(load(x + k + i), splat(inverse), splat(kRounder)) - (Words)splat(kRounder);
        totals += value;
        store_bytes(values + i, (Ints)value);
      }
      // The first two inputs of each four go to the low half of a lane, and the others to the high half.
      totals += exchange<1>(totals);
      if constexpr (kLanes > 4) totals += exchange<4>(totals);
      if constexpr (kLanes > 8) totals += exchange<8>(totals);
      const uint32_t low = totals[0], high = totals[2];
      const uint32_t start = (-low * bias & 0xffff) | -high * bias << 16;
      reinterpret_cast<Run*>(at)[row] = {start, step * 0x10001u, float(int32_t(low + high)) * step * fraction,
                                         fraction};
    }
  }

  // Sums one run's products, and moves `panels` past it. The sums may wrap around on the way, but the whole run's fit.
  template <int kSize, int kBits, int kRows, int kPanels, class Level>
  static TP_INLINE void sum_run(Panels<kPanels>& panels, const Run* run, bool with_bias, Level level,
                                Words (&sums)[kPanels][kRows][2]) {
    const char* values = reinterpret_cast<const char*>(run + kRows);
    // Calls `add(sums, row, low, high, quad)` for the four inputs from `k` of each row, with each panel's weights.
    const auto for_each_row = [&](int k, auto add) TP_INLINE_LAMBDA {
      TP_UNROLL for (int p = 0; p < kPanels; ++p) {
        const Words low = level(load_values<kBits>(panels.at[p], k % kChunk / 2));
        const Words high = level(load_values<kBits>(panels.at[p], k % kChunk / 2 + 1));
        TP_UNROLL for (int r = 0; r < kRows; ++r) {
          add(sums[p][r], r, low, high, spread(load_as<uint32_t>(values + r * kSize + k)));
        }
      }
    };
    TP_UNROLL for (int k = 0; k < kSize; k += 4) {
      if (k % kChunk == 0) prefetch_chunk<kBits>(panels);
      if (k == 0 && !with_bias) {
        for_each_row(k, [](Words(&pair)[2], int, Words low, Words high, Words quad) TP_INLINE_LAMBDA {
          pair[0] = multiply_pairs(low, quad);
          pair[1] = multiply_pairs(high, quad);
        });
      } else {
        for_each_row(k, [&](Words(&pair)[2], int r, Words low, Words high, Words quad) TP_INLINE_LAMBDA {
          if (k == 0) pair[0] = pair[1] = spread(run[r].start);
          accumulate_pairs(pair, low, high, quad);
        });
      }
      if ((k + 4) % kChunk == 0) panels.skip(kBits * sizeof(Words));
    }
  }

  template <int kBits, int kPanels>
  static TP_INLINE void prefetch_chunk(Panels<kPanels>& panels) {
    if constexpr (kBits == 8) {  // Only an expanded panel has such wide values.
      panels.template prefetch_once<kBits * sizeof(Words)>();
    } else {
      panels.template prefetch<kBits * sizeof(Words), kIntegersAhead>(0);
    }
  }

  // Scales one run's sums, and adds them to the outputs. A fraction of 1 changes no bit, so a row's bits do not
  // depend on whether the others in its tile have fractions.
  template <bool kFractions, int kRows, int kPanels>
  static TP_INLINE void add_run(const Terms<kPanels>& terms, const Run* run, const Words (&sums)[kPanels][kRows][2],
                                bool with_offsets, Floats (*out)[kRows][2]) {
    TP_UNROLL for (int r = 0; r < kRows; ++r) {
      const Words steps = spread(run[r].steps);
      Terms<kPanels>::for_each_half([&](int p, int half) TP_INLINE_LAMBDA {
        Floats product = __builtin_convertvector(widen_shorts(sums[p][r][half], steps), Floats);
        if constexpr (kFractions) product *= run[r].fraction;
        const Floats total = fma(product, terms.scales[p][half], out[p][r][half]);
        out[p][r][half] = with_offsets ? fma(splat(run[r].sum), terms.offsets[p][half], total) : total;
      });
    }
  }
};

}  // namespace tp
