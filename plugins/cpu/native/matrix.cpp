// Moves weights into and out of panels, and looks embeddings up in them.
#include "matrix.h"

namespace tp {
namespace {

// One output's weights within a float matrix: element k is at [k * kPanel].
template <class T>
T* float_row(const Matrix& matrix, int output) {
  const int column = output % kPanel;
  const int slot = std::is_same_v<T, BFloat> ? column % kLanes * 2 + column / kLanes : column;
  return reinterpret_cast<T*>(matrix.panel(output / kPanel)) + slot;
}

// One output's weights within one group of a quantised matrix.
class QuantizedGroup {
 public:
  QuantizedGroup(const Matrix& matrix, int output, int group)
      : start_(reinterpret_cast<uint8_t*>(matrix.panel(output / kPanel)) + group * matrix.group_bytes()),
        column_(output % kPanel),
        nibbles_(matrix.dtype == Dtype::kInt4) {}

  Half& scale() const { return reinterpret_cast<Half*>(start_)[column_]; }

  int8_t get(int input) const {
    return nibbles_ ? static_cast<int8_t>(byte(input) << (4 - shift())) >> 4 : static_cast<int8_t>(byte(input));
  }

  void set(int input, int8_t value) const {
    byte(input) = nibbles_ ? (byte(input) & (0xf0 >> shift())) | (value & 0xf) << shift() : value;
  }

 private:
  int shift() const { return column_ / kLanes * 4; }

  uint8_t& byte(unsigned input) const {
    uint8_t* values = start_ + kScaleBytes;
    if (!nibbles_) return values[input / 2 * 2 * kPanel + column_ * 2 + input % 2];
    return values[input / 4 * 2 * kPanel + column_ % kLanes * 4 + input % 2 * 2 + input / 2 % 2];
  }

  uint8_t* start_;
  int column_;
  bool nibbles_;
};

template <class T>
void pack_floats(const Matrix& matrix, int first, int end, const T* rows) {
  constexpr int kRun = 256;  // Inputs at a time: this much of a panel stays in the first-level cache.
  for (int from = 0; from < matrix.inputs; from += kRun) {
    const int count = std::min(kRun, matrix.inputs - from);
    for (int output = first; output < end; ++output) {
      const T* __restrict source = rows + size_t(output - first) * matrix.inputs + from;
      T* __restrict target = float_row<T>(matrix, output) + size_t(from) * kPanel;
      TP_UNROLL for (int k = 0; k < count; ++k) target[k * kPanel] = source[k];
    }
  }
}

// Calls `body(group, index)` for each group of one output, with the group's index in the plain matrix.
template <class Body>
void for_each_group(const Matrix& matrix, int output, Body body) {
  for (int group = 0; group < matrix.groups(); ++group) {
    body(QuantizedGroup(matrix, output, group), size_t(output) * matrix.groups() + group);
  }
}

}  // namespace

TP_EXPORT int tp_matrix_bytes(const Matrix* matrix, int64_t* bytes) {
  *bytes = matrix->panels() * matrix->panel_bytes();
  return 0;
}

// Stores the rows from `first` to `end`. A quantised matrix comes whole, as `rows` of bytes and `scales`.
TP_EXPORT int tp_add_pack(Program* program, const Matrix* target, int first, int end, const void* rows,
                          const Half* scales) {
  const Rows panels{nullptr, ceil_div(end, kPanel)};
  return add_rows(program, panels, int64_t{kPanel} * target->inputs, [=, matrix = *target](int panel) {
    const int from = std::max(first, panel * kPanel), to = std::min(end, (panel + 1) * kPanel);
    if (from >= to) return;
    if (!matrix.quantized()) {
      return with_float_type(matrix.dtype, [&](auto type) {
        pack_floats(matrix, from, to, static_cast<const decltype(type)*>(rows) + size_t(from - first) * matrix.inputs);
      });
    }
    const int size = matrix.group_size;
    for (int output = from; output < to; ++output) {
      for_each_group(matrix, output, [&](QuantizedGroup group, size_t index) {
        const int8_t* values = static_cast<const int8_t*>(rows) + index * size;
        group.scale() = scales[index];
        TP_UNROLL for (int k = 0; k < size; ++k) group.set(k, values[k]);
      });
    }
  });
}

TP_EXPORT int tp_add_unpack(Program* program, const Matrix* source, int first, int end, void* rows, Half* scales) {
  return add_rows(program, {nullptr, end - first}, source->inputs, [=, matrix = *source](int64_t row) {
    if (!matrix.quantized()) {
      return with_float_type(matrix.dtype, [&](auto type) {
        using T = decltype(type);
        const T* stored = float_row<T>(matrix, first + row);
        for (int64_t k = 0; k < matrix.inputs; ++k) static_cast<T*>(rows)[row * matrix.inputs + k] = stored[k * kPanel];
      });
    }
    for_each_group(matrix, row, [&](QuantizedGroup group, size_t index) {
      scales[index] = group.scale();
      for (int k = 0; k < matrix.group_size; ++k)
        static_cast<int8_t*>(rows)[index * matrix.group_size + k] = group.get(k);
    });
  });
}

TP_EXPORT int tp_add_embedding(Program* program, Rows rows, const Matrix* table, const int32_t* ids, float* out) {
  return add_rows(program, rows, int64_t{4} * table->inputs, [=, matrix = *table](int64_t row) {
    float* target = out + row * matrix.inputs;
    if (matrix.quantized()) {
      return for_each_group(matrix, ids[row], [&](QuantizedGroup group, size_t) {
        const float scale = widen(group.scale());
        for (int k = 0; k < matrix.group_size; ++k) *target++ = group.get(k) * scale;
      });
    }
    with_float_type(matrix.dtype, [&](auto type) {
      using T = decltype(type);
      const T* stored = float_row<T>(matrix, ids[row]);
      for (int k = 0; k < matrix.inputs; k += kLanes) {
        T lanes[kLanes] = {};
        for (int lane = 0; lane < std::min(kLanes, matrix.inputs - k); ++lane)
          lanes[lane] = stored[size_t(k + lane) * kPanel];
        store_first(target + k, load(lanes), matrix.inputs - k);
      }
    });
  });
}

}  // namespace tp
