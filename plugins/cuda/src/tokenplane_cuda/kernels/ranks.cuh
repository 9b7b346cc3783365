// A rank orders candidates by value and then by lower column, so no two are equal. 0 is no candidate.
#pragma once

#include "numbers.cuh"

using Rank = u64;

DEVICE Rank rank_by_value(float value, int column) {
  const u32 bits = value == 0 ? 0 : __float_as_uint(value);  // -0 equals 0.
  return Rank(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~u32(column);
}

DEVICE int column_of(Rank rank) { return ~u32(rank); }
