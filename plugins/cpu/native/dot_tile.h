// The tile for quantised weights on a processor that sums products of bytes straight into 32 bits: with VNNI, or on
// Arm. The sums are exact, so the choice of instruction changes no bit.
#pragma once

#include <numeric>

#include "dot_sums.h"
#include "terms.h"

namespace tp {

// How inputs are rounded and packed, and the arithmetic. A run is the inputs that are rounded together, to integers
// from -127 to 127: a group, or a part of one. A tile is packed run by run, as [field][row] and then the run's chunks.
//
// A sum starts at the bits of kRounder. It stays within 2^22 of those, so it can be read as the float kRounder + sum.
// One multiply-add then both converts and scales it. That overflows only for inputs above 10^33.
struct DotProducts {
  static constexpr int kMostRows = kTileRows, kLargest = 127;

  // Under int8 weights the inputs' rounding is most of the error, so their runs are shorter: 32 would be a third
  // faster, and diverge a third more.
  static constexpr int longest_run(int bits) { return bits == 8 ? 16 : 32; }

  enum Field {
    kStart,   // The bits of kRounder, less what the weights' bias adds.
    kScale,   // What the integers are multiplied by.
    kCancel,  // -kRounder times the scale.
    kSum,     // Of the rounded inputs. It is there only if there are offsets, which multiply it.
  };

  int inputs;
  int run_size;
  uint32_t bias;     // What the bytes that the instruction takes are above the weights' levels.
  bool has_offsets;  // A zero point becomes one.

  static DotProducts of(const Matrix& matrix) {
    const Format& format = matrix.format;
    int bias = format.has_codebook ? 128 : format.value_bias();
    if (kDotsTakeSignedWeights && (format.bits == 8 || format.has_codebook)) bias -= 128;
    const int run_size = std::gcd(format.group_size, longest_run(format.bits));
    return {matrix.inputs, run_size, uint32_t(bias), format.has_offsets || format.has_zeros};
  }

  // For each row of a run.
  static constexpr int fields_bytes(bool with_offsets) { return (with_offsets ? 4 : 3) * sizeof(float); }

  size_t row_bytes() const {
    return ceil_div<size_t>(inputs + size_t(inputs / run_size) * fields_bytes(has_offsets), kLine) * kLine;
  }

  void pack(const float* const* x, int rows, Slice slice, char* packed) const {
    const int row_fields = fields_bytes(has_offsets);
    packed += int64_t{slice.first} / run_size * rows * (row_fields + run_size);
    for (int start = slice.first; start < slice.end; start += run_size, packed += rows * (row_fields + run_size)) {
      for (int r = 0; r < rows; ++r) {
        const auto field = [&](Field name) { return packed + (name * rows + r) * sizeof(float); };
        const Rounded rounded = round(x[r] + start, r, rows, packed + rows * row_fields);
        store(field(kStart), load_as<uint32_t>(&kRounder) - uint32_t(rounded.total) * bias);
        store(field(kScale), rounded.scale);
        store(field(kCancel), -kRounder * rounded.scale);
        if (has_offsets) store(field(kSum), rounded.total * rounded.scale);
      }
    }
  }

  // As general_tile.h describes. A tile that knows how many chunks a run has, and has no offsets, gives kChunks.
  template <int kBits, int kChunks = 0, int kRows, int kPanels, class Level, class ForEachRun>
  TP_INLINE void multiply_runs(const char* packed, Panels<kPanels>& panels, Level level, Floats (*out)[kRows][2],
                               ForEachRun for_each_run) const {
    // The outputs stay in registers if they and the integer sums leave a quarter of those free.
    constexpr bool kInRegisters = 4 * kPanels * kRows <= kRegisters * 3 / 4;
    const bool with_offsets = kChunks == 0 && has_offsets;
    const int run_chunks = run_size / kChunk;
    Floats held[kPanels][kRows][2];
    const auto totals = kInRegisters ? held : out;
    TP_UNROLL for (int p = 0; p < kPanels; ++p) clear(totals[p]);
    for_each_run([&](const Terms<kPanels>& terms) TP_INLINE_LAMBDA {
      const char* fields = packed;
      packed += kRows * fields_bytes(with_offsets);
      Words sums[kPanels][kRows][2];
      TP_UNROLL for (int p = 0; p < kPanels; ++p) {
        TP_UNROLL for (int r = 0; r < kRows; ++r) sums[p][r][0] = sums[p][r][1] = read<kRows>(fields, kStart, r);
      }
      if constexpr (kChunks > 0) {
        TP_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) add_chunk<kBits>(panels, packed, sums, level);
      } else {
        int chunks = run_chunks;
        do add_chunk<kBits>(panels, packed, sums, level);
        while (--chunks);
      }
      const auto to = kInRegisters ? held : afresh(out);
      with_offsets ? add_run<true>(terms, fields, sums, to) : add_run<false>(terms, fields, sums, to);
    });
    TP_UNROLL for (int p = 0; p < kPanels; ++p) {
      TP_UNROLL for (int r = 0; r < kRows; ++r) out[p][r][0] = totals[p][r][0], out[p][r][1] = totals[p][r][1];
      DotSums::separate_rows(out[p]);
    }
  }

