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

#if defined(TOKENPLANE_AVX2_VNNI)
#define TP_DOT "%{vex%} vpdpbusd"  // The assembler otherwise chooses AVX-512's encoding, which these processors lack.
#else
#define TP_DOT "vpdpbusd"
#endif

#if defined(TP_HAS_DOTS)
TP_INLINE void accumulate_dots(Words (&sums)[2], Words low, Words high, const char* inputs, int quad) {
  const Words spread = load_as<uint32_t>(inputs + 4 * quad) + Words{};
  asm volatile(TP_DOT " %[spread], %[low], %0\n\t" TP_DOT " %[spread], %[high], %1"
               : "+&v"(sums[0]), "+v"(sums[1])
               : [low] "v"(low), [high] "v"(high), [spread] "v"(spread));
}
#endif

}  // namespace tp
