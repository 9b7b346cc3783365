// The steps of a tile's inner loop, for AVX2 and AVX-512. Included by vector.h, which describes these operations.
//
// A tile takes nearly every register. Left to itself, the compiler moves the sums between them and spills some.
#pragma once

#define TP_HAS_ACCUMULATE

namespace tp {

TP_INLINE void accumulate(Floats& sums, Floats a, Floats b) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}

TP_INLINE void accumulate_quads(Words& sums, Words weights, Words quad, Words steps) {
  Words products;
  asm("vpmaddubsw %[quad], %[weights], %[products]\n\t"
      "vpmaddwd %[steps], %[products], %[products]\n\t"
      "vpaddd %[products], %[sums], %[sums]"
      : [sums] "+v"(sums), [products] "=&v"(products)
      : [weights] "v"(weights), [quad] "v"(quad), [steps] "v"(steps));
}

#if defined(TOKENPLANE_AVX512_VNNI)
TP_INLINE void accumulate_bytes(Words& sums, Words weights, Words quad) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(quad));
}
#endif

}  // namespace tp
