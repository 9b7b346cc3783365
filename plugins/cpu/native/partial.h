// The result of attention over some of a query's positions, and how such results combine.
#pragma once

#include "program.h"

namespace tp {

// A softmax that is not finished: the largest score, the weights' sum, and the weighted values.
struct Partial {
  float peak;
  float total;  // 0 while nothing has been seen.

  Floats* sums() { return reinterpret_cast<Floats*>(this) + 1; }
  static size_t bytes(int head_size) { return (1 + ceil_div(head_size, kLanes)) * sizeof(Floats); }
  static Partial* at(char* array, int64_t index, int head_size) {
    return reinterpret_cast<Partial*>(array + index * bytes(head_size));
  }

  void merge(Partial& next, int head_size) {
    if (next.total == 0) return;
    if (total == 0) return void(std::memcpy(static_cast<void*>(this), &next, bytes(head_size)));
    // The one with the lower peak is scaled down.
    const bool leads = peak >= next.peak;
    Partial &higher = leads ? *this : next, &lower = leads ? next : *this;
    const Floats factor = exp_of_negative(splat(lower.peak - higher.peak));
    for (int i = 0; i < ceil_div(head_size, kLanes); ++i) sums()[i] = fma(lower.sums()[i], factor, higher.sums()[i]);
    total = lower.total * factor[0] + higher.total;
    peak = higher.peak;
  }

  // A sink is one more score, whose value is zero. If it dwarfs the others, the divisor is infinite and the output 0.
  void finish(float* out, int head_size, const float* sink) {
    const float divisor = sink ? total + exp(splat(*sink - peak))[0] : total;
    for (int i = 0; i < head_size; i += kLanes) store_first(out + i, sums()[i / kLanes] / divisor, head_size - i);
  }
};

}  // namespace tp
