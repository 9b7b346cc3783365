// Up to three projections of one input, which share a launch. Their tiles of outputs are numbered end to end.
//
// A product computes its outputs in pairs of runs, a low run and a high one, so that the epilogue has both of the
// values that it combines. They are the same outputs of the gate and of the up projection, or outputs half a head
// apart for a rotation, or else neighbours. A tile is one or more pairs.
#pragma once

#include "activations.cuh"
#include "folded_norm.cuh"
#include "rotation.cuh"
#include "weights.cuh"

struct Projection {
  Weights weights;
  Matrix bias;
  Matrix out;
};

// What the epilogue does with a projection's sums.
enum class Role { kPlain, kGate, kResidual, kQueries, kKeys, kValues };

struct Run {
  int part, first_output;
};

struct Projections {
  Projection parts[3];  // A gate is the first, and its up projection the second, which has no tiles of its own.
  FoldedNorm norm;
  Matrix residual;  // For kResidual.
  Matrix cos, sin;  // For kQueries, kKeys and kValues, as are `positions`, `pages` and `table`.
  const int* positions;
  Pages pages;
  Table table;
  Function function;  // For kGate.
  Role roles[3];
  int first_tiles[3];  // Past the last tile for an unused part.
  int distance_shift;  // In one projection, a high run starts 1 << distance_shift outputs after its low run.

  DEVICE int owner(int tile) const { return (tile >= first_tiles[1]) + (tile >= first_tiles[2]); }

  // `pair` counts from the owner's first. A run may lie past the end of its matrix.
  template <int kRunOutputs>
  DEVICE Run run(int owner, int pair, bool is_high) const {
    const int outputs_before = pair * kRunOutputs;  // In the low runs alone.
    if (roles[owner] == Role::kGate) return {is_high, outputs_before};
    const int distances_skipped = (outputs_before >> distance_shift) + is_high;
    return {owner, outputs_before + (distances_skipped << distance_shift)};
  }
};
