// Norms, activations and the other kernels that take each row by itself.
#include "elementwise.h"

namespace tp {
namespace {

template <class Combine>
int add_map(Program* program, Rows rows, int width, const float* x, const float* y, float* out, Combine combine) {
  return add_rows(program, rows, width,
                  [=](int64_t row) { map(x + row * width, y + row * width, out + row * width, width, combine); });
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

}  // namespace

TP_EXPORT int tp_add_sum(Program* program, Rows rows, int width, const float* x, const float* y, float* out) {
  return add_map(program, rows, width, x, y, out, kSum);
}

TP_EXPORT int tp_add_product(Program* program, Rows rows, int width, const float* x, const float* y, float* out) {
  return add_map(program, rows, width, x, y, out, [](Floats a, Floats b) { return a * b; });
}

// out = function(x), times `up` if there is one.
TP_EXPORT int tp_add_activation(Program* program, Rows rows, int width, int function, const float* x, const float* up,
                                float* out) {
  int status = 0;
  with_activation(Function(function), up != nullptr,
                  [&](auto combine) { status = add_map(program, rows, width, x, up ? up : x, out, combine); });
  return status;
}

// Norms each run of `size` columns of x. With an `update`, it first stores x + update in `sum`, and norms that.
TP_EXPORT int tp_add_norm(Program* program, Rows rows, int width, int size, float eps, const float* x,
                          const float* update, float* sum, const float* weight, float* out) {
  return add_rows(program, rows, width, [=](int64_t row) {
    const int64_t start = row * width;
    if (update) map(x + start, update + start, sum + start, width, kSum);
    for (int64_t at = start; at < start + width; at += size)
      normalize((update ? sum : x) + at, weight, out + at, size, eps);
  });
}

TP_EXPORT int tp_add_gather(Program* program, Rows rows, int width, const float* x, const int32_t* indices,
                            float* out) {
  return add_rows(program, rows, width,
                  [=](int64_t row) { std::copy_n(x + int64_t{indices[row]} * width, width, out + row * width); });
}

TP_EXPORT int tp_add_rope(Program* program, Rows rows, int width, int head_size, int half, const float* x,
                          const int32_t* positions, const float* cos, const float* sin, float* out) {
  return add_rows(program, rows, width, [=](int64_t row) {
    if (positions[row] < 0) return;
    const int64_t angles = int64_t{positions[row]} * half;
    for (int64_t head = row * width; head < (row + 1) * width; head += head_size) {
      for (int i = 0; i < half; i += kLanes) {
        const int count = half - i;
        const Floats c = load_first(cos + angles + i, count), s = load_first(sin + angles + i, count);
        const Floats a = load_first(x + head + i, count), b = load_first(x + head + half + i, count);
        store_first(out + head + i, a * c - b * s, count);
        store_first(out + head + half + i, b * c + a * s, count);
      }
      for (int i = 2 * half; i < head_size; ++i) out[head + i] = x[head + i];
    }
  });
}

}  // namespace tp
