// Moves a quantised matrix into and out of its panels, and decodes its rows.
#pragma once

#include "matrix.h"

namespace tp {

// The arrays of the contract's QuantizedArray. Those that a format lacks are null.
struct QuantizedArrays {
  int8_t* values;
  char* scales;
  char* offsets;
  int8_t* zeros;
  int8_t* scale_factors;
  int8_t* offset_factors;
};

// Writes one output's weights, as floats, in the order in which they are stored.
void decode_row(const Matrix& matrix, int output, float* out);

}  // namespace tp
