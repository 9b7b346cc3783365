// The decoder of every quantised format. general_layout.py writes what it reads, and says how that is laid out.
//
//   weight = (level - zero) * (scale * scale_factor) + offset * offset_factor
//
// The macros say which terms the format has. The sizes of its groups are known only at run time, so that they need no
// code of their own. A weight is computed in float32, and is rounded once for the tensor cores.
#pragma once

#include "numbers.cuh"

enum class ScaleType { kFloat16, kBfloat16, kFloat32 };

namespace format {
constexpr int kBits = WEIGHT_BITS;
constexpr ScaleType kScaleType = ScaleType::SCALE_TYPE;
constexpr bool kHasZeros = ZERO_POINTS, kHasOffsets = OFFSETS, kIsFloat8 = FLOAT8;
constexpr int kFactorBits = FACTOR_BITS;  // 0 with no supergroups.
constexpr int kRunColumns = RUN_COLUMNS;  // 32 if that divides a group, and else 16. A run lies within one group.
constexpr bool kHasCodebook = CODEBOOK;
constexpr u32 kLevels[4] = {LEVELS};  // The codebook, with 128 added to each level, from the lowest byte.

constexpr int kFirstWords = kBits < 4 ? 2 : 4, kSecondWords = kBits - kFirstWords;  // Of a piece, in each plane.
constexpr int kBlockBytes = (kScaleType == ScaleType::kFloat32 ? 4 : 2) * (1 + kHasOffsets);
constexpr int kGroupBytes = kHasZeros ? 1 : kFactorBits * (1 + kHasOffsets) / 8;
constexpr int kBias = kHasCodebook ? 128 : kHasOffsets ? 0 : 1 << (kBits - 1);  // It makes a level unsigned.
}  // namespace format

// Divides a number under 2^31 by a size that is fixed for a launch.
struct Divisor {
  u32 multiplier, shift;

  DEVICE u32 divide(u32 number) const { return __umulhi(number, multiplier) >> shift; }
};

// An array with a row for each row of the matrix.
struct Section {
  const char* data;
  size_t row_bytes;

  DEVICE const char* at(int row, u32 offset) const { return data + row * row_bytes + offset; }
  DEVICE Section from(size_t row) const { return {data + row * row_bytes, row_bytes}; }
};

struct Weights {
  const char* data;  // The first plane.
  const char* second_plane;
  Section blocks, groups;
  const unsigned char* exponents;  // With 127 added.
  Divisor by_block, by_group;
  int columns, rows;

  DEVICE int pieces() const { return (columns + 31) >> 5; }

  // `count` rows from `first`, as a matrix of their own.
  DEVICE Weights slice(size_t first, int count) const {
    Weights part = *this;
    part.data += first * pieces() * 4 * format::kFirstWords;
    part.second_plane += first * pieces() * 4 * format::kSecondWords;
    part.blocks = blocks.from(first);
    part.groups = groups.from(first);
    part.exponents += first;
    part.rows = count;
    return part;
  }
};

// Loads `kBytes` in one instruction. Several loads of under 16 bytes share a sector, so those go through L1.
template <int kBytes>
DEVICE void load_words(u32* words, const char* from) {
  if constexpr (kBytes == 16) {
    const Chunk loaded = load_once(from);
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = loaded[i];
  } else if constexpr (kBytes == 8) {
    const uint2 loaded = __ldg(reinterpret_cast<const uint2*>(from));
    words[0] = loaded.x;
    words[1] = loaded.y;
  } else if constexpr (kBytes == 4) {
    words[0] = __ldg(reinterpret_cast<const u32*>(from));
  } else if constexpr (kBytes == 2) {
    words[0] = __ldg(reinterpret_cast<const u16*>(from));
  } else if constexpr (kBytes == 1) {
    words[0] = __ldg(reinterpret_cast<const unsigned char*>(from));
  }
}

// 32768 plus byte `index` of `word`. Placing the byte in the mantissa avoids a slow conversion.
constexpr float kByteBase = 32768;
DEVICE float above_base(u32 word, int index) {
  return __uint_as_float(__byte_perm(word, 0x47000000, 0x7404 | index << 4));
}

// What a group shares, as it is stored. It is decoded only when it is used, so nothing waits for the loads until then.
struct Terms {
  u32 of_block[(format::kBlockBytes + 3) / 4], of_group;

  DEVICE void load(const Weights& weights, int row, int column) {
    const u32 group = weights.by_group.divide(column);
    const u32 block = format::kFactorBits ? weights.by_block.divide(column) : group;
    load_words<format::kBlockBytes>(of_block, weights.blocks.at(row, block * format::kBlockBytes));
    load_words<format::kGroupBytes>(&of_group, weights.groups.at(row, group * format::kGroupBytes));
  }

  DEVICE float scale() const { return term(0); }
  DEVICE float offset() const { return term(1); }

  // What `above_base` gives for a level that equals the zero point.
  DEVICE float origin() const {
    return format::kHasZeros ? above_base(of_group, 0) + (format::kBias - 128) : kByteBase + format::kBias;
  }

