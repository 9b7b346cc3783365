// Armv8-A NEON. Included by vector.h, which describes these operations.
#pragma once

#include <arm_neon.h>

namespace tp {

TP_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
TP_INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
TP_INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
TP_INLINE Floats load(const Half* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }
TP_INLINE void store_halves(Half* to, Floats x) { store(to, vcvt_f16_f32(x)); }
TP_INLINE Words look_up(Words table, Words indices) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

TP_INLINE void accumulate_quads(Words& sums, Words weights, Words quad, Words steps) {
  const int32x4_t dots = vpaddlq_s16(multiply_byte_pairs(weights, quad));
  sums += (Words)dots * (steps >> 16);
}

}  // namespace tp
