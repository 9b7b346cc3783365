// What both grouped products share. Each pair is multiplied by one matrix of a stack, and gives one row of `out`.
// Experts uses them twice, and HeadLinear once.
#pragma once

#include "activations.cuh"
#include "cooperation.cuh"
#include "tiles.cuh"
#include "weights.cuh"

// Whether an earlier launch has left the gate's sums in `out`.
#ifdef STORED_GATES
constexpr bool kHasStoredGates = true;
#else
constexpr bool kHasStoredGates = false;
#endif

struct Stack {
  Weights weights;  // Its data is null if it is left out.
  Matrix bias;
};

struct Grouped {
  Stack stacks[2];  // The product's own, and its gate.
  Matrix x, out;
  // The router's lists. Without them every row has every matrix in turn, as in HeadLinear, and `rows` counts them.
  const Tile* tiles;
  const int* pairs;
  Rows rows;
  int matrices, tile_count;
  int pairs_per_input;  // Pair p reads row p / pairs_per_input of `x`.
  int inputs, outputs;  // Of one matrix.
  Function function;
  float limit, alpha;  // Of a ClampedGate. 0 with none.

  DEVICE bool is_gated() const { return stacks[1].weights.data; }

  // Neighbouring blocks take neighbouring tiles and the same outputs, so those of one matrix find it in L2.
  DEVICE int output_part() const { return blockIdx.x / tile_count; }

  DEVICE Tile own_tile(int tile_rows) const {
    const int index = blockIdx.x % tile_count;
    if (tiles) return tiles[index];
    const int tiles_down = ceil_div(rows.count, tile_rows), first = index % tiles_down * tile_rows;
    return {index / tiles_down, first, min(tile_rows, rows.live() - first)};
  }

  // -1 past the tile's last.
  DEVICE int pair(const Tile& tile, int index) const {
    if (index >= tile.count) return -1;
    return tiles ? pairs[tile.first + index] : (tile.first + index) * matrices + tile.matrix;
  }

  DEVICE int input_row(int pair) const { return pair < 0 ? -1 : pair / pairs_per_input; }

  DEVICE Weights weights(int stack, const Tile& tile) const {
    return stacks[stack].weights.slice(size_t(tile.matrix) * outputs, outputs);
  }

  // One matrix's part of a bias may start anywhere, so it is read an element at a time.
  template <int kCount>
  DEVICE void add_bias(Floats<kCount>& sums, const Matrix& bias, const Tile& tile, int column) const {
    if (!bias.data) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      sums[i] += bias.get(0, size_t(tile.matrix) * outputs + min(column + i, outputs - 1));
  }

  // Stores a pair's results from `column` on. `gates` counts only if the launch has a gate.
  template <int kCount>
  DEVICE void finish(const Tile& tile, int pair, int column, Floats<kCount> sums, Floats<kCount> gates) const {
    if (pair < 0 || column >= outputs) return;
    add_bias(sums, stacks[0].bias, tile, column);
    add_bias(gates, stacks[1].bias, tile, column);
    if (kHasStoredGates) gates = out.load<kCount>(pair, column);
    const bool has_gates = is_gated() || kHasStoredGates;
    Floats<kCount> results;
    if (limit > 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) results[i] = clamped_gate(gates[i], sums[i], limit, alpha);
    } else {
      results = activate(function, has_gates ? Floats<kCount>(gates) : Floats<kCount>(sums));
#pragma unroll
      for (int i = 0; i < kCount; ++i) results[i] *= has_gates ? sums[i] : 1;
    }
    out.store(pair, column, results);
  }
};
