// The running softmax of 16 queries in one warp, whose scores and sums have the layout of the tensor cores' results.
//
// A lane has queries g and g + 8, and of each 8 keys or columns the two from 2t (see tensor_core.cuh).
#pragma once

#include "attention_queries.cuh"
#include "cooperation.cuh"

// A set of the keys of a tile that this lane holds, with a bit for each.
using LaneKeys = u32;
static_assert(kKeys <= 128);

DEVICE int key_of_bit(int bit) { return bit / 2 * 8 + lane_index() % 4 * 2 + bit % 2; }

// Those among the tile's first `count`.
DEVICE LaneKeys first_keys(int count) {
  const u32 from_own = max(0, count - lane_index() % 4 * 2), bits = from_own / 8 * 2 + min(from_own % 8, 2u);
  return bits >= 32 ? ~0u : (1u << bits) - 1;
}

// Which keys each of a lane's two queries sees.
struct Visible {
  bool is_all;
  LaneKeys keys[2];
};

// What a query's sums are multiplied by at the end. A sink is one more term of the total.
DEVICE float inverse_total(const Attention& a, Place place, float peak, float total) {
  if (a.sinks.data) total += fast_exp2(kLog2E * a.sinks.get(0, u32(place.column) / a.head_size) - peak * a.scale);
  return 1 / total;
}

// One query's result over some of the positions.
struct Part {
  Floats<4> sums[kHead / 4];
  Floats<4> peak_and_total;
};

// `kColumns` columns of softmax(q K^T) V, not yet divided by `totals`.
template <int kColumns>
struct RunningSoftmax {
  Floats<4> sums[kColumns / 8] = {};
  float peaks[2] = {kLowest, kLowest};  // Finite, so that a query that has seen nothing makes no NaN.
  float totals[2] = {};                 // This lane's share. Four lanes make up a query.

  // Turns scores into weights. Returns the factors for `rescale`, which must come before the weights add to the sums.
  template <int kResults>
  DEVICE Floats<2> weigh(const Attention& a, Floats<4> (&scores)[kResults], const Visible& visible) {
    if (a.cap_slope != 0) {
#pragma unroll
      for (int i = 0; i < 4 * kResults; ++i) scores[i / 4][i % 4] = tanhf(a.cap_slope * scores[i / 4][i % 4]);
    }
    if (!visible.is_all) {
#pragma unroll
      for (int i = 0; i < 4 * kResults; ++i) {
        const bool sees = visible.keys[i / 2 % 2] >> (i / 4 * 2 + i % 2) & 1;
        if (!sees) scores[i / 4][i % 4] = __uint_as_float(0xff800000);  // Minus infinity.
      }
    }
    return {exponentiate<0>(scores, a.scale), exponentiate<1>(scores, a.scale)};
  }

  // Moves the sums to the new peaks.
  DEVICE void rescale(const Floats<2>& factors) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) sums[i / 4][i % 4] *= factors[i / 2 % 2];
  }

  // Writes the results of the tile's queries from `first_query`, once they have seen all their positions.
  DEVICE void store(const Attention& a, const QueryTile& tile, int first_query, int first_column) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Place place = tile.locate(a, first_query + lane_index() / 4 + 8 * which);
      const float total = reduce_lanes<4>(totals[which], Sum{});
      if (place.row < 0) continue;
      const float inverse = inverse_total(a, place, peaks[which], total);
      const int lane_column = first_column + lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        store_pair(a, place, lane_column + 8 * i, sums[i][2 * which] * inverse, sums[i][2 * which + 1] * inverse);
      }
    }
  }

  // Writes what the warp's first `count` queries have so far, to be merged with other parts.
  DEVICE void publish(Part* parts, int count, int first_column) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int query = lane_index() / 4 + 8 * which;
      const float total = reduce_lanes<4>(totals[which], Sum{});
      if (query >= count) continue;
      Floats<2>* pairs = reinterpret_cast<Floats<2>*>(parts[query].sums + first_column / 4) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) pairs[4 * i] = {sums[i][2 * which], sums[i][2 * which + 1]};
      if (first_column == 0 && lane_index() % 4 == 0) parts[query].peak_and_total = {peaks[which], total};
    }
  }

 private:
  template <int kQuery, int kResults>
  DEVICE float exponentiate(Floats<4> (&scores)[kResults], float scale) {
    float peak = peaks[kQuery];
#pragma unroll
    for (int i = 0; i < 2 * kResults; ++i) peak = fmaxf(peak, scores[i / 2][2 * kQuery + i % 2]);
    peak = reduce_lanes<4>(peak, Largest{});
    const float shrink = fast_exp2((peaks[kQuery] - peak) * scale);
    peaks[kQuery] = peak;
    totals[kQuery] *= shrink;
#pragma unroll
    for (int i = 0; i < 2 * kResults; ++i) {
      float& score = scores[i / 2][2 * kQuery + i % 2];
      score = fast_exp2((score - peak) * scale);
      totals[kQuery] += score;
    }
    return shrink;
  }
};

// The weights of 16 keys as an A operand, whose layout is that of two results side by side.
DEVICE Chunk as_operand(const Floats<4>& first, const Floats<4>& second) {
  const auto left = to_halves<Half>(first), right = to_halves<Half>(second);
  return {left[0], left[1], right[0], right[1]};
}
