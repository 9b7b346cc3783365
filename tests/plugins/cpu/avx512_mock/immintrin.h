// The AVX-512 intrinsics that the kernels use, lane by lane, so that their 16-lane shapes run on any x86-64.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

using __mmask16 = uint16_t;
using __m512 = float __attribute__((vector_size(64)));
using __m512i = long long __attribute__((vector_size(64)));
using __m256i = long long __attribute__((vector_size(32)));
using __m128i = long long __attribute__((vector_size(16)));
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

namespace mock {
using Halves = _Float16 __attribute__((vector_size(32)));
using Bytes = int8_t __attribute__((vector_size(64)));
using FewBytes = int8_t __attribute__((vector_size(16)));
using Shorts = int16_t __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

template <class Vector, class Lane>
Vector by_lane(Lane lane, __mmask16 mask = 0xffff) {
  Vector result{};
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) result[i] = lane(i);
  }
  return result;
}
}  // namespace mock

#define MOCK __attribute__((noinline)) inline

MOCK __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return mock::by_lane<__m512>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}

MOCK __m512 _mm512_maskz_max_ps(__mmask16 mask, __m512 a, __m512 b) {
  return mock::by_lane<__m512>([&](int i) { return a[i] > b[i] ? a[i] : b[i]; }, mask);
}

MOCK __mmask16 _mm512_movepi32_mask(__m512i a) {
  __mmask16 signs = 0;
  for (int i = 0; i < 16; ++i) signs |= (((mock::Ints)a)[i] < 0) << i;
  return signs;
}

MOCK __m512 _mm512_maskz_compress_ps(__mmask16 mask, __m512 a) {
  __m512 packed{};
  for (int i = 0, count = 0; i < 16; ++i) {
    if (mask >> i & 1) packed[count++] = a[i];
  }
  return packed;
}

MOCK __m512 _mm512_maskz_cvtph_ps(__mmask16 mask, __m256i a) {
  return mock::by_lane<__m512>([&](int i) { return float(((mock::Halves)a)[i]); }, mask);
}

MOCK __m256i _mm512_maskz_cvtps_ph(__mmask16 mask, __m512 a, int) {
  return (__m256i)mock::by_lane<mock::Halves>([&](int i) { return _Float16(a[i]); }, mask);
}

MOCK __m128i _mm512_maskz_cvtepi32_epi8(__mmask16 mask, __m512i a) {
  return (__m128i)mock::by_lane<mock::FewBytes>([&](int i) { return int8_t(((mock::Ints)a)[i]); }, mask);
}

MOCK __m512i _mm512_maskz_cvtepi8_epi32(__mmask16 mask, __m128i a) {
  return (__m512i)mock::by_lane<mock::Ints>([&](int i) { return ((mock::FewBytes)a)[i]; }, mask);
}

MOCK __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
  const auto table = (mock::Bytes)a, indices = (mock::Bytes)b;
  mock::Bytes found{};
  for (int i = 0; i < 64; ++i) found[i] = indices[i] < 0 ? 0 : table[i / 16 * 16 + indices[i] % 16];
  return (__m512i)found;
}

MOCK __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  const auto x = (mock::Bytes)a, y = (mock::Bytes)b;
  auto totals = (mock::Ints)sums;
  for (int i = 0; i < 64; ++i) totals[i / 4] += uint8_t(x[i]) * y[i];
  return (__m512i)totals;
}

MOCK __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  const auto x = (mock::Bytes)a, y = (mock::Bytes)b;
  mock::Shorts sums;
  for (int i = 0; i < 32; ++i) {
    sums[i] = std::clamp(uint8_t(x[2 * i]) * y[2 * i] + uint8_t(x[2 * i + 1]) * y[2 * i + 1], -32768, 32767);
  }
  return (__m512i)sums;
}

MOCK __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  const auto x = (mock::Shorts)a, y = (mock::Shorts)b;
  return (__m512i)mock::by_lane<mock::Ints>([&](int i) { return x[2 * i] * y[2 * i] + x[2 * i + 1] * y[2 * i + 1]; });
}
