// The vectors that the kernels are written in. An instruction set supplies their width and a few operations.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#define TP_INLINE inline __attribute__((always_inline))
#define TP_INLINE_LAMBDA __attribute__((always_inline))
#define TP_UNROLL _Pragma("GCC unroll 16")

// Whether four products of bytes add straight to each 32-bit lane. Plain NEON takes four instructions for that.
#if defined(TOKENPLANE_AVX512_VNNI) || defined(TOKENPLANE_AVX2_VNNI) || defined(TOKENPLANE_NEON)
#define TP_HAS_DOTS
#endif

namespace tp {

// The other instruction sets multiply unsigned bytes of weights by signed bytes of inputs.
#if defined(TOKENPLANE_NEON) && !defined(TOKENPLANE_NEON_I8MM)
constexpr bool kDotsTakeSignedWeights = true;
#else
constexpr bool kDotsTakeSignedWeights = false;
#endif

#if defined(TOKENPLANE_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(TOKENPLANE_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(TOKENPLANE_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

template <class T>
TP_INLINE T load_as(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
TP_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// The address is worked out as an integer, since it may lie outside any allocation.
template <int kLocality = 3, class Address>
TP_INLINE void prefetch_near(Address near, uintptr_t distance) {
  __builtin_prefetch(reinterpret_cast<const void*>((uintptr_t)near + distance), 0, kLocality);
}

// The same pointer, but the compiler forgets what it has read or written there. It would otherwise keep that in
// registers which a tile cannot spare, and then spill it.
template <class T>
TP_INLINE T* afresh(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// The same vector. With AVX2, GCC then keeps interleaved chains interleaved, where it would finish one after another.
TP_INLINE Floats in_order(Floats value) {
#if defined(TOKENPLANE_AVX2)
  asm volatile("" : "+x"(value));
#endif
  return value;
}

// Zeroes an array of vectors one by one, which lets it live in registers. `= {}` goes through memory.
template <class T>
TP_INLINE void clear(T& value) {
  if constexpr (std::is_array_v<T>) {
    TP_UNROLL for (size_t i = 0; i < std::extent_v<T>; ++i) clear(value[i]);
  } else {
    value = T{};
  }
}

// Subtracting zero changes no bit, and spreads the scalar over the lanes.
TP_INLINE Floats splat(float value) { return value - Floats{}; }

// Unsigned bytes times signed bytes, with each two neighbouring products added.
TP_INLINE Shorts multiply_byte_pairs(Words unsigned_bytes, Words signed_bytes) {
  const auto a = (UnsignedShorts)unsigned_bytes, b = (UnsignedShorts)signed_bytes;
  return (Shorts)(a & 0xff) * ((Shorts)(b << 8) >> 8) + (Shorts)(a >> 8) * ((Shorts)b >> 8);
}

}  // namespace tp

// Each of these defines:
//   fma(a, b, c)             a * b + c
//   maximum(a, b)            unspecified where either is NaN
//   any(mask)                whether a lane of a comparison is set
//   load(const Half*)        kLanes values, widened
//   store_halves(to, x)      kLanes values, rounded to nearest even
//   look_up(table, indices)  for each byte of `indices`, which is under 16, that byte of the 16 that `table` repeats
// With TP_HAS_DOTS:
//   accumulate_dots(sums, low, high, inputs, quad)
//                            adds to each lane of sums[0] its four bytes of `low`, and of sums[1] those of `high`,
//                            times quad `quad` of the 16 signed bytes at `inputs`, which are within 127 of zero
// Without it:
//   accumulate_quads(sums, weights, quad, steps)
//                            adds to each lane its four unsigned bytes of `weights` times its four signed bytes of
//                            `quad`, which are within 64 of zero, times a step that fills both halves of `steps`
// x86 also has its own `accumulate`, `load_bytes`, `store_bytes` and `store_chosen`.
#if defined(TOKENPLANE_AVX512)
#include "avx512.h"
#elif defined(TOKENPLANE_AVX2)
#include "avx2.h"
#elif defined(TOKENPLANE_NEON)
#include "neon.h"
#else
#include "portable.h"
#endif

namespace tp {

#if !defined(TP_HAS_ACCUMULATE)
TP_INLINE void accumulate(Floats& sums, Floats a, Floats b) { sums = fma(a, b, sums); }
#endif

#if !defined(TOKENPLANE_AVX2) && !defined(TOKENPLANE_AVX512)
using FewBytes = int8_t __attribute__((vector_size(kLanes)));
TP_INLINE Ints load_bytes(const void* from) { return __builtin_convertvector(load_as<FewBytes>(from), Ints); }
TP_INLINE void store_bytes(void* to, Ints x) { store(to, __builtin_convertvector(x, FewBytes)); }

// Stores the lanes that a comparison chose, side by side, and returns their number. It may write a whole vector.
TP_INLINE int store_chosen(float* to, Floats x, Ints chosen) {
  int count = 0;
  TP_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    to[count] = x[lane];
    count -= chosen[lane];
  }
  return count;
}
#endif

// Each byte's bits from `shift` up, moved down.
template <class Bytes>
TP_INLINE Bytes top_bits(Bytes x, int shift) {
  return x >> shift & (0xffu >> shift) * 0x01010101;
}

// Spreads one of the floats at `values` over the lanes. The whole vector that holds it must be readable.
TP_INLINE Floats splat_element(const float* values, int index) {
#if defined(TOKENPLANE_NEON)
  // Its multiply-add picks a lane from a register, so four elements share one load.
  Floats four = load_as<Floats>(values + index / 4 * 4);
  asm("" : "+w"(four));
  return splat(four[index % 4]);
#else
  return splat(values[index]);
#endif
}

TP_INLINE Floats load(const float* from) { return load_as<Floats>(from); }

TP_INLINE Floats load(const BFloat* from) {
  using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
  return (Floats)(__builtin_convertvector(load_as<Narrow>(from), Words) << 16);
}

// The first `count` lanes, which may be more than there are. The rest are `fill`.
TP_INLINE Floats load_first(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Floats value = splat(fill);
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

TP_INLINE void store_first(float* to, Floats value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

TP_INLINE void store_rounded(float* to, Floats value) { store(to, value); }
TP_INLINE void store_rounded(Half* to, Floats value) { store_halves(to, value); }

TP_INLINE void store_rounded(BFloat* to, Floats value) {
  using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Words bits = (Words)value;
  const Words rounded = value == value ? bits + 0x7fff + ((bits >> 16) & 1) : bits | 0x400000;
  store(to, __builtin_convertvector(rounded >> 16, Narrow));
}

template <class T>
TP_INLINE float widen(T value) {
  T lanes[kLanes] = {value};
  return load(lanes)[0];
}

// Each lane takes the value of the one whose index differs from its own by the bit kBit.
template <int kBit, class Vector>
TP_INLINE Vector exchange(Vector x) {
  Vector exchanged;
  TP_UNROLL for (int lane = 0; lane < kLanes; ++lane) exchanged[lane] = x[lane ^ kBit];
  return exchanged;
}

// Folds the lanes in halves: a fixed order, and a short chain. `combine` takes whole vectors.
template <int kHalf = kLanes / 2, class Vector, class Combine>
TP_INLINE auto fold(Vector x, Combine combine) {
  if constexpr (kHalf == 0) {
    return x[0];
  } else {
    return fold<kHalf / 2>(combine(x, exchange<kHalf>(x)), combine);
  }
}

TP_INLINE float sum_lanes(Floats x) {
  return fold(x, [](Floats a, Floats b) { return a + b; });
}

template <class Vector>
TP_INLINE auto max_lanes(Vector x) {
  return fold(x, [](Vector a, Vector b) { return a > b ? a : b; });
}

// Adding this leaves a small float's nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

// e^x within 3e-7 of its value. It is exactly 0 below -87 and infinite above 88, and NaN stays NaN.
TP_INLINE Floats exp(Floats x) {
  const Floats shifted = fma(x, splat(1.44269504f), splat(kRounder));
  const Floats power = shifted - kRounder;
  // What is left of x, within ln(2) / 2 of zero. ln(2) is split so that the first product is exact.
  const Floats rest = fma(power, splat(-1.42860682e-6f), fma(power, splat(-0.693145752f), x));
  Floats series = splat(1.0f / 720);
  TP_UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series =
      fma(series, rest, splat(term));
  const Floats value = series * (Floats)(((Words)shifted + 127) << 23);
  return x < -87.0f ? Floats{} : x > 88.0f ? splat(__builtin_inff()) : value;
}

// As kRounder, but the low bits are then the exponent field of 2 to that integer.
constexpr float kBiasedRounder = kRounder + 127;
// The polynomial that is nearest to 2^x from -0.5 to 0.5. Its highest term comes first.
constexpr float kPowerOfTwo[] = {0.00132647273f, 0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.0f};

// e^x for x of at most 0, in fewer operations than `exp`. Its relative error is under 2e-7 + 2e-8 * |x|, which is less
// than the rounding of a score causes. It is exactly 0 below -87, and NaN stays NaN.
TP_INLINE Floats exp_of_negative(Floats x) {
  constexpr float kLog2E = 1.44269504f;
  const Floats shifted = fma(x, splat(kLog2E), splat(kBiasedRounder));
  const Floats rest = fma(x, splat(kLog2E), kBiasedRounder - shifted);
  Floats series = splat(kPowerOfTwo[0]);
  TP_UNROLL for (int term = 1; term < 6; ++term) series = fma(series, rest, splat(kPowerOfTwo[term]));
  return (Floats)((Ints)(series * (Floats)((Words)shifted << 23)) & ~(x < -87.0f));
}

// Near zero the form in e^x cancels, so the Taylor series takes over there. NaN stays NaN.
TP_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  Floats series = splat(-1382.0f / 155925);
  TP_UNROLL for (float term : {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series =
      fma(series, square, splat(term));
  return square < 0.16f ? x * series : 1.0f - 2.0f / (exp(x + x) + 1.0f);
}

}  // namespace tp
