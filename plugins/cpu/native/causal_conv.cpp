// The convolution before a recurrence. A task takes a block of channels through every sequence.
#include "states.h"

namespace tp {
namespace {

constexpr int kBlock = 256;

struct Convolution {
  StateBatch batch;
  int channels, taps;
  const float *x, *weight, *bias;
  float *state, *out;
};

class CausalConv final : public Phase, Convolution {
 public:
  CausalConv(Pool& pool, const Convolution& arguments) : Convolution(arguments), pool_(pool) {}

  int plan() override {
    find_spans(batch, spans_);
    reserve_each(pool_, size_t(taps) * (3 * kBlock + 2));  // Three blocks and a pointer for each tap.
    return spans_.empty() ? 0 : ceil_div(channels, kBlock);
  }

  void run(int task, int thread) noexcept override {
    // With the usual number of taps as a constant, the compiler transposes by shuffles.
    float* room = pool_.own(thread).as<float>();
    if (taps == 4) return convolve(int64_t{task} * kBlock, std::integral_constant<int64_t, 4>{}, room);
    convolve(int64_t{task} * kBlock, int64_t{taps}, room);
  }

 private:
  template <class Taps>
  void convolve(int64_t first, Taps count, float* room) const {
    const int width = std::min<int64_t>(kBlock, channels - first);
    float *gains = room, *before = gains + count * kBlock, *after = before + count * kBlock;  // [taps, kBlock]
    const auto inputs = reinterpret_cast<const float**>(after + count * kBlock);              // [taps]
    by_tap(weight + first * count, gains, width, count);
    for (const Span& span : spans_) {
      float* held = state + (span.slot * channels + first) * count;
      if (span.fresh)
        std::fill_n(before, count * kBlock, 0.0f);
      else
        by_tap(held, before, width, count);
      const auto input = [&](int64_t row) {
        return row >= span.start ? x + row * channels + first : before + (row - span.start + count) * kBlock;
      };
      for (int64_t row = span.start; row < span.stop; ++row) {
        float* results = out + row * channels + first;
        prefetch_floats(input(row), 2 * int64_t{channels}, width);
        prefetch_floats(results, 2 * int64_t{channels}, width);
        const float* offsets = bias ? bias + first : nullptr;
        for (int64_t tap = 0; tap < count; ++tap) inputs[tap] = input(row + 1 - count + tap);
        each_vector(width, [=](int64_t i, int lanes) __attribute__((always_inline)) {
          Floats sum = offsets ? load_first(offsets + i, lanes) : Floats{};
          for (int64_t tap = 0; tap < count; ++tap)
            sum = fma(load_first(inputs[tap] + i, lanes), load(gains + tap * kBlock + i), sum);
          store_first(results + i, sum / (1.0f + exp(-sum)), lanes);
        });
      }
      for (int64_t tap = 0; tap < count; ++tap)
        std::copy_n(input(span.stop - count + tap), width, after + tap * kBlock);
      by_channel(after, held, width, count);
    }
  }

  template <class Taps>
  static void by_tap(const float* __restrict from, float* __restrict to, int width, Taps count) {
    for (int i = 0; i < width; ++i)
      for (int64_t tap = 0; tap < count; ++tap) to[tap * kBlock + i] = from[i * count + tap];
  }

  template <class Taps>
  static void by_channel(const float* __restrict from, float* __restrict to, int width, Taps count) {
    for (int i = 0; i < width; ++i)
      for (int64_t tap = 0; tap < count; ++tap) to[i * count + tap] = from[tap * kBlock + i];
  }

  Pool& pool_;
  std::vector<Span> spans_;
};

}  // namespace

TP_EXPORT int tp_add_causal_conv(Program* program, const StateBatch* batch, int channels, int taps, const float* x,
                                 const float* weight, const float* bias, float* state, float* out) {
  const Convolution arguments{*batch, channels, taps, x, weight, bias, state, out};
  return guarded([&] { program->add<CausalConv>(program->pool, arguments); });
}

}  // namespace tp
