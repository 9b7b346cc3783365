// The tile for quantised weights on a processor that cannot sum products of bytes straight into 32 bits.
#pragma once

#include "groups.h"

namespace tp {

// Activations are rounded to integers from -64 to 64, so that a multiply-add of two bytes with unsigned weights cannot
// saturate. To make up for the lost bit each quad, or four inputs, has an integer step of its own, which is applied by
// the multiply that widens the sums. So a value is quad * step * scale, and a group's sum is an exact integer.
struct Rounding {
  static constexpr int kMostRows = kLanes == 8 ? 5 : kTileRows;  // The steps take one more register.
  static constexpr int kLargest = 64, kLargestStep = 2048;       // A group of 64 then stays within 31 bits.

  static constexpr int longest_run(int) { return 64; }

  struct Chunk {
    uint32_t quads[kChunk / 4];
    uint32_t steps[kChunk / 4];
  };

  // Rounds `size` inputs into chunks that are `stride` apart.
  static TP_INLINE Rounded round(const float* x, int size, Chunk* chunk, int stride) {
    const float peak = group_peak(x, size);
    const Floats inverse = splat(kLargestStep / peak);
    Floats totals{};  // Of whole numbers, and below 2^24, so it is exact.
    for (int k = 0; k < size; k += kChunk, chunk += stride) {
      TP_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
        const Floats value = load(x + k + i) * inverse;
        Floats largest = maximum(value, -value);
        largest = maximum(largest, exchange<1>(largest));
        largest = maximum(largest, exchange<2>(largest));
        const Floats step_bits = (largest + 0.501f) + kRounder, step = step_bits - kRounder;
        const Floats quad_bits = fma(value / step, splat(kLargest), splat(kRounder));
        totals = fma(quad_bits - kRounder, step, totals);
        store_bytes(chunk->quads + i / 4, (Ints)((Words)quad_bits << 24) >> 24);
        const Words steps = (Words)step_bits << 16 | ((Words)step_bits & 0xffff);
        TP_UNROLL for (int lane = 0; lane < kLanes; lane += 4) chunk->steps[(i + lane) / 4] = steps[lane];
      }
    }
    const float total = sum_lanes(totals);
    return {peak * (1.0f / kLargest / kLargestStep), total == total ? int32_t(total) : 0};
  }

  // Adds quad `q` of a chunk times both halves of a panel.
  static TP_INLINE void accumulate(Words (&sums)[2], Words low, Words high, const Chunk& chunk, int q) {
    const Words quad = spread(chunk.quads[q]), steps = spread(chunk.steps[q]);
    accumulate_quads(sums[0], low, quad, steps);
    accumulate_quads(sums[1], high, quad, steps);
  }
};

// For the plain formats of 8 bits.
struct SteppedTile {
  using Chunk = Rounding::Chunk;
  static constexpr int kMostRows = Rounding::kMostRows;

  static constexpr int streams(int rows) { return std::min(kLanes == 8 ? 6 : 3, kTileRows / rows); }

  int inputs;
  int group_size;
  int groups = inputs / group_size;

  size_t row_bytes() const {
    return ceil_div<size_t>(inputs / kChunk * sizeof(Chunk) + groups * sizeof(Group), kLine) * kLine;
  }

  void pack(const float* const* x, int rows, Slice slice, char* packed) const {
    Chunk* chunks = reinterpret_cast<Chunk*>(packed);
    Group* group = reinterpret_cast<Group*>(chunks + inputs / kChunk * rows) + slice.first / group_size * rows;
    for (int64_t start = slice.first; start < slice.end; start += group_size) {
      for (int64_t r = 0; r < rows; ++r) {
        *group++ = Group::of(Rounding::round(x[r] + start, group_size, chunks + start / kChunk * rows + r, rows), 8);
      }
    }
  }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(const char* packed, const Panels<kPanels>& from,
                                          Floats (*out)[kRows][2]) const {
    Panels<kPanels> panels = from;
    constexpr int kQuadBytes = 4 * kPanel;
    const Chunk* chunk = reinterpret_cast<const Chunk*>(packed);
    const Group* group = reinterpret_cast<const Group*>(chunk + inputs / kChunk * kRows);
    const int group_chunks = group_size / kChunk;
    TP_UNROLL for (int p = 0; p < kPanels; ++p) clear(out[p]);
    for (int left = groups; left > 0; --left, group += kRows) {
      const Panels<kPanels> scales = panels;
      panels.template prefetch<kScaleBytes, kIntegersAhead>(0);
      panels.skip(kScaleBytes);
      Words sums[kPanels][kRows][2];
      TP_UNROLL for (int p = 0; p < kPanels; ++p) {
        TP_UNROLL for (int r = 0; r < kRows; ++r) sums[p][r][0] = sums[p][r][1] = spread(group[r].start);
      }
      int chunks = group_chunks;
      do {
        TP_UNROLL for (int q = 0; q < kChunk / 4; ++q) {
          panels.template prefetch<kQuadBytes, kIntegersAhead>(q * kQuadBytes);
          TP_UNROLL for (int p = 0; p < kPanels; ++p) {
            const Words low = load_values<8>(panels.at[p], 2 * q), high = load_values<8>(panels.at[p], 2 * q + 1);
            TP_UNROLL for (int r = 0; r < kRows; ++r) Rounding::accumulate(sums[p][r], low, high, chunk[r], q);
          }
        }
        panels.skip(kChunk / 4 * kQuadBytes);
        chunk += kRows;
      } while (--chunks);
      TP_UNROLL for (int p = 0; p < kPanels; ++p) add_group(scales.at[p], group, sums[p], out[p]);
    }
  }
};

}  // namespace tp
