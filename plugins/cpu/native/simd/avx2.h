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

TP_INLINE Ints dot_pairs(Shorts a, Shorts b, Ints sums) {
  sums += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm("" : "+x"(sums));  // Integer sums may be reordered, which makes the compiler spill a tile's products.
  return sums;
}

}  // namespace tp
