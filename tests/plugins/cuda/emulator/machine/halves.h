// float16 and bfloat16, from their definitions.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

template <int kMantissaBits>
struct Half {
  static constexpr int kBias = (1 << (14 - kMantissaBits)) - 1;
  static constexpr uint32_t kInfinity = 0x7fff >> kMantissaBits << kMantissaBits;

  // Of the low 16 bits.
  static float widen(uint32_t bits) {
    if constexpr (kBias == 127) return std::bit_cast<float>(bits << 16);
    const uint32_t magnitude = bits & 0x7fff, moved = magnitude << (23 - kMantissaBits);
    // Read as a float32, the fields are right but for the exponent's bias. That holds for subnormals too.
    const double rebiased =
        double{std::bit_cast<float>(moved)} * std::bit_cast<double>(uint64_t{1023 + 127 - kBias} << 52);
    const float value = magnitude >= kInfinity ? std::bit_cast<float>(moved | 0x7f800000) : float(rebiased);
    return bits & 0x8000 ? -value : value;
  }

  // To nearest, ties to even.
  static uint32_t narrow(double value) {
    if (std::isnan(value)) return 0x7fff;
    const int stored = int(std::bit_cast<uint64_t>(value) >> 52 & 0x7ff) - 1023;
    const int exponent = std::clamp(stored, 1 - kBias, kBias + 1);
    const double per_step = std::bit_cast<double>(uint64_t(1023 + kMantissaBits - exponent) << 52);
    const double steps = std::min(std::nearbyint(std::fabs(value) * per_step), 65536.0);
    // The leading 1 of `steps`, and a carry out of it, go into the exponent's field.
    const uint32_t magnitude = ((exponent + kBias - 1) << kMantissaBits) + uint32_t(steps);
    return std::signbit(value) << 15 | std::min(magnitude, kInfinity);
  }
};

using Float16 = Half<10>;
using Bfloat16 = Half<7>;
