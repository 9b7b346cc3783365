// Tiles over short_products.h for the commonest formats, with AVX2. They have the general tile's bits.
//
// The format is fixed when they are compiled, and a group's terms are read only once its sums are made. That leaves the
// registers to the sums, so a tile of many rows can read a panel as it is stored.
#pragma once

#include <tuple>

#include "general_tile.h"
#include "short_products.h"

namespace tp {

// In order: bits, group size, block size, scale dtype, zero points, offsets, bits of a factor.
inline constexpr Format kQ4_0{4, 32, 32, Dtype::kFloat16, false, false, 0, false, false, 0, {}};
inline constexpr Format kQ4_K{4, 32, 256, Dtype::kFloat16, false, true, 8, false, false, 0, {}};
inline constexpr Format kQ6_K{6, 16, 256, Dtype::kFloat16, false, false, 8, false, false, 0, {}};

template <const Format& kFormat>
struct ShortTile : GeneralTile<ShortProducts, kFormat.bits> {
  // If more tiles than this use a panel, it is faster to expand it once.
  static constexpr int kMostDirectTiles = kFormat.bits == 4 ? 6 : 2;

  static constexpr int streams(int rows) { return std::min(4, kTileRows / rows); }

  static bool serves(const Format& format) {
    const auto layout = [](const Format& f) {
      return std::tuple(f.bits, f.group_size, f.block_size, f.scale_dtype, f.has_zeros, f.has_offsets, f.factor_bits,
                        f.has_codebook);
    };
    return layout(format) == layout(kFormat);
  }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(const char* packed, const Panels<kPanels>& from,
                                          Floats (*out)[kRows][2]) const {
    Panels<kPanels> panels = from;
    const auto for_each_run = [&](auto take) TP_INLINE_LAMBDA {
      for (int left = this->inputs; left > 0; left -= kFormat.block_size) {
        const Panels<kPanels> headers = panels;
        panels.template prefetch<kFormat.header_bytes(), kIntegersAhead>(0);
        panels.skip(kFormat.header_bytes());
        if constexpr (kFormat.factor_bits == 0) {
          take([&]() TP_INLINE_LAMBDA { return Terms<kPanels>::of_block(kFormat, headers.at); });
        } else {
          const auto block = Terms<kPanels>::of_block(kFormat, headers.at);
          for (size_t at = kFormat.floats_bytes(); at < kFormat.header_bytes(); at += kFormat.group_terms_bytes()) {
            take([&]() TP_INLINE_LAMBDA { return block.of_group(kFormat, headers.at, at); });
          }
        }
      }
    };
    this->template multiply_runs_of<kFormat.group_size, kFormat.bits>(
        packed, panels, kSameValues, out, kFormat.has_offsets, kFormat.value_bias() != 0, for_each_run);
  }
};

// Returns `with_tile(tile)` for a format whose runs fit in `shorts`.
template <class WithTile>
auto with_short_tile(ShortProducts shorts, const Format& format, WithTile with_tile) {
  if constexpr (kLanes == 8) {  // The other instruction sets are too rare to be worth the time to compile these.
    if (ShortTile<kQ4_0>::serves(format)) return with_tile(ShortTile<kQ4_0>{{shorts, format}});
    if (ShortTile<kQ4_K>::serves(format)) return with_tile(ShortTile<kQ4_K>{{shorts, format}});
    if (ShortTile<kQ6_K>::serves(format)) return with_tile(ShortTile<kQ6_K>{{shorts, format}});
  }
  if (format.has_codebook) return with_tile(GeneralTile<ShortProducts, 4, true>{shorts, format});
  if (format.bits == 2) return with_tile(GeneralTile<ShortProducts, 2>{shorts, format});
  if (format.bits == 3) return with_tile(GeneralTile<ShortProducts, 3>{shorts, format});
  if (format.bits == 4) return with_tile(GeneralTile<ShortProducts, 4>{shorts, format});
  if (format.bits == 5) return with_tile(GeneralTile<ShortProducts, 5>{shorts, format});
  return with_tile(GeneralTile<ShortProducts, 6>{shorts, format});
}

}  // namespace tp
