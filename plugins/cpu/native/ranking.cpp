// The rounds of the quickselect that ranking.h describes.
#include "ranking.h"

namespace tp {
namespace {

struct Pivot {
  float value, weight;
};

// Estimates from a sample where the running sum reaches `goal`, and gives a value a little nearer the middle.
// The goal is then likely to be on the pivot's smaller side. The sample depends on nothing but the size.
Pivot choose_pivot(const Candidates& candidates, double goal) {
  constexpr int kLargestSample = 32;
  const int size = std::clamp(candidates.size / 256, 3, kLargestSample);
  Pivot sample[kLargestSample];
  uint32_t random = candidates.size;
  for (int i = 0; i < size; ++i) {
    random = random * 1664525 + 1013904223;
    const int at = uint64_t{random} * candidates.size >> 32;
    sample[i] = {candidates.values[at], candidates.weights ? candidates.weights[at] : 1};
  }
  std::sort(sample, sample + size, [](Pivot a, Pivot b) { return a.value > b.value; });

  // It counts from the light end, because a sample is likely to miss the few heaviest candidates.
  double after = (candidates.total - goal) * size / candidates.size;
  int index = size - 1;
  while (index > 0 && (after -= sample[index].weight) > 0) --index;
  const int middle = size / 2, margin = 1 + std::min(index, size - 1 - index) / 3;
  return sample[std::clamp(middle, index - margin, index + margin)];
}

// How the candidates lie around a value.
struct Split {
  double weight_above;
  int above, equal;
};

Split split_at(const Candidates& candidates, float pivot) {
  Ints above{}, equal{};
  const auto count = [&](int, Floats values) TP_INLINE_LAMBDA {
    above -= values > pivot;
    equal -= values == pivot;
  };
  const auto total_of = [](Ints counts) { return fold(counts, [](Ints a, Ints b) { return a + b; }); };
  if (!candidates.weights) {
    scan(candidates.values, candidates.size, NAN, count);
    return {double(total_of(above)), total_of(above), total_of(equal)};
  }
  const double weight = sum_over(candidates.values, candidates.size, NAN, [&](int i, Floats values) TP_INLINE_LAMBDA {
    count(i, values);
    return values > pivot ? load(candidates.weights + i) : Floats{};
  });
  return {weight, total_of(above), total_of(equal)};
}

}  // namespace

Place locate(Candidates candidates, double goal, CandidateStore spare) {
  double before = 0;  // The weight of all that is ranked before the remaining candidates.
  while (true) {
    const Pivot pivot = choose_pivot(candidates, goal - before);
    const Split split = split_at(candidates, pivot.value);
    if (split.above && before + split.weight_above > goal) {
      candidates = keep(candidates, spare, split.weight_above, [=](Floats values) { return values > pivot.value; });
      continue;
    }
    before += split.weight_above;
    const double weight_equal = double{pivot.weight} * split.equal;
    if (before + weight_equal > goal || split.above + split.equal == candidates.size) {
      const double fitting = (goal - before) / pivot.weight;
      const int ties_before = fitting > 0 ? std::min<double>(fitting, split.equal - 1) : 0;
      return {pivot.value, ties_before, before + double{pivot.weight} * (ties_before + 1)};
    }
    before += weight_equal;
    const double weight_below = candidates.total - split.weight_above - weight_equal;
    candidates = keep(candidates, spare, weight_below, [=](Floats values) { return values < pivot.value; });
  }
}

}  // namespace tp
