// The tile for compressed bfloat16 weights, which it expands in registers. It has the plain tile's bits.
#pragma once

#include "tiles.h"

namespace tp {

struct CompressedTile : FloatTile<BFloat> {
  // If more tiles than this use a panel, it is faster to expand the panel once and give it to the plain tile.
  static constexpr int kMostDirectTiles = 4;

  const FloatTile<BFloat>& expanded() const { return *this; }
  void expand(const char* panel, char* to) const { expand_panel(PanelReader::of(panel, inputs), inputs, to); }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(const char* packed, const Panels<kPanels>& from,
                                          Floats (*out)[kRows][2]) const {
    Panels<kPanels> panels = from;
    const float* values = reinterpret_cast<const float*>(packed);
    PanelReader readers[kPanels];
    TP_UNROLL for (int p = 0; p < kPanels; ++p) readers[p] = PanelReader::of(panels.at[p], inputs);
    Floats sums[kPanels][kRows][2];
    clear(sums);
    const auto take_for = [&](int p) __attribute__((always_inline)) {
      return [&, p](int k, Words weights) __attribute__((always_inline)) {
        if constexpr (kPanels == 1) panels.template prefetch<sizeof(Words), 0>(k * sizeof(Words));
        Floats low, high;
        widen_pairs(weights, low, high);
        add_input(sums[p], values, k, low, high);
      };
    };
    for (int left = inputs / kChunk; left > 0; --left, values += kChunk * kRows) {
      TP_UNROLL for (int p = 0; p < kPanels; ++p) {
        if constexpr (kPanels == 1) {
          panels.at[p] = readers[p].at;
        } else {
          prefetch_stream(panels.at[p], readers[p].at, left);
        }
        readers[p].read_chunk(take_for(p));
      }
    }
    TP_UNROLL for (int p = 0; p < kPanels; ++p) readers[p].read_plain(inputs % kChunk, take_for(p));
    TP_UNROLL for (int p = 0; p < kPanels; ++p) {
      TP_UNROLL for (int r = 0; r < kRows; ++r) out[p][r][0] = sums[p][r][0], out[p][r][1] = sums[p][r][1];
    }
  }

 private:
  // Near its end, a stream fetches the start of its next panel, and not the unused bytes before that.
  TP_INLINE void prefetch_stream(const char* panel, const char* at, int chunks_left) const {
    constexpr int kChunksAhead = 2;
    constexpr int kBytes = kCompressedChunkBytes + 2 * kLine;  // The extra lines make up for the plain chunks.
    const uintptr_t next_panel = uintptr_t(panel) + bases_bytes(inputs) + inputs * sizeof(Words);
    const uintptr_t ahead = chunks_left > kChunksAhead
                                ? uintptr_t(at) + kChunksAhead * kCompressedChunkBytes
                                : next_panel + (kChunksAhead - chunks_left) * kCompressedChunkBytes;
    TP_UNROLL for (int line = 0; line < kBytes; line += kLine) prefetch_near(ahead, line);
  }
};

}  // namespace tp
