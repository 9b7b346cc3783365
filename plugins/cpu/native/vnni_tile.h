// The tile for quantised weights on a processor with VNNI, which sums products of bytes straight into 32 bits.
#pragma once

#include "groups.h"

namespace tp {

// Activations are rounded to integers from -127 to 127. Under int8 weights that is most of the error, so their groups
// are smaller: 32 would be a third faster, and diverge a third more.
struct Rounding {
  static constexpr int kMostRows = kTileRows, kLargest = 127;

  static constexpr int longest_run(int bits) { return bits == 8 ? 16 : 32; }

  struct Chunk {
    uint32_t quads[kChunk / 4];
  };

  // Rounds `size` inputs into chunks that are `stride` apart.
  static TP_INLINE Rounded round(const float* x, int size, Chunk* chunk, int stride) {
    static_assert(kChunk == kLanes);
    const float peak = group_peak(x, size);
    const Floats inverse = splat(kLargest / peak);
    Words totals{};
    for (int k = 0; k < size; k += kChunk, chunk += stride) {
      const Words value = (Words)fma(load(x + k), inverse, splat(kRounder)) - (Words)splat(kRounder);
      totals += value;
      store_bytes(chunk->quads, (Ints)value);
    }
    return {peak * (1.0f / kLargest), int32_t(fold(totals, [](Words a, Words b) { return a + b; }))};
  }

  // Adds quad `q` of a chunk times both halves of a panel.
  static TP_INLINE void accumulate(Words (&sums)[2], Words low, Words high, const Chunk& chunk, int q) {
    const Words quad = spread(chunk.quads[q]);
    accumulate_bytes(sums[0], low, quad);
    accumulate_bytes(sums[1], high, quad);
  }
};

// For the plain formats.
template <int kBits>
struct IntegerTile {
  static constexpr int kMostRows = Rounding::kMostRows, kGroup = Rounding::longest_run(kBits);

  static constexpr int streams(int rows) { return std::min(3, kTileRows / rows); }

  int inputs;
  int group_size;
  int groups = inputs / kGroup;

  size_t row_bytes() const { return ceil_div<size_t>(inputs + groups * sizeof(Group), kLine) * kLine; }

  void pack(const float* const* x, int rows, char* packed) const {
    Group* group = reinterpret_cast<Group*>(packed + int64_t{inputs} * rows);
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t k = 0, at = r; k < inputs; k += kGroup, at += rows) {
        auto* chunks = reinterpret_cast<Rounding::Chunk*>(packed + at * kGroup);
        group[at] = Group::of(Rounding::round(x[r] + k, kGroup, chunks, 1), kBits);
      }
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
};

}  // namespace tp
