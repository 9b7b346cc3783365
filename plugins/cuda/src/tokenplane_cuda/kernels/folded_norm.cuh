// An RmsNorm with no launch of its own, shared between the products before and after it.
//
//   norm(h) @ W.T = (h * weight) @ W.T / sqrt(mean(h^2) + eps)
//
// The product that makes h stores h * weight, and a partial sum of squares for each row and pair of runs. The next one
// multiplies that, adds up the partial sums in a fixed order, and scales its own sums.
//
// In float16, h * weight could overflow. There the weights are first divided by the largest of them, which is left for
// the next product to multiply by.
#pragma once

#include "cooperation.cuh"

struct FoldedNorm {
  Matrix weight, weighted;  // For the product before the norm. The width is a multiple of 8.
  float* squares;           // [rows, pitch]. Null if the product is next to no folded norm.
  float* largest_weight;
  int partial_sums, pitch;  // Of a row. The pitch is a multiple of 4.
  int width;
  float eps;

  DEVICE bool follows() const { return weight.data; }
  DEVICE bool precedes() const { return squares && !weight.data; }

  // What the weights are divided by. A whole warp calls it.
  template <typename Half>
  DEVICE float weight_divisor() const {
    if (Half::kHasRangeOfFloat || !follows()) return 1;
    float largest = 0x1p-100f;
#pragma unroll 4
    for (int column = 8 * lane_index(); column < width; column += 8 * 32) {
      const Floats<8> weights = weight.load<8>(0, column);
#pragma unroll
      for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(weights[i]));
    }
    return reduce_lanes<32>(largest, Largest{});
  }

  // Every pair finds the same divisor, so one of them leaves it.
  DEVICE void leave(int row, int pair, float sum_of_squares, float divisor) const {
    squares[size_t(row) * pitch + pair] = sum_of_squares;
    if (row == 0 && pair == 0) *largest_weight = divisor;
  }

  // What a row's sums are multiplied by. A whole warp calls it, with one row for each run of `kLanes` lanes.
  template <int kLanes>
  DEVICE float row_factor(int row) const {
    if (!precedes()) return 1;
    const float divisor = *largest_weight;
    float total = 0;
#pragma unroll 4
    for (int first = lane_index() % kLanes * 4; first < partial_sums; first += kLanes * 4) {
      const Floats<4> four = *reinterpret_cast<const Floats<4>*>(squares + size_t(row) * pitch + first);
#pragma unroll
      for (int i = 0; i < 4; ++i) total += first + i < partial_sums ? four[i] : 0;
    }
    return rsqrtf(__fdividef(reduce_lanes<kLanes>(total, Sum{}), width) + eps) * divisor;
  }
};
