// Finds where a running sum of weights passes a goal, over values ranked largest first, without sorting them.
// It is a quickselect: each round takes a pivot, sums the weights above it, and keeps the side that holds the goal.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd/vector.h"

namespace tp {

// Values in any order, with their weights. The weights can be read up to the end of the last vector.
struct Candidates {
  const float* values;
  const float* weights;  // Null: each weighs 1.
  int size;
  double total;  // The sum of the weights. It only guides the choice of pivots, so an estimate will do.
};

// Where to write candidates. Each array has a vector to spare at its end.
struct CandidateStore {
  float* values;
  float* weights;
};

// A place in the ranking. Equal values are ranked by column.
struct Place {
  float value;
  int ties_before;
  double running_sum;  // Its own weight is included.

  bool is_before(const Place& other) const {
    return value > other.value || (value == other.value && ties_before < other.ties_before);
  }
};

// Calls `body(i, vector)` along `values`. The last vector is filled up with `fill`.
template <class Body>
TP_INLINE void scan(const float* values, int size, float fill, Body body) {
  int i = 0;
  _Pragma("GCC unroll 2") for (; i + kLanes <= size; i += kLanes) body(i, load(values + i));
  if (i < size) body(i, load_first(values + i, size - i, fill));
}

// The sum of `term(i, vector)` over a scan. Short float runs are added up in double, so small terms are not lost.
template <class Term>
TP_INLINE double sum_over(const float* values, int size, float fill, Term term) {
  constexpr int kChains = 4, kRun = 8 * kChains * kLanes;
  double total = 0;
  int start = 0;
  for (; start + kRun <= size; start += kRun) {
    Floats sums[kChains];
    clear(sums);
    _Pragma("GCC unroll 1") for (int i = start; i < start + kRun;) {
      TP_UNROLL for (int chain = 0; chain < kChains; ++chain, i += kLanes) sums[chain] += term(i, load(values + i));
    }
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  for (; start < size; start += kLanes) total += sum_lanes(term(start, load_first(values + start, size - start, fill)));
  return total;
}

// Copies the candidates whose values pass `test`, which no NaN does. `to` may be where they are now.
template <class Test>
Candidates keep(Candidates from, CandidateStore to, double total, Test test) {
  int size = 0;
  scan(from.values, from.size, NAN, [&](int i, Floats values) TP_INLINE_LAMBDA {
    const Ints chosen = test(values);
    if (from.weights) store_chosen(to.weights + size, load(from.weights + i), chosen);
    size += store_chosen(to.values + size, values, chosen);
  });
  return {to.values, from.weights ? to.weights : nullptr, size, total};
}

// The first place at which the running sum is above `goal`, or else the last. There must be a candidate.
Place locate(Candidates candidates, double goal, CandidateStore spare);

}  // namespace tp
