// AVX2 with FMA and F16C. Included by vector.h, which describes these operations.
#pragma once

#include <immintrin.h>

#include "x86_tiles.h"

namespace tp {

TP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TP_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TP_INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask) != 0; }
TP_INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
TP_INLINE void store_halves(Half* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

TP_INLINE Words look_up(Words table, Words indices) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}
TP_INLINE Ints load_bytes(const void* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from)));
}

TP_INLINE void store_bytes(void* to, Ints x) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

// For each mask of eight bits, the lanes whose bits are set.
struct ChosenLanes {
  int8_t of[256][8] = {};

  constexpr ChosenLanes() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int lane = 0, count = 0; lane < 8; ++lane) {
        if (mask >> lane & 1) of[mask][count++] = lane;
      }
    }
  }
};
inline constexpr ChosenLanes kChosenLanes;

TP_INLINE int store_chosen(float* to, Floats x, Ints chosen) {
  const unsigned mask = _mm256_movemask_ps((__m256)chosen);
  store(to, _mm256_permutevar8x32_ps(x, (__m256i)load_bytes(kChosenLanes.of[mask])));
  return __builtin_popcount(mask);
}

}  // namespace tp
