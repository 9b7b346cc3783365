// Sample's penalties, biases and masks. Each operation is rounded on its own, as the contract's float32 is.
#pragma once

#include "logit_row.cuh"

// One row of Sample's settings.
struct alignas(32) Settings {
  float temperature, top_p, min_p, repetition, presence, frequency;
};

template <typename T>
struct Table {
  T* data;
  const int* rows;  // Null if there is no table.
  int pitch;

  // Which row of the table belongs to this block's row of logits, or -1.
  DEVICE int own_row() const { return rows ? rows[blockIdx.x] : -1; }
  DEVICE T* at(int row, int column) const { return data + size_t(row) * pitch + column; }
};

struct EditTables {
  Table<int> counts;
  Table<const float> biases;
  Table<const u32> masks;
  const int* recent;  // Null if it is left out.
  int recent_width;
};

class Edits {
 public:
  DEVICE Edits(const EditTables& tables, const Settings& settings)
      : tables_(tables),
        settings_(settings),
        count_row_(tables.counts.own_row()),
        bias_row_(tables.biases.own_row()),
        mask_row_(tables.masks.own_row()) {}

  // `column` is a multiple of 8. A forbidden column becomes minus infinity.
  DEVICE void apply(Floats<8>& values, int column) const {
    if (count_row_ >= 0) penalise(values, column);
    if (bias_row_ >= 0) {
      const auto biases = *reinterpret_cast<const Floats<8>*>(tables_.biases.at(bias_row_, column));
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = __fadd_rn(values[i], biases[i]);
    }
    if (count_row_ >= 0 || bias_row_ >= 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = fminf(fmaxf(values[i], kLowest), -kLowest);
    }
    if (mask_row_ >= 0) {
      const u32 allowed = *tables_.masks.at(mask_row_, column / 32) >> column % 32;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = allowed & 1 << i ? values[i] : -infinity();
    }
  }

  // One thread calls it, after every read of the counts.
  DEVICE void count_drawn(int column) const {
    if (count_row_ >= 0 && !tables_.recent) *tables_.counts.at(count_row_, column) += 2;
  }

 private:
  // Few columns are penalised, so the loop takes only those. Registers cannot be indexed, hence the selections.
  DEVICE void penalise(Floats<8>& values, int column) const {
    u32 recent = 0;  // This and `pending` have a bit for each of the 8 columns.
    for_each_recent([&](int other) { recent |= u32(other - column) < 8 ? 1 << (other - column) : 0; });
#pragma unroll 1
    for (u32 pending = counted_columns(column) | recent; pending != 0; pending &= pending - 1) {
      const u32 chosen = pending & -pending;
      const int chosen_column = column + 31 - __clz(chosen);
      float value = values[0];
#pragma unroll
      for (int i = 1; i < 8; ++i) value = chosen & 1 << i ? values[i] : value;
      int times = *tables_.counts.at(count_row_, chosen_column) >> 1;
      if (recent & chosen) for_each_recent([&](int other) { times += other == chosen_column; });
      value = penalised(value, times);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = chosen & 1 << i ? value : values[i];
    }
  }

  DEVICE float penalised(float value, int times) const {
    value = value > 0 ? __fdiv_rn(value, settings_.repetition) : __fmul_rn(value, settings_.repetition);
    return times > 0 ? __fsub_rn(value, __fadd_rn(settings_.presence, __fmul_rn(settings_.frequency, times))) : value;
  }

  // A bit for each of 8 columns whose count is not 0.
  DEVICE u32 counted_columns(int column) const {
    const int* const stored = tables_.counts.at(count_row_, column);
    const int width = tables_.counts.pitch;
    Vector<int, 8> counts;
    if (width % 4 == 0 && column + 8 <= width) {  // The table's rows are not padded.
      counts = *reinterpret_cast<const Vector<int, 8>*>(stored);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) counts[i] = column + i < width ? stored[i] : 0;
    }
    u32 counted = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) counted |= counts[i] != 0 ? 1 << i : 0;
    return counted;
  }

  template <typename Visit>
  DEVICE void for_each_recent(Visit visit) const {
#pragma unroll 1
    for (int i = 0; i < tables_.recent_width; ++i) visit(tables_.recent[size_t(blockIdx.x) * tables_.recent_width + i]);
  }

  const EditTables& tables_;
  const Settings& settings_;
  int count_row_, bias_row_, mask_row_;
};
