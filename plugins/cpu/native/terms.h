// Reads the scales and offsets of a quantised panel, as vectors.
#pragma once

#include "format.h"

namespace tp {

// What a group's weights are multiplied by, and what is then added to them, for the two halves of each panel.
template <int kPanels>
struct Terms {
  Floats scales[kPanels][2];
  Floats offsets[kPanels][2];

  template <class Action>
  static TP_INLINE void for_each_half(Action action) {
    TP_UNROLL for (int p = 0; p < kPanels; ++p) action(p, 0), action(p, 1);
  }

  static TP_INLINE Terms of_block(const Format& format, const char* const (&headers)[kPanels]) {
    Terms block;
    block.read_block(format, headers);
    return block;
  }

  TP_INLINE Terms of_group(const Format& format, const char* const (&headers)[kPanels], size_t at) const {
    Terms group{};
    group.read_group(format, *this, headers, at);
    return group;
  }

  // Reads what a block stores once.
  TP_INLINE void read_block(const Format& format, const char* const (&headers)[kPanels]) {
    const auto read = [&](auto type) TP_INLINE_LAMBDA {
      using T = decltype(type);
      for_each_half([&](int p, int half) TP_INLINE_LAMBDA {
        const T* from = reinterpret_cast<const T*>(headers[p]) + half * kLanes;
        scales[p][half] = load(from);
        offsets[p][half] = format.has_offsets ? load(from + kPanel) : Floats{};
      });
    };
    if (format.scale_dtype == Dtype::kFloat16) return read(Half{});
    format.scale_dtype == Dtype::kFloat32 ? read(float{}) : read(BFloat{});
  }

  // Works out a group's terms from its block's. The group's bytes are `at` in each header.
  TP_INLINE void read_group(const Format& format, const Terms& block, const char* const (&headers)[kPanels],
                            size_t at) {
    const auto bytes = [&](int p, int half) TP_INLINE_LAMBDA { return load_bytes(headers[p] + at + half * kLanes); };
    const auto floats = [](Ints x) TP_INLINE_LAMBDA { return __builtin_convertvector(x, Floats); };
    if (format.has_zeros) {
      for_each_half([&](int p, int half) TP_INLINE_LAMBDA {
        scales[p][half] = block.scales[p][half];
        offsets[p][half] = block.scales[p][half] * floats(-bytes(p, half));
      });
    } else if (format.factor_bits == 4) {
      for_each_half([&](int p, int half) TP_INLINE_LAMBDA {
        scales[p][half] = block.scales[p][half] * floats(bytes(p, half) & 0xf);
        offsets[p][half] = block.offsets[p][half] * floats(bytes(p, half) >> 4 & 0xf);
      });
    } else {
      for_each_half([&](int p, int half)
                        TP_INLINE_LAMBDA { scales[p][half] = block.scales[p][half] * floats(bytes(p, half)); });
      if (!format.has_offsets) return;
      for_each_half([&](int p, int half)
                        TP_INLINE_LAMBDA { offsets[p][half] = block.offsets[p][half] * floats(bytes(p, 2 + half)); });
    }
  }
};

}  // namespace tp
