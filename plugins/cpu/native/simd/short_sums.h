// Products of bytes that are summed in 16 bits, for short_products.h.
#pragma once

#include "vector.h"

namespace tp {

#if defined(__AVX2__) && (defined(TOKENPLANE_AVX2) || (defined(TOKENPLANE_AVX512) && defined(__AVX512BW__)))
// As in x86_tiles.h, the instructions are spelled out, so that the compiler keeps each sum in one register.
// They are volatile to keep their order, without which Clang spills.

TP_INLINE Words multiply_pairs(Words weights, Words quad) {
  Words products;
  asm volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(weights), "v"(quad));
  return products;
}

TP_INLINE void accumulate_pairs(Words (&sums)[2], Words low, Words high, Words quad) {
  Words products;
  asm volatile(
      "vpmaddubsw %[quad], %[low], %[products]\n\t"
      "vpmaddubsw %[quad], %[high], %[quad]\n\t"
      "vpaddw %[products], %[first], %[first]\n\t"
      "vpaddw %[quad], %[second], %[second]"
      : [first] "+v"(sums[0]), [second] "+v"(sums[1]), [products] "=&v"(products), [quad] "+&v"(quad)
      : [low] "v"(low), [high] "v"(high));
}

TP_INLINE Ints widen_shorts(Words sums, Words steps) {
  asm volatile("vpmaddwd %1, %0, %0" : "+v"(sums) : "v"(steps));
  return (Ints)sums;
}

#else

// Unsigned bytes of `weights` times signed bytes of `quad`, with each two neighbouring products added.
TP_INLINE Words multiply_pairs(Words weights, Words quad) { return (Words)multiply_byte_pairs(weights, quad); }

// Adds the products of both halves of a panel. The sums wrap around.
TP_INLINE void accumulate_pairs(Words (&sums)[2], Words low, Words high, Words quad) {
  sums[0] = (Words)((UnsignedShorts)sums[0] + (UnsignedShorts)multiply_pairs(low, quad));
  sums[1] = (Words)((UnsignedShorts)sums[1] + (UnsignedShorts)multiply_pairs(high, quad));
}

// Adds each lane's two signed sums, and multiplies by a step that fills both halves of `steps`.
TP_INLINE Ints widen_shorts(Words sums, Words steps) {
  return (((Ints)(sums << 16) >> 16) + ((Ints)sums >> 16)) * (Ints)(steps >> 16);
}

#endif

}  // namespace tp
