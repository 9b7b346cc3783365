// The compiler's own vectors, for any little-endian processor. Included by vector.h, which describes these.
#pragma once

namespace tp {

using FourHalves = uint16_t __attribute__((vector_size(8)));

TP_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
TP_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
TP_INLINE bool any(Ints mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

TP_INLINE Floats load(const Half* from) {
  const Words bits = __builtin_convertvector(load_as<FourHalves>(from), Words);
  const Ints magnitude = (Ints)(bits & 0x7fff);
  const Ints normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24f;
  return (Floats)((Words)(magnitude < 0x400 ? (Ints)subnormal : normal) | (bits & 0x8000) << 16);
}

TP_INLINE void store_halves(Half* to, Floats x) {
  const Words magnitude = (Words)x & 0x7fffffff;
  // In a sum with one half, the float's last place is the half's subnormal step, so the addition rounds.
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) - (Words)splat(0.5f);
  const Words normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Words too_large = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words bits = magnitude < 113u << 23 ? subnormal : magnitude < 143u << 23 ? normal : too_large;
  store(to, __builtin_convertvector(bits | ((Words)x >> 16 & 0x8000), FourHalves));
}

// It is not inlined, because the unrolled tiles would each hold hundreds of copies of its loop.
__attribute__((noinline)) inline Words look_up(Words table, Words indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes found{};
  for (int i = 0; i < 16; ++i) found[i] = ((Bytes)table)[((Bytes)indices)[i]];
  return (Words)found;
}

TP_INLINE void accumulate_quads(Words& sums, Words weights, Words quad, Words steps) {
  const Words pairs = (Words)multiply_byte_pairs(weights, quad);
  sums += (Words)(((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16)) * (steps >> 16);
}

}  // namespace tp
