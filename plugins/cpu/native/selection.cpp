// Argmax, top-k and log-probabilities over rows of logits.
#include "selection.h"

#include <cmath>

#include "program.h"

namespace tp {

std::optional<float> finite_peak(const float* x, int width) {
  constexpr int kChains = 4;
  Floats peaks[kChains], zeros[kChains] = {};
  std::fill_n(peaks, kChains, splat(x[0]));
  const auto take = [&](int chain, Floats value) {
    peaks[chain] = maximum(peaks[chain], value);
    zeros[chain] = fma(value, Floats{}, zeros[chain]);  // It turns to NaN at the first value that is not finite.
  };
  int i = 0;
  for (; i + kChains * kLanes <= width; i += kChains * kLanes) {
    TP_UNROLL for (int chain = 0; chain < kChains; ++chain) take(chain, load(x + i + chain * kLanes));
  }
  for (; i < width; i += kLanes) take(0, load_first(x + i, width - i, x[0]));
  if (sum_lanes(zeros[0] + zeros[1] + zeros[2] + zeros[3]) != 0) return std::nullopt;
  return max_lanes(maximum(maximum(peaks[0], peaks[1]), maximum(peaks[2], peaks[3])));
}

int find(const float* x, int width, float value, int skipped) {
  for (int start = 0;; start += kLanes) {
    while (start + kLanes < width && !any(load(x + start) == value)) start += kLanes;
    for (int i = start; i < start + kLanes; ++i) {
      if (x[i] == value && skipped-- == 0) return i;
    }
  }
}

namespace {

// Leaves the columns of the k largest values in `best`, in order. Until then it is a heap with the worst on top.
void select(const float* x, int width, int32_t* best, int k) {
  const auto better = [x](int32_t a, int32_t b) { return x[a] > x[b] || (x[a] == x[b] && a < b); };
  for (int i = 0; i < k; ++i) best[i] = i;
  std::make_heap(best, best + k, better);
  float worst = x[best[0]];
  for (int start = k; start < width; start += kLanes) {
    if (start + kLanes <= width && !any(load(x + start) > worst)) continue;
    for (int i = start; i < std::min(start + kLanes, width); ++i) {
      if (x[i] <= worst) continue;
      std::pop_heap(best, best + k, better);
      best[k - 1] = i;
      std::push_heap(best, best + k, better);
      worst = x[best[0]];
    }
  }
  std::sort_heap(best, best + k, better);
}

// The sum of exp((x - peak) * gain). Short float runs are added up in double, so the tail is not lost.
double softmax_total(const float* x, int width, float peak, float gain) {
  constexpr int kRun = 64 * kLanes;
  double total = 0;
  for (int start = 0; start < width; start += kRun) {
    Floats sums{};
    for (int i = start; i < std::min(start + kRun, width); i += kLanes) {
      sums += exp((load_first(x + i, width - i, -INFINITY) - peak) * gain);
    }
    total += sum_lanes(sums);
  }
  return total;
}

// The threads share the chunks of all the rows. Then only a row's best chunk is read again.
class Argmax final : public Operation {
 public:
  Argmax(Rows rows, int width, const float* x, int32_t* out)
      : rows_(rows), width_(width), chunks_(ceil_div(width, kChunkColumns)), x_(x), out_(out) {}

  void execute(Pool& pool) override {
    const int rows = rows_.count();
    pool.shared().reserve(sizeof(float) * rows * chunks_);
    float* peaks = pool.shared().as<float>();
    pool.for_each(rows * chunks_, [this, peaks](int task) {
      const int64_t row = task / chunks_, first = task % chunks_ * kChunkColumns;
      peaks[task] = finite_peak(x_ + row * width_ + first, columns_from(first)).value_or(NAN);
    });
    pool.for_each(rows, [this, peaks](int64_t row) {
      const float* own = peaks + row * chunks_;
      const auto peak = finite_peak(own, chunks_);
      if (!peak) return void(out_[row] = -1);
      const int first = find(own, chunks_, *peak) * kChunkColumns;
      out_[row] = first + find(x_ + row * width_ + first, columns_from(first), *peak);
    });
  }

 private:
  int columns_from(int first) const { return std::min(kChunkColumns, width_ - first); }

  Rows rows_;
  int width_, chunks_;
  const float* x_;
  int32_t* out_;
};

}  // namespace

TP_EXPORT int tp_add_argmax(Program* program, Rows rows, int width, const float* x, int32_t* out) {
  return guarded([&] { program->add<Argmax>(rows, width, x, out); });
}

TP_EXPORT int tp_add_top_k(Program* program, Rows rows, int width, int k, const float* x, const float* temperatures,
                           int32_t* out, float* probabilities) {
  return add_rows(program, rows, width, [=](int64_t row) {
    const float* logits = x + row * width;
    int32_t* best = out + row * k;
    const auto peak = finite_peak(logits, width);
    if (!peak) return void(std::fill_n(best, k, -1));
    select(logits, width, best, k);
    const float gain = 1 / temperatures[row];
    const double total = softmax_total(logits, width, *peak, gain);
    for (int i = 0; i < k; ++i) probabilities[row * k + i] = std::exp((logits[best[i]] - *peak) * gain) / total;
  });
}

// `size` is the width of `columns` and of `out`.
TP_EXPORT int tp_add_log_probabilities(Program* program, Rows rows, int width, int size, const float* x,
                                       const int32_t* tokens, const int32_t* wanted, int32_t* columns, float* out) {
  return add_rows(program, rows, width, [=](int64_t row) {
    if (wanted[row] < 0) return;
    const float* logits = x + row * width;
    int32_t* chosen = columns + row * size;
    const auto peak = finite_peak(logits, width);
    const bool is_valid = peak && tokens[row] >= 0 && tokens[row] < width;
    chosen[0] = is_valid ? tokens[row] : -1;
    if (!is_valid) return;
    if (wanted[row]) select(logits, width, chosen + 1, wanted[row]);
    const double log_total = std::log(softmax_total(logits, width, *peak, 1));
    for (int i = 0; i <= wanted[row]; ++i) out[row * size + i] = double{logits[chosen[i]]} - *peak - log_total;
  });
}

}  // namespace tp
