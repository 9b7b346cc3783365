// AVX-512 F, BW, DQ and VL, with or without VNNI. Included by vector.h, which describes these operations.
#pragma once

#include <immintrin.h>

#if defined(__AVX512F__)
#include "x86_tiles.h"
#endif

namespace tp {

// The masked forms, with every lane on, keep GCC 12 from warning about the plain ones' undefined source.
constexpr __mmask16 kAllLanes = 0xffff;

TP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
TP_INLINE Floats maximum(Floats a, Floats b) { return _mm512_maskz_max_ps(kAllLanes, a, b); }
TP_INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }
TP_INLINE Floats load(const Half* from) { return _mm512_maskz_cvtph_ps(kAllLanes, load_as<__m256i>(from)); }

TP_INLINE void store_halves(Half* to, Floats x) {
  store(to, _mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

TP_INLINE Words look_up(Words table, Words indices) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}
TP_INLINE Ints load_bytes(const void* from) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(kAllLanes, load_as<__m128i>(from));
}

TP_INLINE void store_bytes(void* to, Ints x) { store(to, _mm512_maskz_cvtepi32_epi8(kAllLanes, (__m512i)x)); }

TP_INLINE int store_chosen(float* to, Floats x, Ints chosen) {
  const __mmask16 mask = _mm512_movepi32_mask((__m512i)chosen);
  store(to, _mm512_maskz_compress_ps(mask, x));
  return __builtin_popcount(mask);
}

#if !defined(TP_HAS_ACCUMULATE)
TP_INLINE void accumulate_quads(Words& sums, Words weights, Words quad, Words steps) {
  sums += (Words)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)weights, (__m512i)quad), (__m512i)steps);
}

TP_INLINE void accumulate_dots(Words (&sums)[2], Words low, Words high, const char* inputs, int quad) {
  const auto spread = (__m512i)(load_as<uint32_t>(inputs + 4 * quad) + Words{});
  sums[0] = (Words)_mm512_dpbusd_epi32((__m512i)sums[0], (__m512i)low, spread);
  sums[1] = (Words)_mm512_dpbusd_epi32((__m512i)sums[1], (__m512i)high, spread);
}
#endif

}  // namespace tp
