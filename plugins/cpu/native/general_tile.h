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

// How a tile's inputs are rounded and packed. It is the same for a format and for its expansion.
struct RoundedInputs {
  // These follow the chunks, as [run][row]. A run is the inputs that are rounded together: a group, or a part of one.
  struct Run {
    float scale;
    uint32_t start;  // What cancels the bias that made the weights unsigned.
    float sum;       // Of the rounded inputs, which the offsets multiply.
  };

  int inputs;
  int run_size;
  uint32_t bias;

  static RoundedInputs of(const Matrix& matrix) {
    const Format& format = matrix.format;
    const int run_size = std::gcd(format.group_size, Rounding::longest_run(format.bits));
    return {matrix.inputs, run_size, uint32_t(format.has_codebook ? 128 : format.value_bias())};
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
};

template <int kBits, bool kCodebook = false>
struct GeneralTile : RoundedInputs {
  static constexpr int kMostRows = Rounding::kMostRows;
  static constexpr bool kExpands = kBits < 8;
  static constexpr int kChunkBytes = kBits * sizeof(Words);

  static constexpr int streams(int rows) { return std::min(3, kTileRows / rows); }

  Format format;

  bool adds_offsets() const { return format.has_offsets || format.has_zeros; }

  // The tile that reads what `expand` writes.
  GeneralTile<8> expanded() const {
    Format bytes{};
    bytes.bits = 8;
    bytes.group_size = bytes.block_size = format.group_size;
    bytes.scale_dtype = Dtype::kFloat32;
    bytes.has_offsets = adds_offsets();
    return {*this, bytes};
  }

  size_t expanded_bytes() const { return inputs / format.group_size * expanded().format.block_bytes(); }

  __attribute__((noinline)) void expand(const char* panel, char* to) const {
    const Words levels = spread_codebook();
    const int group_chunks = format.group_size / kChunk;
    const bool with_offsets = adds_offsets();
    Panels<1> from{{panel}};
    for_each_group(from, [&](const Terms<1>& terms) TP_INLINE_LAMBDA {
      const auto append = [&](auto vector) TP_INLINE_LAMBDA { store(to, vector), to += sizeof vector; };
      append(terms.scales[0][0]), append(terms.scales[0][1]);
      if (with_offsets) append(terms.offsets[0][0]), append(terms.offsets[0][1]);
      for (int chunk = 0; chunk < group_chunks; ++chunk, from.skip(kChunkBytes)) {
        TP_UNROLL for (int vector = 0; vector < 8; ++vector) append(load_levels(from.at[0], vector, levels));
      }
    });
  }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(const char* packed, Panels<kPanels> panels, Floats (*out)[kRows][2]) const {
    auto* chunk = reinterpret_cast<const Rounding::Chunk*>(packed);
    const Run* run = reinterpret_cast<const Run*>(chunk + int64_t{inputs} / kChunk * kRows);
    const int group_runs = format.group_size / run_size, run_chunks = run_size / kChunk;
    const bool with_offsets = adds_offsets();
    const Words levels = spread_codebook();
    TP_UNROLL for (int p = 0; p < kPanels; ++p) clear(out[p]);
    for_each_group(panels, [&](const Terms<kPanels>& terms) TP_INLINE_LAMBDA {
      for (int runs = group_runs; runs > 0; --runs, run += kRows) {
        Words sums[kPanels][kRows][2];
        TP_UNROLL for (int p = 0; p < kPanels; ++p) {
          TP_UNROLL for (int r = 0; r < kRows; ++r) sums[p][r][0] = sums[p][r][1] = spread(run[r].start);
        }
        int chunks = run_chunks;
        do {
          panels.template prefetch<kChunkBytes, kIntegersAhead>(0);
          TP_UNROLL for (int q = 0; q < kChunk / 4; ++q) {
            TP_UNROLL for (int p = 0; p < kPanels; ++p) {
              const Words low = load_levels(panels.at[p], 2 * q, levels);
              const Words high = load_levels(panels.at[p], 2 * q + 1, levels);
              TP_UNROLL for (int r = 0; r < kRows; ++r) Rounding::accumulate(sums[p][r], low, high, chunk[r], q);
            }
          }
          panels.skip(kChunkBytes);
          chunk += kRows;
        } while (--chunks);
        with_offsets ? add_run<true>(terms, run, sums, out) : add_run<false>(terms, run, sums, out);
      }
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

  // The codebook's levels, made unsigned, in each 16 bytes of a vector.
  TP_INLINE Words spread_codebook() const {
    Words levels{};
    if constexpr (kCodebook) {
      for (int lane = 0; lane < kLanes; ++lane) levels[lane] = load_as<uint32_t>(format.codebook + lane % 4 * 4);
    }
    return levels ^ 0x80808080;
  }

  static TP_INLINE Words load_levels(const char* chunk, int vector, [[maybe_unused]] Words levels) {
    const Words values = load_values<kBits>(chunk, vector);
    if constexpr (kCodebook) return look_up(levels, values);
    return values;
  }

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
