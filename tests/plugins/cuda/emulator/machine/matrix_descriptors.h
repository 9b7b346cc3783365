// The 64 bits that tell wgmma where an operand lies in shared memory, for elements of 16 bits.
//
// The fields are those of the PTX manual's "Matrix Descriptor Format", and the addresses those of its table of
// canonical layouts. An operand is indexed by k, which is summed along, and by `outer`, which is m for A and n for B.
#pragma once

#include "ordering.h"

class MatrixDescriptor {
 public:
  explicit MatrixDescriptor(u64 bits)
      : start_(bytes_at(bits, 0)), leading_(bytes_at(bits, 16)), stride_(bytes_at(bits, 32)) {
    constexpr u32 kWidths[] = {16, 128, 64, 32};
    width_ = kWidths[bits >> 62];
    if (bits >> 49 & 7) throw Fault{"a matrix descriptor with a base offset is not emulated"};
    if (bits & ~0xc00e'3fff'3fff'3fff) throw Fault{"a matrix descriptor has bits set outside its fields"};
    // With no base offset, the operand starts in the first row of the swizzle's pattern.
    if (start_ >> 3 & (width_ - 16))
      throw Fault{"misaligned address: a wgmma operand starts inside a swizzle's pattern"};
  }

  // Of the 8 elements from `k` on.
  u32 k_major_address(u32 outer, u32 k) const {
    const u32 along_k = k / 8 * (is_swizzled() ? 16 : leading_);
    return swizzled(outer % 8 * width_ + outer / 8 * stride_ + along_k);
  }

  // Of the 8 elements from `outer` on.
  u32 mn_major_address(u32 outer, u32 k) const {
    const u32 outer_step = is_swizzled() ? leading_ : stride_, k_step = is_swizzled() ? stride_ : leading_;
    return swizzled(2 * outer % width_ + 2 * outer / width_ * outer_step + k % 8 * width_ + k / 8 * k_step);
  }

 private:
  static u32 bytes_at(u64 bits, int first_bit) { return (bits >> first_bit & 0x3fff) << 4; }

  bool is_swizzled() const { return width_ > 16; }

  // Swizzle<B, 4, 3> of the whole address: B bits from bit 7 are XORed into those from bit 4.
  u32 swizzled(u32 offset) const {
    const u32 address = start_ + offset;
    return address ^ (address >> 3 & (width_ - 16));
  }

  u32 start_, leading_, stride_;
  u32 width_;  // Of the swizzle in bytes, and 16 with none.
};
