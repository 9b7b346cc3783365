// Armv8-A NEON. Included by vector.h, which describes these operations.
#pragma once

#include <arm_neon.h>

namespace tp {

TP_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
TP_INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
TP_INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
TP_INLINE Floats load(const Half* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }
TP_INLINE void store_halves(Half* to, Floats x) { store(to, vcvt_f16_f32(x)); }
TP_INLINE Shorts load_bytes(const void* from) { return vmovl_s8(load_as<int8x8_t>(from)); }

TP_INLINE Ints dot_pairs(Shorts a, Shorts b, Ints sums) {
  return sums + (Ints)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

}  // namespace tp
