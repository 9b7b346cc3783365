// The tile for quantised weights on a processor with VNNI, which sums products of bytes straight into 32 bits.
#pragma once

#include "groups.h"

namespace tp {

// Activations are rounded to integers from -127 to 127. Under int8 weights that is most of the error, so their groups
// are smaller: 32 would be a third faster, and diverge a third more.
template <int kBits>
struct IntegerTile {
  static constexpr int kMostRows = kTileRows;
  static constexpr int kGroup = kBits == 8 ? 16 : 32, kLargest = 127;

  static constexpr int streams(int rows) { return std::min(3, kTileRows / rows); }

  int inputs;
  int group_size;
  int groups = inputs / kGroup;

  size_t row_bytes() const { return ceil_div<size_t>(inputs + groups * sizeof(Group), kLine) * kLine; }

  void pack(const float* const* x, int rows, char* packed) const {
    Group* group = reinterpret_cast<Group*>(packed + int64_t{inputs} * rows);
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t k = 0, at = r; k < inputs; k += kGroup, at += rows)
        group[at] = round_group(x[r] + k, packed + at * kGroup);
    }
  }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(const char* packed, Panels<kPanels> panels, Floats (*out)[kRows][2]) const {
    constexpr int kQuadBytes = 4 * kPanel * kBits / 8;
    const Group* group = reinterpret_cast<const Group*>(packed + int64_t{inputs} * kRows);
    Floats totals[kPanels][kRows][2];
    clear(totals);
    for (int left = inputs; left > 0; left -= group_size) {
      const Panels<kPanels> scales = panels;
      panels.template prefetch<kScaleBytes, kIntegersAhead>(0);
      panels.skip(kScaleBytes);
      for (int k = 0; k < group_size; k += kGroup, group += kRows, packed += kRows * kGroup) {
        Words sums[kPanels][kRows][2];
        TP_UNROLL for (int p = 0; p < kPanels; ++p) {
          TP_UNROLL for (int r = 0; r < kRows; ++r) sums[p][r][0] = sums[p][r][1] = spread(group[r].start);
        }
        TP_UNROLL for (int q = 0; q < kGroup / 4; ++q) {
          panels.template prefetch<kQuadBytes, kIntegersAhead>(q * kQuadBytes);
          TP_UNROLL for (int p = 0; p < kPanels; ++p) {
            const char* weights = panels.at[p] + q * kQuadBytes;
            const Words low = load_quad<kBits>(weights, 0), high = load_quad<kBits>(weights, 1);
            TP_UNROLL for (int r = 0; r < kRows; ++r) {
              const Words quad = spread(load_as<uint32_t>(packed + r * kGroup + 4 * q));
              accumulate_bytes(sums[p][r][0], low, quad);
              accumulate_bytes(sums[p][r][1], high, quad);
            }
          }
        }
        panels.skip(kGroup / 4 * kQuadBytes);
        TP_UNROLL for (int p = 0; p < kPanels; ++p) add_group(scales.at[p], group, sums[p], totals[p]);
      }
    }
    TP_UNROLL for (int p = 0; p < kPanels; ++p) {
      TP_UNROLL for (int r = 0; r < kRows; ++r) out[p][r][0] = totals[p][r][0], out[p][r][1] = totals[p][r][1];
    }
  }

  static TP_INLINE Group round_group(const float* x, char* bytes) {
    const float peak = group_peak(x, kGroup);
    const Floats inverse = splat(kLargest / peak);
    Words totals{};
    TP_UNROLL for (int k = 0; k < kGroup; k += kLanes) {
      const Words value = (Words)fma(load(x + k), inverse, splat(kRounder)) - (Words)splat(kRounder);
      totals += value;
      store_bytes(bytes + k, (Ints)value);
    }
    const uint32_t total = fold(totals, [](Words a, Words b) { return a + b; });
    return {peak * (1.0f / kLargest), -total << (kBits - 1)};
  }
};

}  // namespace tp
