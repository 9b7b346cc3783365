// What every product does with its sums: the scale of a folded norm, the bias, and then the work of its role.
//
// A role takes the place of a later kernel. It first rounds the sums as a store would have, so that it gives that
// kernel's bits.
#pragma once

#include "projection.cuh"

// `kCount` neighbouring outputs of one row, from a low run and from its high run.
template <int kCount>
struct PairedSums {
  Floats<kCount> low, high;
};

template <int kCount>
DEVICE Floats<kCount> rounded(const Floats<kCount>& values) {
  const auto pairs = to_halves<Half>(values);
  Floats<kCount> widened;
#pragma unroll
  for (int i = 0; i < kCount; ++i) widened[i] = Half::widen(pairs[i / 2] >> i % 2 * 16);
  return widened;
}

// For a matrix that the planner has found to be in the product's own dtype.
DEVICE u16* half_at(const Matrix& matrix, size_t row, int column) {
  return static_cast<u16*>(matrix.data) + row * matrix.pitch + column;
}

template <int kCount>
DEVICE void scale_and_add_bias(Floats<kCount>& sums, float factor, const Projection& part, int column) {
  const bool has_bias = part.bias.data && column < part.weights.rows;
  const Floats<kCount> bias = has_bias ? part.bias.load<kCount>(0, column) : Floats<kCount>{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = fmaf(sums[i], factor, bias[i]);
}

template <int kCount>
DEVICE void store_gated(const Projections& all, int row, int column, const PairedSums<kCount>& sums) {
  Floats<kCount> results = activate(all.function, sums.low);
#pragma unroll
  for (int i = 0; i < kCount; ++i) results[i] *= sums.high[i];
  store_halves<Half>(half_at(all.parts[0].out, row, column), results);
}

// Stores the residual plus the sums, and what a folded norm needs of that. Returns the sum of its squares.
template <int kCount>
DEVICE float store_residual(const Projections& all, int row, int column, Floats<kCount> sums, float divisor) {
  const Floats<kCount> residual = load_halves<Half, kCount>(half_at(all.residual, row, column));
  const Floats<kCount> weights = all.norm.follows() ? all.norm.weight.load<kCount>(0, column) : Floats<kCount>{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] += residual[i];
  store_halves<Half>(half_at(all.parts[0].out, row, column), sums);
  if (!all.norm.follows()) return 0;

  const float inverse = Half::kHasRangeOfFloat ? 1 : __fdividef(1, divisor);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    squares = fmaf(sums[i], sums[i], squares);
    sums[i] *= weights[i] * inverse;
  }
  store_halves<Half>(half_at(all.norm.weighted, row, column), sums);
  return squares;
}

// Queries go to their projection's output, and keys and values to the cache alone.
template <int kCount>
DEVICE void rotate_and_store(const Projections& all, int owner, int row, int column, PairedSums<kCount> sums) {
  const Role role = all.roles[owner];
  const int position = all.positions[row], half = 1 << all.distance_shift;
  if (position < 0) return;
  const int head = column >> all.distance_shift >> 1, index = column & (half - 1);
  const long long to_row = role == Role::kQueries ? row : cache_row(all.pages, all.table, all.positions, row, head);
  if (role != Role::kValues) {
    const Floats<kCount> cos = all.cos.load<kCount>(position, index), sin = all.sin.load<kCount>(position, index);
#pragma unroll
    for (int i = 0; i < kCount; ++i) rotate(sums.low[i], sums.high[i], cos[i], sin[i]);
  }
  if (to_row < 0) return;
  const Matrix to = role == Role::kQueries ? all.parts[owner].out
                    : role == Role::kKeys  ? all.pages.keys
                                           : all.pages.values;
  const int to_column = role == Role::kQueries ? column : index;
  to.store(to_row, to_column, sums.low);
  to.store(to_row, to_column + half, sums.high);
}

// One lane's place in a pair of runs.
struct Share {
  int owner, pair, row;
  bool is_live;
};

// Finishes a pair of runs of `kLanes * kCount` outputs each. A whole warp calls it, with one row for each run of
// `kLanes` lanes. `factor` and `divisor` are those of the folded norm.
template <int kLanes, int kCount>
DEVICE void finish_pair(const Projections& all, Share share, PairedSums<kCount> sums, float factor, float divisor) {
  const auto [owner, pair, row, is_live] = share;
  const Run low = all.run<kLanes * kCount>(owner, pair, false), high = all.run<kLanes * kCount>(owner, pair, true);
  const int offset = lane_index() % kLanes * kCount, outputs = all.parts[owner].weights.rows;
  const int low_column = low.first_output + offset, high_column = high.first_output + offset;
  const Role role = all.roles[owner];
  float squares = 0;
  if (is_live && low_column < outputs) {
    scale_and_add_bias(sums.low, factor, all.parts[low.part], low_column);
    scale_and_add_bias(sums.high, factor, all.parts[high.part], high_column);
    if (role != Role::kPlain) sums = {rounded(sums.low), rounded(sums.high)};

    if (role == Role::kPlain) {
      all.parts[owner].out.store(row, low_column, sums.low);
      if (high_column < outputs) all.parts[owner].out.store(row, high_column, sums.high);
    } else if (role == Role::kGate) {
      store_gated(all, row, low_column, sums);
    } else if (role == Role::kResidual) {
      squares = store_residual(all, row, low_column, sums.low, divisor);
      if (high_column < outputs) squares += store_residual(all, row, high_column, sums.high, divisor);
    } else {
      rotate_and_store(all, owner, row, low_column, sums);
    }
  }
  if (!all.norm.follows()) return;
  squares = reduce_lanes<kLanes>(squares, Sum{});
  if (is_live && offset == 0 && low_column < outputs) all.norm.leave(row, pair, squares, divisor);
}

constexpr int kTiledRunOutputs = 32;

// The epilogue of a tiled product, for `rows` live rows from `first_row`, and `pairs` pairs of runs from `first_pair`.
// Their sums lie side by side in shared memory, with `pitch` floats to a row. A whole warp calls it.
DEVICE void finish_rows(const Projections& all, int owner, int first_pair, int pairs, const float* sums, int pitch,
                        int first_row, int rows) {
  constexpr int kLanes = kTiledRunOutputs / 8;
  if (rows <= 0) return;
  const float divisor = all.norm.weight_divisor<Half>();
#pragma unroll 1
  for (int done = 0; done < rows; done += 32 / kLanes) {
    const int wanted = done + lane_index() / kLanes, row = min(wanted, rows - 1);
    const float factor = all.norm.row_factor<kLanes>(first_row + row);
    const Floats<8>* own = reinterpret_cast<const Floats<8>*>(sums + row * pitch) + lane_index() % kLanes;
#pragma unroll 1
    for (int pair = 0; pair < pairs; ++pair, own += 2 * kLanes) {
      const Share share = {owner, first_pair + pair, first_row + row, wanted < rows};
      finish_pair<kLanes, 8>(all, share, {own[0], own[kLanes]}, factor, divisor);
    }
  }
}
