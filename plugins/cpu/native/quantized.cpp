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

  // Stores its zero points or its factors.
  void pack_terms(const QuantizedArrays& from) const {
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
  }

  void pack_float8(const QuantizedArrays& from) const {
    const int8_t* values = from.values + index_ * format_.block_size;
    for (int k = 0; k < format_.block_size; k += 2) std::memcpy(&float8(k), values + k, 2);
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

// Stores the scales or the offsets of a panel's outputs, `offset` bytes into each block.
template <class T>
void pack_floats(const Matrix& matrix, int panel, int outputs, const char* from, size_t offset) {
  const size_t blocks = matrix.blocks(), block_bytes = matrix.format.block_bytes();
  from += size_t(panel) * kPanel * blocks * sizeof(T);
  char* to = matrix.panel(panel) + offset;
  for (size_t block = 0; block < blocks; ++block, from += sizeof(T), to += block_bytes) {
    for (int column = 0; column < outputs; ++column) {
      store(to + column * sizeof(T), load_as<T>(from + column * blocks * sizeof(T)));
    }
  }
}

// Stores the integer values of a panel's outputs. Those of the outputs that it lacks are stored as zero bits.
template <int kBits>
void pack_integers(const Matrix& matrix, int panel, int outputs, const int8_t* values) {
  using Quads = uint32_t __attribute__((vector_size(kChunk)));
  const Format& format = matrix.format;
  const uint32_t top_bits = format.value_bias() * 0x01010101u;  // Flipping a value's top bit adds the bias.
  const size_t inputs = matrix.inputs, header_bytes = format.header_bytes();
  const int blocks = matrix.blocks(), chunks = format.block_size / kChunk;
  values += size_t(panel) * kPanel * inputs;
  char* to = matrix.panel(panel);
  Quads quads[kPanel] = {};
  for (int block = 0; block < blocks; ++block) {
    to += header_bytes;
    for (int chunk = 0; chunk < chunks; ++chunk, values += kChunk, to += kBits * sizeof(Words)) {
      for (int column = 0; column < outputs; ++column) {
        quads[column] = load_as<Quads>(values + column * inputs) ^ top_bits;
      }
      Words planes[kBits] = {};
      TP_UNROLL for (int vector = 0; vector < 8; ++vector) {
        Words bytes;
        TP_UNROLL for (int lane = 0; lane < kLanes; ++lane) bytes[lane] = quads[vector % 2 * kLanes + lane][vector / 2];
        for_each_plane<kBits>(vector, [&](size_t offset, int shift, int low_bit, uint32_t mask) TP_INLINE_LAMBDA {
          planes[offset / sizeof(Words)] |= (bytes & mask) >> low_bit << shift;
        });
      }
      std::memcpy(to, planes, sizeof planes);
    }
  }
}

void pack_panel(const Matrix& matrix, int panel, const QuantizedArrays& from) {
  const Format& format = matrix.format;
  const int outputs = std::min(kPanel, matrix.outputs - panel * kPanel);
  const auto pack_header = format.scale_dtype == Dtype::kFloat32 ? pack_floats<float> : pack_floats<uint16_t>;
  pack_header(matrix, panel, outputs, from.scales, 0);
  if (format.has_offsets) pack_header(matrix, panel, outputs, from.offsets, format.scales_bytes());

  const auto for_each_block = [&](auto action) {
    for (int output = panel * kPanel; output < panel * kPanel + outputs; ++output) {
      for (int block = 0; block < matrix.blocks(); ++block) action(Block(matrix, output, block));
    }
  };
  if (format.has_zeros || format.factor_bits) for_each_block([&](const Block& block) { block.pack_terms(from); });
  if (format.is_float8) {
    for_each_block([&](const Block& block) { block.pack_float8(from); });
  } else {
    with_bits(format.bits,
              [&](auto bits) { pack_integers<decltype(bits)::value>(matrix, panel, outputs, from.values); });
  }
}

}  // namespace

void decode_row(const Matrix& matrix, int output, float* out) {
  for (int block = 0; block < matrix.blocks(); ++block, out += matrix.format.block_size) {
    Block(matrix, output, block).decode(out);
  }
}

// The outputs of a panel share bytes, so one task stores them all.
TP_EXPORT int tp_add_pack_quantized(Program* program, const Matrix* target, const QuantizedArrays* from) {
  const auto pack = [matrix = *target, arrays = *from](int panel) { pack_panel(matrix, panel, arrays); };
  return add_rows(program, {nullptr, target->panels()}, int64_t{kPanel} * target->inputs, pack);
}

TP_EXPORT int tp_add_unpack_quantized(Program* program, const Matrix* source, const QuantizedArrays* to) {
  return add_rows(program, {nullptr, source->outputs}, source->inputs, [matrix = *source, arrays = *to](int output) {
    for (int block = 0; block < matrix.blocks(); ++block) Block(matrix, output, block).unpack(arrays);
  });
}

}  // namespace tp
