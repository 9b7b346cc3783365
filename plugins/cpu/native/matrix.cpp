// Moves weights into and out of panels, and looks embeddings up in them.
#include "matrix.h"

namespace tp {
namespace {

// Where an output's weight is among those of one input.
template <class T>
int slot_of(int output) {
  const int column = output % kPanel;
  return std::is_same_v<T, BFloat> ? column % kLanes * 2 + column / kLanes : column;
}

// One output's weights within a float panel that is not compressed now: element k is at [k * kPanel].
template <class T>
T* float_row(const Matrix& matrix, int output) {
  return reinterpret_cast<T*>(matrix.panel(output / kPanel) + matrix.header_bytes()) + slot_of<T>(output);
}

// Calls `take(k, weight)` for each of one output's weights in a float matrix, in order.
template <class T, class Take>
TP_INLINE void read_float_row(const Matrix& matrix, int output, Take take) {
  if constexpr (kCompresses && std::is_same_v<T, BFloat>) {
    const int slot = slot_of<T>(output);
    PanelReader::of(matrix.panel(output / kPanel), matrix.inputs)
        .read_all(matrix.inputs, [&](int64_t k, Words weights) { take(k, BFloat{((UnsignedShorts)weights)[slot]}); });
  } else {
    const T* stored = float_row<T>(matrix, output);
    for (int64_t k = 0; k < matrix.inputs; ++k) take(k, stored[k * kPanel]);
  }
}

// One output's weights within one group of a quantised matrix.
class QuantizedGroup {
 public:
  QuantizedGroup(const Matrix& matrix, int output, int group)
      : start_(reinterpret_cast<uint8_t*>(matrix.panel(output / kPanel)) + group * matrix.group_bytes()),
        column_(output % kPanel),
        nibbles_(matrix.dtype == Dtype::kInt4) {}

  Half& scale() const { return reinterpret_cast<Half*>(start_)[column_]; }

  int get(int input) const {
    const uint8_t byte = quad(input)[input % 4];
    return nibbles_ ? (byte >> shift() & 0xf) - 8 : byte - 128;
  }

  // Stores the four values from `input` on. Flipping a value's top bit adds the offset.
  void set_quad(int input, const int8_t* values) const {
    const uint32_t bytes = load_as<uint32_t>(values);
    if (!nibbles_) return store(quad(input), bytes ^ 0x80808080);
    const uint32_t others = load_as<uint32_t>(quad(input)) & 0xf0f0f0f0 >> shift();
    store(quad(input), others | ((bytes ^ 0x08080808) & 0x0f0f0f0f) << shift());
  }

 private:
  int shift() const { return column_ / kLanes * 4; }

  uint8_t* quad(unsigned input) const {
    const unsigned columns = nibbles_ ? kLanes : kPanel;
    return start_ + kScaleBytes + 4 * (input / 4 * columns + (column_ & (columns - 1)));
  }

  uint8_t* start_;
  int column_;
  bool nibbles_;
};

// Transposes eight rows of eight 16-bit elements into a panel, by three rounds of interleaving.
TP_INLINE void transpose_eight(const char* const* rows, size_t offset, char* to) {
  using Eight = uint16_t __attribute__((vector_size(16)));
  Eight now[8], next[8];
  TP_UNROLL for (int i = 0; i < 8; ++i) now[i] = load_as<Eight>(rows[i] + offset);
  TP_UNROLL for (int round = 0; round < 3; ++round) {
    TP_UNROLL for (int i = 0; i < 4; ++i) {
      const Eight a = now[i], b = now[i + 4];
      next[2 * i] = Eight{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
      next[2 * i + 1] = Eight{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
    }
    TP_UNROLL for (int i = 0; i < 8; ++i) now[i] = next[i];
  }
  TP_UNROLL for (int i = 0; i < 8; ++i) store(to + i * kPanel * 2, now[i]);
}

// Stores some outputs of one panel. Loading a model is mostly this.
template <class T>
void pack_floats(const Matrix& matrix, int first, int end, const T* rows) {
  if (matrix.compressed()) expand_in_place(matrix.panel(first / kPanel), matrix.inputs);
  int64_t done = 0;
  if (sizeof(T) == 2 && end - first == kPanel) {
    T* panel = float_row<T>(matrix, first);
    const char* by_slot[kPanel];
    for (int64_t row = 0; row < kPanel; ++row) {
      by_slot[float_row<T>(matrix, first + row) - panel] = reinterpret_cast<const char*>(rows + row * matrix.inputs);
    }
    for (; done + 8 <= matrix.inputs; done += 8) {
      for (int slot = 0; slot < kPanel; slot += 8) {
        transpose_eight(by_slot + slot, 2 * done, reinterpret_cast<char*>(panel + done * kPanel + slot));
      }
    }
  }
  for (int output = first; output < end; ++output, rows += matrix.inputs) {
    T* stored = float_row<T>(matrix, output);
    for (int64_t k = done; k < matrix.inputs; ++k) stored[k * kPanel] = rows[k];
  }
  if (matrix.compressed()) compress_in_place(matrix.panel(first / kPanel), matrix.inputs);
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
        for (int k = 0; k < size; k += 4) group.set_quad(k, values + k);
      });
    }
  });
}

TP_EXPORT int tp_add_unpack(Program* program, const Matrix* source, int first, int end, void* rows, Half* scales) {
  return add_rows(program, {nullptr, end - first}, source->inputs, [=, matrix = *source](int64_t row) {
    if (!matrix.quantized()) {
      return with_float_type(matrix.dtype, [&](auto type) {
        using T = decltype(type);
        T* target = static_cast<T*>(rows) + row * matrix.inputs;
        read_float_row<T>(matrix, first + row, [target](int64_t k, T weight) { target[k] = weight; });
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
      T lanes[kLanes] = {};
      read_float_row<T>(matrix, ids[row], [&](int64_t k, T weight) {
        const int lane = k % kLanes;
        lanes[lane] = weight;
        if (lane == kLanes - 1 || k == matrix.inputs - 1) store_first(target + k - lane, load(lanes), lane + 1);
      });
    });
  });
}

}  // namespace tp
