// CausalConv, for up to TAPS taps. The grid is [sequences, parts of a row, segments of a sequence].
//
// A thread takes two channels, and keeps their last inputs in registers. Only a sequence's first segment reaches back
// to the state, and it also writes the new one, so no block waits for another.
#include "cooperation.cuh"
#include "states.cuh"

constexpr int kShortestSegment = 32, kRowsInFlight = 8;
static_assert(TAPS <= kShortestSegment);

struct Convolution {
  Matrix x, weight, bias, out;
  float* state;
  int channels, taps;
};

// With fewer taps than TAPS, the first entries are not used.
using Window = Floats<TAPS>;

DEVICE Window load_window(const float* from, int taps) {
  if (taps == TAPS) return *reinterpret_cast<const Window*>(from);
  Window window;
#pragma unroll
  for (int i = 0; i < TAPS; ++i) window[i] = i < TAPS - taps ? 0 : from[i - (TAPS - taps)];
  return window;
}

DEVICE void store_window(float* to, int taps, const Window& window) {
  if (taps == TAPS) {
    *reinterpret_cast<Window*>(to) = window;
    return;
  }
#pragma unroll
  for (int i = 0; i < TAPS; ++i) {
    if (i >= TAPS - taps) to[i - (TAPS - taps)] = window[i];
  }
}

DEVICE void shift_in(Window (&windows)[2], const Floats<2>& inputs) {
#pragma unroll
  for (int c = 0; c < 2; ++c) {
#pragma unroll
    for (int i = 0; i < TAPS; ++i) windows[c][i] = i + 1 < TAPS ? windows[c][(i + 1) % TAPS] : inputs[c];
  }
}

extern "C" __global__ void __launch_bounds__(128) causal_conv(const __grid_constant__ Convolution k, StateBatch batch) {
  await_previous_kernel();
  const Span span = batch.span(blockIdx.x);
  const int channel = 2 * (blockIdx.y * blockDim.x + threadIdx.x), unused = TAPS - k.taps;
  const int length = max(kShortestSegment, ceil_div(span.rows, gridDim.z));
  const int begin = blockIdx.z * length, end = min(begin + length, span.rows);
  if (channel >= k.channels || begin >= end) return;

  float* const state = k.state + (size_t(span.slot) * k.channels + channel) * k.taps;
  const Floats<2> bias = k.bias.data ? k.bias.load<2>(0, channel) : Floats<2>{};
  Window weights[2] = {}, windows[2] = {};
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    if (channel + c >= k.channels) continue;
    if (begin == 0 && !span.fresh) windows[c] = load_window(state + c * k.taps, k.taps);
    with_dtype(k.weight, [&](const Matrix weight) {
#pragma unroll
      for (int i = 0; i < TAPS; ++i) weights[c][i] = i < unused ? 0 : weight.get(channel + c, i - unused);
    });
  }
  const auto catch_up = [&](int from, int to) {
#pragma unroll 1
    for (int row = from; row < to; ++row) shift_in(windows, k.x.load<2>(span.start + row, channel));
  };
  catch_up(max(0, begin - k.taps + 1), begin);

  for (int row = begin; row < end; row += kRowsInFlight) {
    Floats<2> inputs[kRowsInFlight];
    with_dtype(k.x, [&](const Matrix x) {
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) inputs[r] = x.load<2>(span.start + min(row + r, end - 1), channel);
    });
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (row + r >= end) break;
      shift_in(windows, inputs[r]);
      Floats<2> sums = bias;
#pragma unroll
      for (int c = 0; c < 2; ++c) {
#pragma unroll
        for (int i = 0; i < TAPS; ++i) sums[c] += i < unused ? 0 : windows[c][i] * weights[c][i];
        sums[c] *= sigmoid(sums[c]);
      }
      k.out.store(span.start + row + r, channel, sums);
    }
  }

  if (begin > 0) return;
  catch_up(max(end, span.rows - k.taps), span.rows);
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    if (channel + c < k.channels) store_window(state + c * k.taps, k.taps, windows[c]);
  }
}
