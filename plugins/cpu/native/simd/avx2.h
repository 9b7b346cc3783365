// AVX2 with FMA and F16C. Included by vector.h, which describes these operations.
#pragma once

#include <immintrin.h>

namespace tp {

TP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TP_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TP_INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask) != 0; }
TP_INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
TP_INLINE void store_halves(Half* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
TP_INLINE Shorts load_bytes(const void* from) { return (Shorts)_mm256_cvtepi8_epi16(load_as<__m128i>(from)); }

// A tile takes all 16 registers. Left to itself, the compiler moves its sums between them and spills some.
TP_INLINE void accumulate(Floats& sums, Floats a, Floats b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
}

TP_INLINE void accumulate_pairs(Ints& low_sums, Ints& high_sums, const int16_t* pair, Shorts low, Shorts high) {
  Ints spread, products;
  asm("vbroadcastss %[pair], %[spread]\n\t"
      "vpmaddwd %[low], %[spread], %[products]\n\t"
      "vpmaddwd %[high], %[spread], %[spread]\n\t"
      "vpaddd %[products], %[low_sums], %[low_sums]\n\t"
      "vpaddd %[spread], %[high_sums], %[high_sums]"
      : [low_sums] "+x"(low_sums), [high_sums] "+x"(high_sums), [spread] "=&x"(spread), [products] "=&x"(products)
      : [pair] "m"(*reinterpret_cast<const int16_t (*)[2]>(pair)), [low] "x"(low), [high] "x"(high));
}

}  // namespace tp
