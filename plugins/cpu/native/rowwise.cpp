// Norms, activations and the other kernels that take each row by itself.
#include "elementwise.h"
#include "rope.h"

namespace tp {
namespace {

// The elements in a task. An activation does more with each than a sum or a product does.
constexpr int kTaskElements = 8192, kActivationElements = 2048;

// Takes the live rows as one array, so that even one wide row is shared among the threads.
template <class Combine>
class MapPhase final : public Phase {
 public:
  MapPhase(Rows rows, int width, int per_task, const float* x, const float* y, float* out, Combine combine)
      : rows_(rows), width_(width), per_task_(per_task), x_(x), y_(y), out_(out), combine_(combine) {}

  int plan() override { return ceil_div(rows_.count() * width_, per_task_); }

  void run(int task, int) noexcept override {
    const int64_t first = task * per_task_;
    map(x_ + first, y_ + first, out_ + first, std::min(per_task_, rows_.count() * width_ - first), combine_);
  }

 private:
  Rows rows_;
  int64_t width_, per_task_;
  const float *x_, *y_;
  float* out_;
  Combine combine_;
};

template <class Combine>
int add_map(Program* program, Rows rows, int width, int per_task, const float* x, const float* y, float* out,
            Combine combine) {
  return guarded([&] { program->add<MapPhase<Combine>>(rows, width, per_task, x, y, out, combine); });
}

constexpr auto kSum = [](Floats x, Floats y) { return x + y; };

void normalize(const float* x, const float* weight, float* out, int size, float eps) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats value = load_first(x + i, size - i);
    squares = fma(value, value, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / size + eps);
  map(x, weight, out, size, [scale](Floats value, Floats gain) { return value * scale * gain; });
}

// The sum of `term(x)` over a row, in four chains. The last vector is filled with `neutral`, whose term is 0.
template <class Term>
TP_INLINE float sum_row(const float* x, int width, float neutral, Term term) {
  Floats sums[4];
  clear(sums);
  int i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
    TP_UNROLL for (int chain = 0; chain < 4; ++chain) sums[chain] += term(load(x + i + chain * kLanes));
  }
  for (; i < width; i += kLanes) sums[0] += term(load_first(x + i, width - i, neutral));
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The variance is summed about the mean, so that a large mean does not cancel it.
void layer_normalize(const float* x, const float* weight, const float* bias, float* out, int width, float eps) {
  const float mean = sum_row(x, width, 0, [](Floats value) { return value; }) / width;
  const float squares = sum_row(x, width, mean, [mean](Floats value) { return (value - mean) * (value - mean); });
  const float scale = 1 / std::sqrt(squares / width + eps);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    const Floats offset = bias ? load_first(bias + i, left) : Floats{};
    store_first(out + i, fma((load_first(x + i, left) - mean) * scale, load_first(weight + i, left), offset), left);
  }
}

}  // namespace

TP_EXPORT int tp_add_sum(Program* program, Rows rows, int width, const float* x, const float* y, float* out) {
  return add_map(program, rows, width, kTaskElements, x, y, out, kSum);
}

TP_EXPORT int tp_add_product(Program* program, Rows rows, int width, const float* x, const float* y, float* out) {
  return add_map(program, rows, width, kTaskElements, x, y, out, [](Floats a, Floats b) { return a * b; });
}

// out = function(x), times `up` if there is one.
TP_EXPORT int tp_add_activation(Program* program, Rows rows, int width, int function, const float* x, const float* up,
                                float* out) {
  if (Function(function) == Function::kGelu && !up) {
    return add_map(program, rows, width, kTaskElements, x, x, out, PlainGelu{});
  }
  int status = 0;
  with_activation(Function(function), up != nullptr, [&](auto combine) {
    status = add_map(program, rows, width, kActivationElements, x, up ? up : x, out, combine);
  });
  return status;
}

// Norms each run of `size` columns of x. With an `update`, it first stores x + update in `sum`, and norms that.
TP_EXPORT int tp_add_norm(Program* program, Rows rows, int width, int size, float eps, const float* x,
                          const float* update, float* sum, const float* weight, float* out) {
  const int64_t cost = int64_t{3} * width;  // It passes over a row up to three times.
  return add_rows(program, rows, cost, [=](int64_t row) {
    const int64_t start = row * width;
    if (update) map(x + start, update + start, sum + start, width, kSum);
    for (int64_t at = start; at < start + width; at += size)
      normalize((update ? sum : x) + at, weight, out + at, size, eps);
  });
}

TP_EXPORT int tp_add_layer_norm(Program* program, Rows rows, int width, float eps, const float* x, const float* weight,
                                const float* bias, float* out) {
  const int64_t cost = int64_t{3} * width;  // It passes over a row three times.
  return add_rows(program, rows, cost,
                  [=](int64_t row) { layer_normalize(x + row * width, weight, bias, out + row * width, width, eps); });
}

TP_EXPORT int tp_add_gather(Program* program, Rows rows, int width, const float* x, const int32_t* indices,
                            float* out) {
  return add_rows(program, rows, width,
                  [=](int64_t row) { std::copy_n(x + int64_t{indices[row]} * width, width, out + row * width); });
}

TP_EXPORT int tp_add_rope(Program* program, Rows rows, int width, const RotaryTables* rotary, const float* x,
                          const int32_t* positions, float* out) {
  return add_rows(program, rows, width, [=, tables = *rotary](int64_t row) {
    if (positions[row] < 0) return;
    for (int64_t head = row * width; head < (row + 1) * width; head += tables.head_size) {
      tables.rotate(x + head, positions[row], out + head);
    }
  });
}

}  // namespace tp
