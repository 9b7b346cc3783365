// The tile for float8 weights. The inputs are not rounded.
#pragma once

#include "groups.h"
#include "terms.h"

namespace tp {

struct Float8Tile : FloatTile<float> {
  static constexpr int streams(int rows) { return std::min(3, kTileRows / rows); }

  Format format;

  // Widens the high byte of each 16 bits. Its exponent and mantissa, one place down, are a float16 of 1/256 its value.
  static TP_INLINE void widen_high_bytes(Shorts bytes, Floats& low, Floats& high) {
    Half halves[kPanel];
    store(halves, (UnsignedShorts)(bytes >> 1) & 0xbf80);
    low = load(halves);
    high = load(halves + kLanes);
  }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(const char* packed, const Panels<kPanels>& from,
                                          Floats (*out)[kRows][2]) const {
    Panels<kPanels> panels = from;
    const float* values = reinterpret_cast<const float*>(packed);
    const int group_size = format.group_size, header_bytes = format.header_bytes();
    TP_UNROLL for (int p = 0; p < kPanels; ++p) clear(out[p]);
    for (int left = inputs; left > 0; left -= group_size) {
      const Panels<kPanels> headers = panels;
      panels.template prefetch<kLine, kIntegersAhead>(0);
      panels.skip(header_bytes);
      Floats sums[kPanels][kRows][2];
      clear(sums);
      for (int chunks = group_size / kChunk; chunks > 0; --chunks, values += kChunk * kRows) {
        TP_UNROLL for (int k = 0; k < kChunk; k += 2) {
          panels.template prefetch<sizeof(Shorts), kIntegersAhead>(k * kPanel);
          TP_UNROLL for (int p = 0; p < kPanels; ++p) {
            const auto pairs = load_as<UnsignedShorts>(panels.at[p] + k * kPanel);
            Floats low, high;
            widen_high_bytes((Shorts)(pairs << 8), low, high);
            add_input(sums[p], values, k, low, high);
            widen_high_bytes((Shorts)pairs, low, high);
            add_input(sums[p], values, k + 1, low, high);
          }
        }
        panels.skip(kChunk * kPanel);
      }
      Terms<kPanels> terms;
      terms.read_block(format, headers.at);
      terms.for_each_half([&](int p, int half) TP_INLINE_LAMBDA {
        const Floats scale = terms.scales[p][half] * 256;
        TP_UNROLL for (int r = 0; r < kRows; ++r) out[p][r][half] = fma(sums[p][r][half], scale, out[p][r][half]);
      });
    }
  }
};

}  // namespace tp
