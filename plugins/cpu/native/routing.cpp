#include "routing.h"

#include <functional>

#include "elementwise.h"

namespace tp {
namespace {

// An integer that is larger for a larger value, and for the lower index of two equal values. NaN has a place too.
uint64_t sort_key(float value, int index) {
  value += 0.0f;  // The two zeros are equal.
  const uint32_t bits = load_as<uint32_t>(&value);
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000;
  return uint64_t{ordered} << 32 | uint32_t(~index);
}

int index_of(uint64_t key) { return ~uint32_t(key); }

void sort_largest(uint64_t* keys, int count, int largest) {
  std::partial_sort(keys, keys + largest, keys + count, std::greater<>());
}

void softmax(const float* logits, float* scores, int count) {
  const float peak = *std::max_element(logits, logits + count);
  Floats totals{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats powers = exp(load_first(logits + i, count - i, -INFINITY) - peak);
    store_first(scores + i, powers, count - i);
    totals += powers;
  }
  const float total = sum_lanes(totals);
  map(scores, scores, scores, count, [total](Floats power, Floats) { return power / total; });
}

// The sum of the two largest merits from `first` to `end`.
template <class Merit>
float group_rank(int first, int end, Merit merit) {
  float best = -INFINITY, second = -INFINITY;
  for (int expert = first; expert < end; ++expert) {
    second = std::max(second, std::min(best, merit(expert)));
    best = std::max(best, merit(expert));
  }
  return best + second;
}

}  // namespace

void Routing::choose(int64_t row, Choice* choices, void* scratch) const {
  uint64_t* candidates = static_cast<uint64_t*>(scratch);
  uint64_t* ranks = candidates + experts;
  float* scores = reinterpret_cast<float*>(ranks + groups);
  const float* own = logits + row * experts;
  if (sigmoid) {
    map(own, own, scores, experts, [](Floats logit, Floats) { return activate<Function::kSigmoid>(logit); });
  } else {
    softmax(own, scores, experts);
  }

  const auto merit = [&](int expert) { return choice_bias ? scores[expert] + choice_bias[expert] : scores[expert]; };
  int count = 0;
  if (top_groups < groups) {
    const int size = experts / groups;
    for (int group = 0; group < groups; ++group) {
      ranks[group] = sort_key(group_rank(group * size, (group + 1) * size, merit), group);
    }
    sort_largest(ranks, groups, top_groups);
    for (; count < top_groups * size; ++count) {
      const int expert = index_of(ranks[count / size]) * size + count % size;
      candidates[count] = sort_key(merit(expert), expert);
    }
  } else {
    // Logits are in the scores' order, and stay apart where scores round to 0 or 1.
    for (; count < experts; ++count) candidates[count] = sort_key(choice_bias ? merit(count) : own[count], count);
  }
  sort_largest(candidates, count, top_k);

  float total = 0;
  for (int i = 0; i < top_k; ++i) total += scores[index_of(candidates[i])];
  for (int i = 0; i < top_k; ++i) {
    const int expert = index_of(candidates[i]);
    const float weight = normalize ? scores[expert] / (total + 1e-20f) : scores[expert];
    choices[i] = {expert, scales ? weight * scales[expert] : weight};
  }
}

}  // namespace tp
