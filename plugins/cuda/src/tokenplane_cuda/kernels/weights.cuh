// The weights of a product, in the format that the macros describe. Both layouts give a `Weights`, which is a matrix,
// and a `Piece`, which is what one thread loads of a row:
//
//   Piece::kColumns                       The weights in a piece.
//   Piece::is_in_a_row(weights, index)    Whether a row has that many pieces.
//   Piece::load(weights, row, index)      Starts the loads. A piece outside the matrix is all zeros.
//   Piece::row_factor(weights, row)       A power of two that brings the row's weights into the range of `Half`.
//   piece.pairs(eight, factor)            The eight weights from 8 * `eight`, times that, for the tensor cores.
//   Piece::finish(weights, row, sums)     Divides a lane's sums by the factors of `row` and of the next row.
#pragma once

#include "numbers.cuh"

using Half = HALF;
constexpr int kBits = WEIGHT_BITS;

#ifdef SCALE_TYPE
#include "general_weights.cuh"
constexpr bool kIsGeneral = true;
using Piece = GeneralPiece<Half>;
#else
#include "simple_weights.cuh"
constexpr bool kIsGeneral = false;
using Piece = SimplePiece<Half, kBits>;
#endif
