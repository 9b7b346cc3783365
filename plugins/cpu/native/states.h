// What the recurrent kernels share. Each takes a sequence token by token, so chunking cannot change a bit.
#pragma once

#include <cmath>

#include "program.h"

namespace tp {

struct StateBatch {
  const int32_t *positions, *starts, *slots;
  int32_t sequences;
};

// A sequence's live rows in this step.
struct Span {
  int64_t slot, start, stop;
  bool fresh;  // It starts from zeros, whatever its slot holds.
};

inline void find_spans(const StateBatch& batch, std::vector<Span>& spans) {
  spans.clear();
  for (int sequence = 0; sequence < batch.sequences; ++sequence) {
    const int start = batch.starts[sequence];
    int stop = start;
    while (stop < batch.starts[sequence + 1] && batch.positions[stop] >= 0) ++stop;
    if (stop > start && batch.slots[sequence] >= 0)
      spans.push_back({batch.slots[sequence], start, stop, batch.positions[start] == 0});
  }
}

inline void reserve_each(Pool& pool, size_t floats) {
  for (int thread = 0; thread < pool.threads(); ++thread) pool.own(thread).reserve(floats * sizeof(float));
}

inline float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

// Calls `body(at, lanes)` along `size` floats. For whole vectors, `lanes` is a constant.
template <class Body>
TP_INLINE void each_vector(int64_t size, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= size; at += kLanes) body(at, kLanes);
  if (at < size) body(at, size - at);
}

// Rows lie too far apart for the processor to see the next one coming.
TP_INLINE void prefetch_floats(const float* near, int64_t distance, int count) {
  for (int i = 0; i < count; i += 16) prefetch_near(near, (distance + i) * sizeof(float));
}

}  // namespace tp
