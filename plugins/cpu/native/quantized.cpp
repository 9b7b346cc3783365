#include "quantized.h"

namespace tp {
namespace {

// One output's share of one block.
class Block {
 public:
  Block(const Matrix& matrix, int output, int block)
      : format_(matrix.format),
        header_(matrix.panel(output / kPanel) + block * format_.block_bytes()),
        values_(header_ + format_.header_bytes()),
        column_(output % kPanel),
        index_(int64_t{output} * matrix.blocks() + block) {}

  void pack(const QuantizedArrays& from) const {
    std::memcpy(scale(), from.scales + index_ * float_bytes(), float_bytes());
    if (format_.has_offsets) std::memcpy(offset(), from.offsets + index_ * float_bytes(), float_bytes());
    const int groups = format_.block_groups();
    for (int group = 0; group < groups; ++group) {
      const int64_t at = index_ * groups + group;
      if (format_.has_zeros) {
        *terms(group) = from.zeros[at];
      } else if (format_.factor_bits == 4) {
        *terms(group) = from.scale_factors[at] | from.offset_factors[at] << 4;
      } else if (format_.factor_bits) {
        *terms(group) = from.scale_factors[at];
        if (format_.has_offsets) terms(group)[kPanel] = from.offset_factors[at];
      }
    }
    set_values(from.values + index_ * format_.block_size);
  }

  void unpack(const QuantizedArrays& to) const {
    std::memcpy(to.scales + index_ * float_bytes(), scale(), float_bytes());
    if (format_.has_offsets) std::memcpy(to.offsets + index_ * float_bytes(), offset(), float_bytes());
    const int groups = format_.block_groups();
    for (int group = 0; group < groups; ++group) {
      const int64_t at = index_ * groups + group;
      if (to.zeros) to.zeros[at] = *terms(group);
      if (to.scale_factors) to.scale_factors[at] = scale_factor(group);
      if (to.offset_factors) to.offset_factors[at] = offset_factor(group);
    }
    for (int k = 0; k < format_.block_size; k += kChunk) get_chunk(k, to.values + index_ * format_.block_size + k);
  }

  void decode(float* out) const {
    const float block_scale = read_float(scale()), block_offset = format_.has_offsets ? read_float(offset()) : 0;
    for (int k = 0; k < format_.block_size; k += kChunk) {
      const int group = k / format_.group_size, zero = format_.has_zeros ? *terms(group) : 0;
      const float group_scale = block_scale * scale_factor(group), group_offset = block_offset * offset_factor(group);
      int8_t values[kChunk];
      get_chunk(k, values);
      for (const int8_t value : values) *out++ = (level(value) - zero) * group_scale + group_offset;
    }
  }

 private:
  int float_bytes() const { return format_.scales_bytes() / kPanel; }
  char* scale() const { return header_ + column_ * float_bytes(); }
  char* offset() const { return scale() + format_.scales_bytes(); }

  int8_t* terms(int64_t group) const {
    return reinterpret_cast<int8_t*>(header_) + format_.floats_bytes() + group * format_.group_terms_bytes() + column_;
  }

  int scale_factor(int group) const {
    if (!format_.factor_bits) return 1;
    return format_.factor_bits == 4 ? *terms(group) & 0xf : *terms(group);
  }

  int offset_factor(int group) const {
    if (!format_.factor_bits || !format_.has_offsets) return 1;
    return format_.factor_bits == 4 ? *terms(group) >> 4 & 0xf : terms(group)[kPanel];
  }

  float read_float(const char* from) const {
    return with_float_type(format_.scale_dtype, [from](auto type) { return widen(load_as<decltype(type)>(from)); });
  }

  float level(int8_t value) const {
    if (format_.has_codebook) return format_.codebook[value];
    if (format_.is_float8) return 256 * widen(Half{uint16_t(value * 128 & 0xbf80)});
    return value;
  }

  char& float8(int64_t input) const { return values_[(input / 2 * kPanel + column_) * 2 + input % 2]; }

  // This output's lane of the first vector of the chunk that starts at `input`.
  char* lane(int64_t input) const { return values_ + input * kPanel * format_.bits / 8 + column_ % kLanes * 4; }

  void set_values(const int8_t* values) const {
    if (format_.is_float8) {
      for (int k = 0; k < format_.block_size; ++k) float8(k) = values[k];
      return;
    }
    with_bits(format_.bits, [&](auto bits) {
      constexpr int kBits = decltype(bits)::value;
      column_ < kLanes ? set_integers<kBits, 0>(values) : set_integers<kBits, 1>(values);
    });
  }

  template <int kBits, int kHalf>
  void set_integers(const int8_t* values) const {
    const uint32_t top_bits = format_.value_bias() * 0x01010101u;  // Flipping a value's top bit adds the bias.
    char* chunk = lane(0);
    for (int k = 0, end = format_.block_size; k < end; k += kChunk, chunk += kBits * sizeof(Words)) {
      TP_UNROLL for (int quad = 0; quad < kChunk / 4; ++quad) {
        const uint32_t four = load_as<uint32_t>(values + k + 4 * quad) ^ top_bits;
        const auto set = [&](size_t offset, int shift, int low_bit, uint32_t mask) TP_INLINE_LAMBDA {
          const uint32_t others = load_as<uint32_t>(chunk + offset) & ~(mask >> low_bit << shift);
          store(chunk + offset, others | (four & mask) >> low_bit << shift);
        };
        for_each_plane<kBits>(2 * quad + kHalf, set);
      }
    }
  }

  void get_chunk(int input, int8_t* values) const {
    if (format_.is_float8) {
      for (int k = 0; k < kChunk; ++k) values[k] = float8(input + k);
      return;
    }
    with_bits(format_.bits, [&](auto bits) {
      for (int quad = 0; quad < kChunk / 4; ++quad) {
        const int vector = 2 * quad + column_ / kLanes;
        store(values + 4 * quad, load_values<decltype(bits)::value, uint32_t>(lane(input), vector));
      }
    });
    for (int k = 0, bias = format_.value_bias(); k < kChunk; ++k) values[k] -= bias;
  }

  const Format& format_;
  char* header_;
  char* values_;
  int column_;
  int64_t index_;  // Among the blocks of the contract's arrays.
};

}  // namespace

void decode_row(const Matrix& matrix, int output, float* out) {
  for (int block = 0; block < matrix.blocks(); ++block, out += matrix.format.block_size) {
    Block(matrix, output, block).decode(out);
  }
}

// The outputs of a panel share bytes, so one task stores them all.
TP_EXPORT int tp_add_pack_quantized(Program* program, const Matrix* target, const QuantizedArrays* from) {
  const auto pack = [matrix = *target, arrays = *from](int panel) {
    for (int output = panel * kPanel; output < std::min(matrix.outputs, (panel + 1) * kPanel); ++output) {
      for (int block = 0; block < matrix.blocks(); ++block) Block(matrix, output, block).pack(arrays);
    }
  };
  return add_rows(program, {nullptr, target->panels()}, int64_t{kPanel} * target->inputs, pack);
}

TP_EXPORT int tp_add_unpack_quantized(Program* program, const Matrix* source, const QuantizedArrays* to) {
  return add_rows(program, {nullptr, source->outputs}, source->inputs, [matrix = *source, arrays = *to](int output) {
    for (int block = 0; block < matrix.blocks(); ++block) Block(matrix, output, block).unpack(arrays);
  });
}

}  // namespace tp