  DEVICE float term(int index) const {
    float stored;
    if constexpr (format::kScaleType == ScaleType::kFloat32) stored = __uint_as_float(of_block[index]);
    if constexpr (format::kScaleType == ScaleType::kFloat16) stored = Float16::widen(of_block[0] >> 16 * index);
    if constexpr (format::kScaleType == ScaleType::kBfloat16) stored = Bfloat16::widen(of_block[0] >> 16 * index);
    if constexpr (format::kFactorBits == 8) stored *= above_base(of_group, index) - (kByteBase + 128);
    if constexpr (format::kFactorBits == 4) stored *= above_base(of_group >> 4 * index & 15, 0) - kByteBase;
    return stored;
  }
};

// 32 columns of a row.
struct StoredPiece {
  static constexpr int kColumns = 32;

  u32 words[format::kBits];  // Those of the first plane, and then those of the second.
  Terms runs[kColumns / format::kRunColumns];

  static DEVICE bool is_in_a_row(const Weights& weights, int index) { return index * kColumns < weights.columns; }

  // It must start as zeros, which it keeps outside the matrix.
  DEVICE void fill(const Weights& weights, int row, int index) {
    using namespace format;
    if (row >= weights.rows || !is_in_a_row(weights, index)) return;
    const size_t piece = size_t(row) * weights.pieces() + index;
    load_words<4 * kFirstWords>(words, weights.data + piece * 4 * kFirstWords);
    load_words<4 * kSecondWords>(words + kFirstWords, weights.second_plane + piece * 4 * kSecondWords);
    runs[0].load(weights, row, index * kColumns);
    if constexpr (kRunColumns == 16) {
      if (index * kColumns + 16 < weights.columns) runs[1].load(weights, row, index * kColumns + 16);
    }
  }

  // The eight weights from 8 * `eight`, times `factor`, which is a power of two.
  DEVICE Floats<8> weights(int eight, float factor = 1) const {
    const Terms& terms = runs[8 * eight / format::kRunColumns];
    const float scale = terms.scale() * factor;
    Floats<8> result;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float steps = level_minus_zero(8 * eight + i, terms);
      if constexpr (format::kHasOffsets) {
        result[i] = fmaf(steps, scale, terms.offset() * factor);
      } else {
        result[i] = steps * scale;
      }
    }
    return result;
  }

  // Exact, and 0 for a weight at its zero point whatever the scale is.
  DEVICE float level_minus_zero(int column, const Terms& terms) const {
    if constexpr (format::kIsFloat8) {
      // The sign, the exponent and the mantissa move to their places in a float32, whose exponent has a bias of 120
      // more. That holds for subnormals too.
      const int on_top = words[column / 4] << (24 - column % 4 * 8);
      return __int_as_float(on_top >> 4 & 0x87f00000) * 0x1p120f;
    } else if constexpr (format::kHasCodebook) {
      const int nibble = column % 4 * 2 + column / 4 % 2;
      return above_base(look_up(words[column / 8] >> nibble / 4 * 16), nibble % 4) - terms.origin();
    } else {
      return above_base(values(column / 4), column % 4) - terms.origin();
    }
  }

  // The values of the four columns from 4 * `four`, one in each byte.
  DEVICE u32 values(int four) const {
    using namespace format;
    if constexpr (format::kBits == 8) {
      return words[four];
    } else if constexpr (kSecondWords == 0) {
      return fields<kFirstWords>(words, four);
    } else {
      return fields<kFirstWords>(words, four) | fields<kSecondWords>(words + kFirstWords, four) << kFirstWords;
    }
  }

  // A plane of `kWidth` words holds that many bits of each value.
  template <int kWidth>
  static DEVICE u32 fields(const u32* plane, int four) {
    constexpr int kPerByte = 8 / kWidth;
    return plane[four / kPerByte] >> four % kPerByte * kWidth & 0x01010101u * ((1 << kWidth) - 1);
  }

  // The levels of the four lowest nibbles. A permutation takes three bits of each, and the fourth chooses its table.
  static DEVICE u32 look_up(u32 nibbles) {
    const u32 from_lower = __byte_perm(format::kLevels[0], format::kLevels[1], nibbles & 0x7777);
    const u32 from_upper = __byte_perm(format::kLevels[2], format::kLevels[3], nibbles & 0x7777);
    return __byte_perm(from_lower, from_upper, 0x3210 | (nibbles >> 1 & 0x4444));
  }
};

// A piece for the tensor cores. The scales may lie far outside float16's range. So in float16 a row is divided by two
// to the power of its exponent, and its sums are multiplied by that again.
template <typename Half>
struct GeneralPiece : StoredPiece {
  static DEVICE GeneralPiece load(const Weights& weights, int row, int index) {
    GeneralPiece piece = {};
    piece.fill(weights, row, index);
    return piece;
  }

  static DEVICE float row_factor(const Weights& weights, int row) {
    return Half::kHasRangeOfFloat ? 1 : power_of_two(2 * 127 - exponent_of(weights, row));
  }

  DEVICE Chunk pairs(int eight, float factor) const { return to_halves<Half>(weights(eight, factor)); }

  static DEVICE void finish(const Weights& weights, int row, Floats<4>& sums) {
    if constexpr (!Half::kHasRangeOfFloat) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] *= power_of_two(exponent_of(weights, row + i % 2));
    }
  }

  static DEVICE u32 exponent_of(const Weights& weights, int row) {
    return row < weights.rows ? __ldg(weights.exponents + row) : 127;
  }

  static DEVICE float power_of_two(u32 exponent_plus_127) { return __uint_as_float(exponent_plus_127 << 23); }
};
