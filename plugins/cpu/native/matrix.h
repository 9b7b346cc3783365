// How a weight matrix is stored: in panels of kPanel outputs, each laid out in the order that a product reads it.
//
//   float32, float16   [input][output]
//   bfloat16           the same, but outputs j and j + kLanes share a word: a shift and a mask widen them.
//                      With AVX-512 it is then compressed, as compression.h describes
//   int8               for each group: kPanel float16 scales, then [four inputs][output][4] bytes, each plus 128
//   int4               for each group: the scales, then [four inputs][lane][4] bytes, whose low and high nibbles are
//                      outputs lane and lane + kLanes, each plus 8
#pragma once

#include "compression.h"

namespace tp {

constexpr int kPanel = 2 * kLanes;
constexpr int kScaleBytes = kPanel * sizeof(Half);

struct Matrix {
  char* data;
  int32_t outputs;
  int32_t inputs;
  Dtype dtype;
  int32_t group_size;  // 32 or 64, if it is quantised.

  bool quantized() const { return dtype == Dtype::kInt8 || dtype == Dtype::kInt4; }
  bool compressed() const { return kCompresses && dtype == Dtype::kBFloat16; }
  bool has_format_of(const Matrix& other) const { return dtype == other.dtype && group_size == other.group_size; }
  int panels() const { return ceil_div(outputs, kPanel); }
  int groups() const { return inputs / group_size; }
  size_t group_bytes() const { return kScaleBytes + kPanel * group_size / (dtype == Dtype::kInt4 ? 2 : 1); }

  size_t header_bytes() const { return compressed() ? bases_bytes(inputs) : 0; }

  size_t panel_bytes() const {
    if (quantized()) return groups() * group_bytes();
    return header_bytes() + size_t{kPanel} * inputs * (dtype == Dtype::kFloat32 ? 4 : 2);
  }

  char* panel(int index) const { return data + index * panel_bytes(); }
};

}  // namespace tp
