// Probes of the machine's limits, on the threads that the kernels use. The caller times them.
#include "program.h"

namespace tp {
namespace {

template <int kStreams>
float read_streams(const float* data, int64_t count, bool prefetch) {
  constexpr int kLine = 16;
  const int64_t length = count / kStreams;
  Floats sums[kStreams][kLine / kLanes] = {};
  for (int64_t i = 0; i < length; i += kLine) {
    TP_UNROLL for (int s = 0; s < kStreams; ++s) {
      const float* line = data + s * length + i;
      if (prefetch) __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(line) + 2048));
      TP_UNROLL for (int v = 0; v < kLine / kLanes; ++v) sums[s][v] += load(line + v * kLanes);
    }
  }
  Floats total{};
  for (auto& stream : sums) {
    for (Floats sum : stream) total += sum;
  }
  return sum_lanes(total);
}

}  // namespace

// Reads `parts` runs of `count` floats, a multiple of 64, each as 1 to 4 streams. `sink` gets a float a part.
TP_EXPORT int tp_add_read_probe(Program* program, int parts, int count, int streams, int prefetch, const float* data,
                                float* sink) {
  return add_rows(program, {nullptr, parts}, count, [=](int64_t part) {
    with_constant<4>(streams, [&](auto constant) {
      sink[part] = read_streams<decltype(constant)::value>(data + part * count, count, prefetch);
    });
  });
}

// Runs independent multiply-add chains for `turns` turns in each of `parts` tasks, and says how many operations.
TP_EXPORT int tp_add_arithmetic_probe(Program* program, int parts, int turns, float* sink, double* operations) {
  constexpr int kChains = 12;
  *operations = 2.0 * kChains * kLanes * turns * parts;
  return add_rows(program, {nullptr, parts}, turns, [=](int64_t part) {
    const Floats factor = splat(sink[part] + 0.5f), term = splat(sink[part] + 1);
    Floats chains[kChains];
    TP_UNROLL for (int c = 0; c < kChains; ++c) chains[c] = splat(c);
    for (int turn = 0; turn < turns; ++turn) {
      TP_UNROLL for (int c = 0; c < kChains; ++c) chains[c] = fma(chains[c], factor, term);
    }
    TP_UNROLL for (int c = 1; c < kChains; ++c) chains[0] += chains[c];
    sink[part] = 0 * sum_lanes(chains[0]);
  });
}

}  // namespace tp
