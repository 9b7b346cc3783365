// Armv8-A NEON, with or without the dot-product and i8mm instructions.
// Included by vector.h, which describes these operations.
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

// A shift of each byte brings in zeros, so it needs no mask.
TP_INLINE Words top_bits(Words x, int shift) { return (Words)((uint8x16_t)x >> shift); }

template <int kQuad>
TP_INLINE void add_dots(Words& sums, Words weights, int8x16_t inputs) {
#if defined(TOKENPLANE_NEON_I8MM)
  sums = (Words)vusdotq_laneq_s32((int32x4_t)sums, (uint8x16_t)weights, inputs, kQuad);
#elif defined(TOKENPLANE_NEON_DOTPROD)
  sums = (Words)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)weights, inputs, kQuad);
#else
  // Compilers would move the halves of the vectors about, so the multiplies are spelled out.
  int16x8_t low, high;
  asm("smull %0.8h, %2.8b, %3.8b\n\t"
      "smull2 %1.8h, %2.16b, %3.16b"
      : "=&w"(low), "=w"(high)
      : "w"(weights), "w"(vdupq_laneq_s32((int32x4_t)inputs, kQuad)));
  // No input is -128, so the sum of two products fits in 16 bits.
  sums = (Words)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, high));
#endif
}

// The instruction picks its quad from a register, so the four quads share one load. Unrolling settles the choice.
TP_INLINE void accumulate_dots(Words (&sums)[2], Words low, Words high, const char* inputs, int quad) {
  const auto quads = load_as<int8x16_t>(inputs);
  if (quad == 0) add_dots<0>(sums[0], low, quads), add_dots<0>(sums[1], high, quads);
  if (quad == 1) add_dots<1>(sums[0], low, quads), add_dots<1>(sums[1], high, quads);
  if (quad == 2) add_dots<2>(sums[0], low, quads), add_dots<2>(sums[1], high, quads);
  if (quad == 3) add_dots<3>(sums[0], low, quads), add_dots<3>(sums[1], high, quads);
}

#if defined(TOKENPLANE_NEON_I8MM)
// Adds to lane 2i + j eight unsigned bytes, half i of `weights`, times eight signed ones, half j of `inputs`.
TP_INLINE void accumulate_block(Words& sums, Words weights, Words inputs) {
  sums = (Words)vusmmlaq_s32((int32x4_t)sums, (uint8x16_t)weights, (int8x16_t)inputs);
}
#endif

}  // namespace tp