 private:
  // Adds the products of a chunk, and moves `panels` and `chunk` past it.
  template <int kBits, int kRows, int kPanels, class Level>
  static TP_INLINE void add_chunk(Panels<kPanels>& panels, const char*& chunk, Words (&sums)[kPanels][kRows][2],
                                  Level level) {
    const auto weights = [&](int p, int vector)
                             TP_INLINE_LAMBDA { return level(load_values<kBits>(panels.at[p], vector)); };
    panels.template prefetch<kBits * sizeof(Words), kIntegersAhead>(0);
    DotSums::add_chunk(sums, chunk, weights);
    panels.skip(kBits * sizeof(Words));
    chunk += kRows * kChunk;
  }

  // Scales one run's sums, and adds them to the outputs.
  template <bool kOffsets, int kRows, int kPanels>
  static TP_INLINE void add_run(const Terms<kPanels>& terms, const char* fields, const Words (&sums)[kPanels][kRows][2],
                                Floats (*out)[kRows][2]) {
    TP_UNROLL for (int r = 0; r < kRows; ++r) {
      const auto field = [&](Field name) TP_INLINE_LAMBDA { return (Floats)read<kRows>(fields, name, r); };
      const Floats scale = field(kScale), cancel = field(kCancel), sum = kOffsets ? field(kSum) : Floats{};
      terms.for_each_half([&](int p, int half) TP_INLINE_LAMBDA {
        const Floats product = scale_sums((Floats)sums[p][r][half], scale, cancel);
        Floats total = fma(product, DotSums::by_output<kRows>(terms.scales[p][half], r), out[p][r][half]);
        if (kOffsets) total = fma(sum, DotSums::by_output<kRows>(terms.offsets[p][half], r), total);
        out[p][r][half] = total;
      });
    }
  }

  // Both forms round once, to the same value.
  static TP_INLINE Floats scale_sums(Floats sums, Floats scale, [[maybe_unused]] Floats cancel) {
#if defined(TOKENPLANE_NEON)
    return (sums - kRounder) * scale;  // Its multiply-add overwrites the addend, which would need a copy.
#else
    return fma(sums, scale, cancel);
#endif
  }

  template <int kRows>
  static TP_INLINE Words read(const char* fields, Field name, int r) {
    return DotSums::by_row<kRows>(fields + name * kRows * sizeof(float), r);
  }

  // Rounds one row's run into the run's chunks.
  TP_INLINE Rounded round(const float* x, int row, int rows, char* chunk) const {
    const float peak = group_peak(x, run_size);
    const Floats inverse = splat(kLargest / peak);
    Words totals{};
    for (int k = 0; k < run_size; k += kChunk, chunk += rows * kChunk) {
      int8_t bytes[kChunk];
      TP_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
        const Words value = (Words)fma(load(x + k + i), inverse, splat(kRounder)) - (Words)splat(kRounder);
        totals += value;
        store_bytes(bytes + i, (Ints)value);
      }
      DotSums::store_inputs(chunk, row, rows, bytes);
    }
    // Without its last two bits, the scale's product with kRounder is exact.
    const float scale = peak * (1.0f / kLargest);
    const uint32_t shortened = load_as<uint32_t>(&scale) & ~3u;
    return {load_as<float>(&shortened), int32_t(fold(totals, [](Words a, Words b) { return a + b; }))};
  }
};

// For the plain formats, whose runs have a length that is known when this is compiled.
template <int kBits>
struct DotTile : DotProducts {
  static constexpr int kRunChunks = longest_run(kBits) / kChunk;

  static constexpr int streams(int rows) { return std::min(3, kTileRows / rows); }

  int group_size;

  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(const char* packed, const Panels<kPanels>& from,
                                          Floats (*out)[kRows][2]) const {
    Panels<kPanels> panels = from;
    const auto level = [](Words values) TP_INLINE_LAMBDA { return as_multiplied<kBits>(values); };
    const int groups = inputs / group_size, group_runs = group_size / longest_run(kBits);
    multiply_runs<kBits, kRunChunks>(packed, panels, level, out, [&](auto take) TP_INLINE_LAMBDA {
      for (int left = groups; left > 0; --left) {
        Terms<kPanels> terms{};
        terms.for_each_half([&](int p, int half) TP_INLINE_LAMBDA {
          terms.scales[p][half] = load(reinterpret_cast<const Half*>(panels.at[p]) + half * kLanes);
        });
        panels.template prefetch<kScaleBytes, kIntegersAhead>(0);
        panels.skip(kScaleBytes);
        int runs = group_runs;
        do take(terms);
        while (--runs);
      }
    });
  }
};

}  // namespace tp
