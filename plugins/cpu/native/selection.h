// Searches along one row of logits.
#pragma once

#include <optional>

namespace tp {

// A row of logits is cut into chunks of this many columns, which threads can share. A draw's bits depend on it.
constexpr int kChunkColumns = 4096;

// The largest value, or nothing if the row holds a NaN or an infinity.
std::optional<float> finite_peak(const float* x, int width);

// The column that holds `value`, after `skipped` others that do. There must be one.
int find(const float* x, int width, float value, int skipped = 0);

}  // namespace tp
