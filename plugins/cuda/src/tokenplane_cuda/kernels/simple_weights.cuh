// A matrix of 16-bit floats, or of the int8 or int4 that the `quantization` option makes.
//
// 16-bit rows are padded with zeros to 16 bytes. Integers are stored unsigned, with 128 or 8 added. Of the eight 4-bit
// ones in a word, the even ones fill its low half and the odd ones its high half, so one mask takes out a pair.
#pragma once

#include "numbers.cuh"

struct Weights {
  const char* data;
  const u16* scales;  // float16 [rows, groups].
  int row_bytes;
  int groups;
  int group_shift;  // A group has 1 << group_shift columns, and at least 32.
  int rows;

  // `count` rows from `first`, as a matrix of their own.
  DEVICE Weights slice(size_t first, int count) const {
    return {data + first * row_bytes, scales + first * groups, row_bytes, groups, group_shift, count};
  }

  // 0 outside the matrix.
  DEVICE float scale(int row, int column) const {
    const int group = column >> group_shift;
    return row < rows && group < groups ? Float16::widen(__ldg(scales + size_t(row) * groups + group)) : 0;
  }
};

// Byte `index` of `word`, times `scale`. The byte is placed in the mantissa of 32768, which avoids a slow conversion.
DEVICE float scaled_byte(u32 word, int index, float scale) {
  return fmaf(__uint_as_float(__byte_perm(word, 0x47000000, 0x7404 | index << 4)), scale, -(32768 + 128) * scale);
}

// The pair of weights at `index` in `word`, as the tensor cores take it.
template <typename Half, int kBits>
DEVICE u32 weight_pair(u32 word, int index, float scale) {
  if constexpr (kBits == 16) {
    return word;
  } else if constexpr (kBits == 8) {
    return Half::pack(scaled_byte(word, 2 * index, scale), scaled_byte(word, 2 * index + 1, scale));
  } else {
    constexpr u32 kSigns = 0x80008000;
    const u32 offset = (word >> 4 * index & 0x000f000f) | Half::kUnitStep;
    const u32 integers = Half::fma(offset, Half::kOne, Half::kUnitStep | 0x00080008 | kSigns);
    return Half::fma(integers, Half::pack(scale, scale), kSigns);
  }
}

// Sixteen bytes of a row.
template <typename Half, int kBits>
struct SimplePiece {
  static constexpr int kColumns = 128 / kBits;

  Chunk words;
  float scale;

  static DEVICE bool is_in_a_row(const Weights& weights, int index) { return index * 16 < weights.row_bytes; }

  static DEVICE SimplePiece load(const Weights& weights, int row, int index) {
    SimplePiece piece = {};
    if (row < weights.rows && is_in_a_row(weights, index)) {
      piece.words = load_once(weights.data + size_t(row) * weights.row_bytes + index * 16);
    }
    if (kBits < 16) piece.scale = weights.scale(row, index * kColumns);
    return piece;
  }

  static DEVICE float row_factor(const Weights&, int) { return 1; }

  DEVICE Chunk pairs(int eight, float) const {
    constexpr int kPairsPerWord = 16 / kBits;
    Chunk pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = 4 * eight + i;
      pairs[i] = weight_pair<Half, kBits>(words[at / kPairsPerWord], at % kPairsPerWord, scale);
    }
    return pairs;
  }

  static DEVICE void finish(const Weights&, int, Floats<4>&) {}
};
