// The two 16-bit float types, and matrices whose dtype is known only at run time. No CUDA header is needed.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

constexpr float kLog2E = 1.44269504f;
constexpr float kLowest = -3.40282347e38f;

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Each type works on pairs in one register, with the first value in the low half.
struct Bfloat16 {
  static constexpr u32 kOne = 0x3f803f80;
  static constexpr u32 kUnitStep = 0x43004300;  // 128, whose last mantissa bit is worth 1.
  static constexpr bool kHasRangeOfFloat = true;

  static DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static DEVICE float widen(u32 pair) { return __uint_as_float(pair << 16); }
  static DEVICE u32 fma(u32 a, u32 b, u32 c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
};

struct Float16 {
  static constexpr u32 kOne = 0x3c003c00;
  static constexpr u32 kUnitStep = 0x64006400;  // 1024.
  static constexpr bool kHasRangeOfFloat = false;

  static DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static DEVICE float widen(u32 pair) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(pair)));
    return value;
  }
  static DEVICE u32 fma(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
};

// Aligned to its size, so that it moves in one instruction, or in 16-byte ones.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T at[kCount];
  DEVICE T& operator[](int i) { return at[i]; }
  DEVICE const T& operator[](int i) const { return at[i]; }
};

template <int kCount>
using Floats = Vector<float, kCount>;
using Chunk = Vector<u32, 4>;

// Sixteen bytes of weights, which no thread of this block reads again.
DEVICE Chunk load_once(const void* from) {
  Chunk words;
  // Not .nc, which would let the assembler move these loads below the wait for the previous kernel.
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
  return words;
}

template <typename Half, int kCount>
DEVICE Floats<kCount> load_halves(const u16* from) {
  Floats<kCount> values;
  if constexpr (kCount == 1) {
    values[0] = Half::widen(*from);
  } else {
    const auto pairs = *reinterpret_cast<const Vector<u32, kCount / 2>*>(from);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = Half::widen(pairs[i / 2] >> i % 2 * 16);
  }
  return values;
}

template <typename Half, int kCount>
DEVICE Vector<u32, kCount / 2> to_halves(const Floats<kCount>& values) {
  Vector<u32, kCount / 2> pairs;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) pairs[i] = Half::pack(values[2 * i], values[2 * i + 1]);
  return pairs;
}

template <typename Half, int kCount>
DEVICE void store_halves(u16* to, const Floats<kCount>& values) {
  if constexpr (kCount == 1) {
    *to = Half::pack(values[0], 0);
  } else {
    *reinterpret_cast<Vector<u32, kCount / 2>*>(to) = to_halves<Half>(values);
  }
}

// Rows are padded to a multiple of 8 elements. The padding may be written, and may hold anything.
struct Matrix {
  enum Dtype { kFloat32, kFloat16, kBfloat16, kInt8 };  // Only int8_cache.cuh can load or store the last.

  void* data;  // Null for an operand that is left out.
  int pitch;
  Dtype dtype;

  // `column` is a multiple of `kCount`.
  template <int kCount>
  DEVICE Floats<kCount> load(size_t row, size_t column) const {
    const size_t at = row * pitch + column;
    if (dtype == kBfloat16) return load_halves<Bfloat16, kCount>(static_cast<u16*>(data) + at);
    if (dtype == kFloat16) return load_halves<Float16, kCount>(static_cast<u16*>(data) + at);
    return *reinterpret_cast<Floats<kCount>*>(static_cast<float*>(data) + at);
  }

  template <int kCount>
  DEVICE void store(size_t row, size_t column, const Floats<kCount>& values) const {
    const size_t at = row * pitch + column;
    if (dtype == kBfloat16) return store_halves<Bfloat16>(static_cast<u16*>(data) + at, values);
    if (dtype == kFloat16) return store_halves<Float16>(static_cast<u16*>(data) + at, values);
    *reinterpret_cast<Floats<kCount>*>(static_cast<float*>(data) + at) = values;
  }

  DEVICE float get(size_t row, size_t column) const { return load<1>(row, column)[0]; }
  DEVICE void set(size_t row, size_t column, float value) const { store<1>(row, column, {value}); }
};
