// Moves float weights into and out of panels, and looks embeddings up in any matrix.
#include "quantized.h"

namespace tp {
namespace {

// The version of the layout that matrix.h, format.h and compression.h describe.
constexpr int kLayoutVersion = 1;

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

}  // namespace

// The size of its panels.
TP_EXPORT int tp_matrix_bytes(const Matrix* matrix, int64_t* bytes) {
  *bytes = matrix->panels() * matrix->panel_bytes();
  return 0;
}

// All that decides the layout of its panels, apart from its own fields.
TP_EXPORT int tp_matrix_layout(const Matrix* matrix, int32_t* version, int32_t* lanes, int32_t* compressed) {
  *version = kLayoutVersion;
  *lanes = kLanes;
  *compressed = matrix->compressed();
  return 0;
}

// Stores the rows from `first` to `end`.
TP_EXPORT int tp_add_pack(Program* program, const Matrix* target, int first, int end, const void* rows) {
  const Rows panels{nullptr, ceil_div(end, kPanel)};
  return add_rows(program, panels, int64_t{kPanel} * target->inputs, [=, matrix = *target](int panel) {
    const int from = std::max(first, panel * kPanel), to = std::min(end, (panel + 1) * kPanel);
    if (from >= to) return;
    with_float_type(matrix.dtype, [&](auto type) {
      pack_floats(matrix, from, to, static_cast<const decltype(type)*>(rows) + size_t(from - first) * matrix.inputs);
    });
  });
}

TP_EXPORT int tp_add_unpack(Program* program, const Matrix* source, int first, int end, void* rows) {
  return add_rows(program, {nullptr, end - first}, source->inputs, [=, matrix = *source](int64_t row) {
    with_float_type(matrix.dtype, [&](auto type) {
      using T = decltype(type);
      T* target = static_cast<T*>(rows) + row * matrix.inputs;
      read_float_row<T>(matrix, first + row, [target](int64_t k, T weight) { target[k] = weight; });
    });
  });
}

TP_EXPORT int tp_add_embedding(Program* program, Rows rows, const Matrix* table, const int32_t* ids, float* out) {
  return add_rows(program, rows, int64_t{4} * table->inputs, [=, matrix = *table](int64_t row) {
    float* target = out + row * matrix.inputs;
    if (matrix.quantized()) return decode_row(matrix, ids[row], target);
    with_float_type(matrix.dtype, [&](auto type) {
      using T = decltype(type);
      if constexpr (std::is_same_v<T, float>) {
        return read_float_row<T>(matrix, ids[row], [target](int64_t k, float weight) { target[k] = weight; });
      }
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
