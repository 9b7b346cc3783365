// How a weight matrix is stored: in panels of kPanel outputs, each laid out in the order that a product reads it.
// Engine folders store these bytes, so any change to their meaning must raise kLayoutVersion in matrix.cpp.
//   float32, float16   [input][output]
//   bfloat16           the same, but outputs j and j + kLanes share a word: a shift and a mask widen them.
//                      With AVX-512 it is then compressed, as compression.h describes
//   quantised          block after block, as format.h describes. Any column orders follow the last panel
#pragma once

#include "format.h"

namespace tp {

struct Matrix {
  char* data;
  int32_t outputs;
  int32_t inputs;
  Dtype dtype;  // If it is not quantised.
  Format format;

  bool quantized() const { return format.bits != 0; }
  bool compressed() const { return kCompresses && !quantized() && dtype == Dtype::kBFloat16; }

  // Whether one packing of the inputs serves both.
  bool has_format_of(const Matrix& other) const {
    return dtype == other.dtype && !format.column_orders && !std::memcmp(&format, &other.format, sizeof format);
  }

  int panels() const { return ceil_div(outputs, kPanel); }
  int blocks() const { return inputs / format.block_size; }
  size_t header_bytes() const { return compressed() ? bases_bytes(inputs) : 0; }

  size_t panel_bytes() const {
    if (quantized()) return blocks() * format.block_bytes();
    return header_bytes() + size_t{kPanel} * inputs * (dtype == Dtype::kFloat32 ? 4 : 2);
  }

  char* panel(int index) const { return data + index * panel_bytes(); }

  // Which input each stored column multiplies, in one of the equal parts of a stack. Null if it is not reordered.
  const int32_t* order(int64_t part) const {
    if (!format.column_orders) return nullptr;
    return reinterpret_cast<const int32_t*>(panel(panels())) + part % format.column_orders * inputs;
  }
};

}  // namespace tp
