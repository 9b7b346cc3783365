// A quantised format, as the contract's QuantFormat has it, and how one block of a panel is laid out.
//
// A block is a supergroup, or else a group. It has a header, and then its values:
//
//   scales, offsets   [output], in the scale dtype
//   for each group    [output] bytes: its zero points, or its scale factors and then its offset factors.
//                     Factors of 4 bits share a byte, with the scale's in the low nibble
//   integers          for each chunk of 16 inputs, `bits` vectors. Signed values are first made unsigned, by a bias
//   float8            [two inputs][output][2] bytes
//
// At 8 bits, vector 2q + h of a chunk is [lane][4]: inputs 4q to 4q + 3 of output h * kLanes + lane. Narrower values
// are split into planes of 4, 2 and 1 bits, lowest first. A plane of w bits is w vectors, each of which holds that part
// of 8 / w of those vectors, starting from its low bits.
#pragma once

#include "compression.h"

namespace tp {

constexpr int kPanel = 2 * kLanes;

struct Format {
  int32_t bits;  // 0 if the matrix is not quantised.
  int32_t group_size;
  int32_t block_size;
  Dtype scale_dtype;
  int32_t has_zeros;
  int32_t has_offsets;
  int32_t factor_bits;  // 0 with no supergroups.
  int32_t has_codebook;
  int32_t is_float8;
  int32_t column_orders;
  int8_t codebook[16];

  // Whether it has only float16 scales, for groups of 32 or 64. Such formats have faster tiles of their own.
  bool is_plain() const {
    const bool has_more = has_zeros || has_offsets || factor_bits || has_codebook || is_float8;
    return !has_more && (bits == 4 || bits == 8) && scale_dtype == Dtype::kFloat16 &&
           (group_size == 32 || group_size == 64);
  }

  // What a stored value is above the contract's.
  constexpr int value_bias() const { return has_offsets || has_codebook || is_float8 ? 0 : 1 << (bits - 1); }
  constexpr int block_groups() const { return block_size / group_size; }
  constexpr int scales_bytes() const { return kPanel * (scale_dtype == Dtype::kFloat32 ? 4 : 2); }
  constexpr int floats_bytes() const { return scales_bytes() * (has_offsets ? 2 : 1); }
  constexpr int group_terms_bytes() const {
    return kPanel * (has_offsets ? factor_bits / 4 : has_zeros || factor_bits);
  }
  constexpr size_t header_bytes() const { return floats_bytes() + size_t(block_groups()) * group_terms_bytes(); }
  constexpr size_t block_bytes() const { return header_bytes() + size_t{kPanel} * block_size * bits / 8; }
};

// Calls `action` with a format's bits, as a compile-time constant.
template <class Action>
auto with_bits(int bits, Action action) {
  if (bits == 2) return action(std::integral_constant<int, 2>{});
  if (bits == 3) return action(std::integral_constant<int, 3>{});
  if (bits == 4) return action(std::integral_constant<int, 4>{});
  if (bits == 5) return action(std::integral_constant<int, 5>{});
  if (bits == 6) return action(std::integral_constant<int, 6>{});
  return action(std::integral_constant<int, 8>{});
}

// Calls `action(offset, shift, low_bit, mask)` for each plane of one of a chunk's eight vectors of values. The plane is
// `offset` bytes into the chunk, at bit `shift` of each byte. It has the values' bits `mask`, which start at `low_bit`.
template <int kBits, class Action>
TP_INLINE void for_each_plane(int vector, Action action) {
  TP_UNROLL for (int width = 8; width > 0; width /= 2) {
    if (!(kBits & width)) continue;
    const int low_bit = kBits & -2 * width, sharing = 8 / width;
    const uint32_t mask = ((1u << width) - 1) * 0x01010101 << low_bit;
    action((low_bit + vector / sharing) * sizeof(Words), vector % sharing * width, low_bit, mask);
  }
}

// One of a chunk's vectors of values, a byte each. With `Bytes` as uint32_t it is the lane at which `chunk` points.
template <int kBits, class Bytes = Words>
TP_INLINE Bytes load_values(const char* chunk, int vector) {
  Bytes values{};
  for_each_plane<kBits>(vector, [&](size_t offset, int shift, int low_bit, uint32_t mask) TP_INLINE_LAMBDA {
    const Bytes plane = load_as<Bytes>(chunk + offset);
    if (low_bit == 0 && (mask << shift & 0x80)) {
      values |= top_bits(plane, shift);
    } else {
      values |= (shift > low_bit ? plane >> (shift - low_bit) : plane << (low_bit - shift)) & mask;
    }
  });
  return values;
}

}  // namespace tp
