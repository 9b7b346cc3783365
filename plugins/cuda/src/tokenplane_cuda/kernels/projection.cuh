// Up to three projections of one input, which share a launch. Their tiles of outputs are numbered end to end.
#pragma once

#include "weights.cuh"

struct Projection {
  Weights weights;
  Matrix bias;
  Matrix out;

  // Stores one lane's share of a tensor-core result: two columns of `row`, and two of `row + 8`.
  DEVICE void store(const Floats<4>& sums, int row, int column, int live_rows) const {
    if (column >= weights.rows) return;
    const Floats<2> added = bias.data ? bias.load<2>(0, column) : Floats<2>{};
    if (row < live_rows) out.store<2>(row, column, {sums[0] + added[0], sums[1] + added[1]});
    if (row + 8 < live_rows) out.store<2>(row + 8, column, {sums[2] + added[0], sums[3] + added[1]});
  }
};

struct Projections {
  Projection parts[3];
  int first_tiles[3];  // Past the last tile for an unused part.

  DEVICE int owner(int tile) const { return (tile >= first_tiles[1]) + (tile >= first_tiles[2]); }
};
