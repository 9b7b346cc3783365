// The tile for integer or codebook weights of any format. The bits are fixed when it is compiled, and the terms of a
// group are read as its format says.
//
// A few rows read a panel as it is stored. More rows share its expansion to bytes and float32 terms, which gives the
// same sums and the same terms, and so the same bits.
//
// This file walks the panels. An `Arithmetic` rounds and packs the inputs, in runs that are a group or a part of one,
// and multiplies them in `multiply_runs<kBits>(packed, panels, level, out, for_each_run)`:
//   level(values)       turns a vector of stored values into levels, which `bias` has made unsigned
//   for_each_run(take)  calls `take(terms)` when `panels` is at a run's values, which `take` must move it past
#pragma once

#include "groups.h"
#include "terms.h"

namespace tp {

constexpr auto kSameValues = [](Words values) TP_INLINE_LAMBDA { return values; };

// Reads a panel that has been expanded: for each run, its scales, any offsets, and its values as bytes.
template <class Arithmetic>
struct ExpandedTile : Arithmetic {
  size_t panel_bytes() const { return size_t{kPanel} * this->inputs + size_t(runs()) * terms_bytes(); }
  int runs() const { return this->inputs / this->run_size; }
  int terms_bytes() const { return (this->has_offsets ? 4 : 2) * sizeof(Floats); }

  template <int kRows>
  __attribute__((noinline)) void multiply(const char* packed, const Panels<1>& from, Floats (*out)[kRows][2]) const {
    Panels<1> panel = from;
    const int count = runs(), skipped = terms_bytes();
    this->template multiply_runs<8>(packed, panel, kSameValues, out, [&](auto take) TP_INLINE_LAMBDA {
      for (int left = count; left > 0; --left) {
        const auto& terms = *reinterpret_cast<const Terms<1>*>(panel.at[0]);
        panel.skip(skipped);
        take(terms);
      }
    });
  }
};

template <class Arithmetic, int kBits, bool kCodebook = false>
struct GeneralTile : Arithmetic {
  static constexpr int kMostDirectTiles = 0;  // Only the few rows that stream read a panel as it is stored.

  static constexpr int streams(int rows) { return std::min(3, kTileRows / rows); }

  Format format;

  ExpandedTile<Arithmetic> expanded() const { return {*this}; }

  __attribute__((noinline)) void expand(const char* panel, char* to) const {
    const auto level = level_of_values();
    const auto append = [&to](auto vector) TP_INLINE_LAMBDA { store(to, vector), to += sizeof vector; };
    const int group_runs = format.group_size / this->run_size, run_chunks = this->run_size / kChunk;
    const bool with_offsets = this->has_offsets;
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
  __attribute__((noinline)) void multiply(const char* packed, const Panels<kPanels>& from,
                                          Floats (*out)[kRows][2]) const {
    Panels<kPanels> panels = from;
    const int group_runs = format.group_size / this->run_size;
    this->template multiply_runs<kBits>(packed, panels, level_of_values(), out, [&](auto take) TP_INLINE_LAMBDA {
      for_each_group(panels, [&](const Terms<kPanels>& terms) TP_INLINE_LAMBDA {
        int runs = group_runs;
        do take(terms);
        while (--runs);
      });
    });
  }

  // Calls `take` with each group's terms, when `panels` is at the group's values. It must move past them.
  template <int kPanels, class Take>
  TP_INLINE void for_each_group(Panels<kPanels>& panels, Take take) const {
    const Format own = format;  // The stores of the loop might otherwise change it.
    const size_t header_bytes = own.header_bytes(), floats_bytes = own.floats_bytes(), step = own.group_terms_bytes();
    for (int left = this->inputs; left > 0; left -= own.block_size) {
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
    using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));
    return [table = (Words)((Bytes)levels + uint8_t(this->bias))](Words values)
               TP_INLINE_LAMBDA { return kCodebook ? look_up(table, values) : as_multiplied<kBits>(values); };
  }
};

}  // namespace tp
