// Mamba-2's recurrence. The rows of a head's state are independent, so a task takes as many as fit the first-level
// cache through the whole sequence, in place.
#include "states.h"

namespace tp {
namespace {

constexpr int kTileRows = 4;
constexpr int kTaskFloats = 5120;

struct Scan {
  StateBatch batch;
  int heads, head_size, state_size, groups;
  float dt_min, dt_max;
  const float *x, *dt, *a_log, *dt_bias, *d;
  float *state, *out;
};

// One token's part, for one head.
struct Token {
  const float *b, *c;
  float step, decay, skip;
};

using Quad = float __attribute__((vector_size(16)));

TP_INLINE Quad sum_quads(Floats x) {
  Quad quads[kLanes / 4];
  store(quads, x);
  TP_UNROLL for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return quads[0];
}

// A row has a sum for each lane. Those of four rows are folded together, each in the same order.
template <int kRows>
TP_INLINE void update(float* rows, int64_t size, Token token, const float* inputs, float* results) {
  Floats sums[kRows], gains[kRows];
  clear(sums);
  TP_UNROLL for (int r = 0; r < kRows; ++r) gains[r] = splat(token.step * inputs[r]);
  each_vector(size, [&](int64_t at, int count) __attribute__((always_inline)) {
    const Floats b = load_first(token.b + at, count), c = load_first(token.c + at, count);
    TP_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats held = fma(gains[r], b, load_first(rows + r * size + at, count) * token.decay);
      store_first(rows + r * size + at, held, count);
      sums[r] = fma(held, c, sums[r]);
    }
  });
  Quad q[kTileRows];
  TP_UNROLL for (int r = 0; r < kTileRows; ++r) q[r] = sum_quads(sums[r % kRows]);
  const auto pairs = [](Quad a, Quad b) { return Quad{a[0], a[2], b[0], b[2]} + Quad{a[1], a[3], b[1], b[3]}; };
  const Quad totals = pairs(pairs(q[0], q[1]), pairs(q[2], q[3]));
  TP_UNROLL for (int r = 0; r < kRows; ++r) results[r] = totals[r] + token.skip * inputs[r];
}

class SelectiveScan final : public Phase, Scan {
 public:
  explicit SelectiveScan(const Scan& arguments)
      : Scan(arguments),
        rows_per_task_(std::max(1, kTaskFloats / state_size / kTileRows) * kTileRows),
        parts_(ceil_div(head_size, rows_per_task_)) {}

  int plan() override {
    find_spans(batch, spans_);
    return spans_.size() * heads * parts_;
  }

  void run(int task, int) noexcept override {
    const Span& span = spans_[task / parts_ / heads];
    const int64_t head = task / parts_ % heads, size = state_size, first = task % parts_ * rows_per_task_;
    const int64_t out_width = int64_t{heads} * head_size, width = out_width + 2 * groups * size;
    const int count = std::min<int64_t>(rows_per_task_, head_size - first);
    float* held = state + (span.slot * out_width + head * head_size + first) * size;
    if (span.fresh) std::fill_n(held, count * size, 0.0f);
    const float rate = -std::exp(a_log[head]);
    for (int64_t row = span.start; row < span.stop; ++row) {
      const float* inputs = x + row * width + head * head_size + first;
      const float *b = x + row * width + out_width + head / (heads / groups) * size, *c = b + groups * size;
      prefetch_floats(inputs, width, count);
      prefetch_floats(b, width, size);
      prefetch_floats(c, width, size);
      const float step = std::clamp(softplus(dt[row * heads + head] + dt_bias[head]), dt_min, dt_max);
      const Token token{b, c, step, std::exp(rate * step), d[head]};
      float* results = out + row * out_width + head * head_size + first;
      prefetch_floats(results, out_width, count);
      int r = 0;
      for (; r + kTileRows <= count; r += kTileRows) {
        if (row == span.start) prefetch_floats(held, (r + 2 * kTileRows) * size, kTileRows * size);
        update<kTileRows>(held + r * size, size, token, inputs + r, results + r);
      }
      for (; r < count; ++r) update<1>(held + r * size, size, token, inputs + r, results + r);
    }
  }

 private:
  const int rows_per_task_, parts_;
  std::vector<Span> spans_;
};

}  // namespace

TP_EXPORT int tp_add_selective_scan(Program* program, const StateBatch* batch, int heads, int head_size, int state_size,
                                    int groups, float dt_min, float dt_max, const float* x, const float* dt,
                                    const float* a_log, const float* dt_bias, const float* d, float* state,
                                    float* out) {
  const Scan arguments{*batch, heads, head_size, state_size, groups, dt_min, dt_max,
                       x,      dt,    a_log,     dt_bias,    d,      state,  out};
  return guarded([&] { program->add<SelectiveScan>(arguments); });
}

}  // namespace tp
