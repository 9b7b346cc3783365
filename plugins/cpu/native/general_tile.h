// The tile for integer or codebook weights of any format. The bits are fixed when it is compiled, and the terms of a
// group are read as its format says.
//
// A few rows read a panel as it is stored. More rows share its expansion to bytes and float32 terms, which gives the
// same sums and the same terms, and so the same bits.
#pragma once

#include <numeric>

#include "terms.h"

#if defined(TOKENPLANE_AVX512_VNNI)
#include "vnni_tile.h"
#else
#include "stepped_tile.h"
#endif

namespace tp {

// What a format's tile and that of its expansion share: how inputs are rounded and packed, and the arithmetic.
struct RunProducts {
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

  void pack(const float* const* x, int rows, char* packed) const {
    auto* chunks = reinterpret_cast<Rounding::Chunk*>(packed);
    Run* run = reinterpret_cast<Run*>(chunks + int64_t{inputs} / kChunk * rows);
    for (int64_t start = 0; start < inputs; start += run_size) {
      for (int64_t r = 0; r < rows; ++r) {
        const Rounded rounded = Rounding::round(x[r] + start, run_size, chunks + start / kChunk * rows + r, rows);
        *run++ = {rounded.scale, -uint32_t(rounded.total) * bias, rounded.total * rounded.scale};
      }
    }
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

// Reads a panel that has been expanded: for each run, its scales, any offsets, and its values as bytes.
struct ExpandedTile : RunProducts {
  size_t panel_bytes() const { return size_t{kPanel} * (inputs + inputs / run_size * terms_vectors() * 2); }
  int terms_vectors() const { return has_offsets ? 4 : 2; }

  template <int kRows>
  __attribute__((noinline)) void multiply(const char* packed, Panels<1> panel, Floats (*out)[kRows][2]) const {
    auto* chunk = reinterpret_cast<const Rounding::Chunk*>(packed);
    const Run* run = reinterpret_cast<const Run*>(chunk + int64_t{inputs} / kChunk * kRows);
    const int run_chunks = run_size / kChunk, terms_bytes = terms_vectors() * sizeof(Floats);
    const bool with_offsets = has_offsets;
    clear(out[0]);
    for (const Run* end = run + inputs / run_size * kRows; run < end; run += kRows) {
      const auto& terms = *reinterpret_cast<const Terms<1>*>(panel.at[0]);
      panel.skip(terms_bytes);
      Words sums[1][kRows][2];
      sum_run<8>(panel, run, chunk, run_chunks, sums, [](Words values) TP_INLINE_LAMBDA { return values; });
      with_offsets ? add_run<true>(terms, run, sums, out) : add_run<false>(terms, run, sums, out);
    }
  }
};

template <int kBits, bool kCodebook = false>
struct GeneralTile : RunProducts {
  static constexpr int kMostRows = Rounding::kMostRows;
  static constexpr bool kExpands = true;

  static constexpr int streams(int rows) { return std::min(3, kTileRows / rows); }

  Format format;

  ExpandedTile expanded() const { return {*this}; }

  __attribute__((noinline)) void expand(const char* panel, char* to) const {
    const auto level = level_of_values();
    const auto append = [&to](auto vector) TP_INLINE_LAMBDA { store(to, vector), to += sizeof vector; };
    const int group_runs = format.group_size / run_size, run_chunks = run_size / kChunk;
    const bool with_offsets = has_offsets;
    Panels<1> from{{panel}};
    for_each_group(from, [&](const Terms<1>& terms) TP_INLINE_LAMBDA {
      for (int runs = group_runs; runs > 0; --runs) {
        append(terms.scales[0][0]), append(terms.scales[0][1]);
        if (with_offsets) append(terms.offsets[0][0]), append(terms.offsets[0][1]);
        for (int chunks = run_chunks; chunks > 0; --chunks, from.skip(kBits * sizeof(Words))) {
          TP_UNROLL for (int vector = 0; vector < 8; ++vector) append(level(load_values<kBits>(from.at[0], vector)));
        }
      }
    });
  }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(const char* packed, Panels<kPanels> panels, Floats (*out)[kRows][2]) const {
    auto* chunk = reinterpret_cast<const Rounding::Chunk*>(packed);
    const Run* run = reinterpret_cast<const Run*>(chunk + int64_t{inputs} / kChunk * kRows);
    const auto level = level_of_values();
    const int group_runs = format.group_size / run_size, run_chunks = run_size / kChunk;
    const bool with_offsets = has_offsets;
    TP_UNROLL for (int p = 0; p < kPanels; ++p) clear(out[p]);
    for_each_group(panels, [&](const Terms<kPanels>& terms) TP_INLINE_LAMBDA {
      int runs = group_runs;
      do {
        Words sums[kPanels][kRows][2];
        sum_run<kBits>(panels, run, chunk, run_chunks, sums, level);
        with_offsets ? add_run<true>(terms, run, sums, out) : add_run<false>(terms, run, sums, out);
        run += kRows;
      } while (--runs);
    });
  }

  // Calls `take` with each group's terms, when `panels` is at the group's values. It must move past them.
  template <int kPanels, class Take>
  TP_INLINE void for_each_group(Panels<kPanels>& panels, Take take) const {
    const Format own = format;  // The stores of the loop might otherwise change it.
    const size_t header_bytes = own.header_bytes(), floats_bytes = own.floats_bytes(), step = own.group_terms_bytes();
    for (int left = inputs; left > 0; left -= own.block_size) {
      const Panels<kPanels> headers = panels;
      panels.template prefetch<kLine, kIntegersAhead>(0);
      panels.skip(header_bytes);
      Terms<kPanels> block, group;
      block.read_block(own, headers.at);
      size_t at = floats_bytes;
      do {
        if (step) {
          if constexpr (kPanels > 1) headers.template prefetch_streams<kIntegersAhead>(at);
          group.read_group(own, block, headers.at, at);
        }
        take(step ? group : block);
      } while ((at += step) < header_bytes);
    }
  }

  // Returns what turns a vector of values into their levels, made unsigned.
  TP_INLINE auto level_of_values() const {
    Words levels{};
    for (int lane = 0; lane < kLanes; ++lane) levels[lane] = load_as<uint32_t>(format.codebook + lane % 4 * 4);
    return [table = levels ^ 0x80808080](Words values)
               TP_INLINE_LAMBDA { return kCodebook ? look_up(table, values) : values; };
  }
};

}  // namespace tp
