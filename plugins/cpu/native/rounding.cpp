// Rounds a float matrix to groups of integers with float16 scales, to exactly the values of the contract's `quantize`.
#include "quantized.h"

namespace tp {
namespace {

constexpr int32_t kMagnitude = 0x7fffffff;

// The group's first weight of the largest magnitude. Magnitudes compare as integers, and NaN is then the largest.
template <int kVectors>
TP_INLINE float first_extreme(const Floats (&group)[kVectors]) {
  Ints peaks{};
  TP_UNROLL for (const Floats weights : group) {
    const Ints magnitudes = (Ints)weights & kMagnitude;
    peaks = magnitudes > peaks ? magnitudes : peaks;
  }
  const int32_t peak = max_lanes(peaks);

  // Each weight of that magnitude gets a rank, which is higher the earlier it is, with its sign as the lowest bit.
  Ints ranks{}, places;
  TP_UNROLL for (int lane = 0; lane < kLanes; ++lane) places[lane] = kVectors * kLanes - lane;
  TP_UNROLL for (const Floats weights : group) {
    const Ints rank = (places << 1 | (Ints)((Words)weights >> 31)) & (((Ints)weights & kMagnitude) == peak);
    ranks = rank > ranks ? rank : ranks;
    places -= kLanes;
  }
  const uint32_t bits = uint32_t(max_lanes(ranks)) << 31 | peak;
  return load_as<float>(&bits);
}

// `limit` is the magnitude of the most negative value.
template <int kGroupSize, class T>
void round_row(const T* weights, int groups, float limit, int8_t* values, Half* scales) {
  constexpr int kVectors = kGroupSize / kLanes;
  // The scales of kLanes groups are converted and inverted together.
  for (int first = 0; first < groups; first += kLanes) {
    const int count = std::min(kLanes, groups - first);
    Floats widened[kLanes][kVectors];
    float extremes[kLanes] = {};
    for (int group = 0; group < count; ++group, weights += kGroupSize) {
      TP_UNROLL for (int v = 0; v < kVectors; ++v) widened[group][v] = load(weights + v * kLanes);
      extremes[group] = first_extreme(widened[group]);
    }
    Half stored[kLanes];
    store_halves(stored, load(extremes) / -limit);
    std::copy_n(stored, count, scales + first);
    const Floats inverses = load(stored) == 0 ? Floats{} : 1 / load(stored);

    for (int group = 0; group < count; ++group, values += kGroupSize) {
      TP_UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats scaled = widened[group][v] * inverses[group];
        scaled = scaled > -limit ? scaled : splat(-limit);  // NaN too, so that each value is within the format.
        scaled = scaled < limit - 1 ? scaled : splat(limit - 1);
        store_bytes(values + v * kLanes, (Ints)(scaled + kRounder) - (Ints)splat(kRounder));
      }
    }
  }
}

}  // namespace

// `source` is row-major, and has the plain format that it is to be rounded to.
TP_EXPORT int tp_add_quantize(Program* program, const Matrix* source, const QuantizedArrays* to) {
  return add_rows(program, {nullptr, source->outputs}, source->inputs, [matrix = *source, arrays = *to](int64_t row) {
    with_float_type(matrix.dtype, [&](auto type) {
      using T = decltype(type);
      const auto round = matrix.format.group_size == 32 ? round_row<32, T> : round_row<64, T>;
      round(reinterpret_cast<const T*>(matrix.data) + row * matrix.inputs, matrix.blocks(),
            1 << (matrix.format.bits - 1), arrays.values + row * matrix.inputs,
            reinterpret_cast<Half*>(arrays.scales) + row * matrix.blocks());
    });
  });
}

}  // namespace tp
