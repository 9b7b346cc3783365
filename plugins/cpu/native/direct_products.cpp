#include "direct_products.h"

#include "tiles.h"

namespace tp {
namespace {

// A strip of panels stays in the second-level cache while a block of rows passes by, a few tiles in each task.
constexpr int kStripBytes = 100 << 10, kBlockRows = 256;
// The weights that a task reads, counted once for each tile. That is some tens of microseconds, which bounds how long
// the other threads wait for the last task.
constexpr int kTaskBytes = 768 << 10;
constexpr int kLeastTasksPerThread = 8;

constexpr float kNoBias[kPanel] = {};

// The inputs from one prefetch of weights to the next. Each input has one line of a panel.
constexpr int kInputsPerFetch = 8;

// Multiplies the tile from `row` by one panel. On the way, it prefetches from `ahead`, in steps of `stride` bytes.
template <int kRows>
__attribute__((noinline)) void multiply(const float* x, int64_t inputs, int64_t row, const DirectProducts::Place& place,
                                        uintptr_t ahead, size_t stride) {
  const float* values[kRows];
  float* out = place.out + row * place.out_stride;
  TP_UNROLL for (int r = 0; r < kRows; ++r) {
    values[r] = x + (row + r) * inputs;
    prefetch_near(out + r * place.out_stride, 0);
  }
  Floats sums[kRows][2];
  clear(sums);
  const float* end = place.weights + inputs * kPanel;
  for (const float* weights = place.weights; weights < end; weights += kChunk * kPanel) {
    TP_UNROLL for (int r = 0; r < kRows; ++r) prefetch_near(values[r], 2 * kLine);
    TP_UNROLL for (int k = 0; k < kChunk; ++k) {
      if (k % kInputsPerFetch == 0) prefetch_near<2>(ahead, 0), ahead += stride;
      const Floats low = load(weights + k * kPanel), high = load(weights + k * kPanel + kLanes);
      TP_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats value = splat(values[r][k]);
        accumulate(sums[r][0], value, low);
        accumulate(sums[r][1], value, high);
      }
    }
    TP_UNROLL for (int r = 0; r < kRows; ++r) values[r] = afresh(values[r] + kChunk);
  }
  const Floats low = load(place.bias), high = load(place.bias + kLanes);
  const int64_t out_stride = place.out_stride;
  TP_UNROLL for (int r = 0; r < kRows; ++r, out += out_stride) {
    store(out, sums[r][0] + low);
    store(out + kLanes, sums[r][1] + high);
  }
}

}  // namespace

bool DirectProducts::suits(const std::vector<Projection>& projections) {
  if (kLanes != 8) return false;  // Only AVX2 is known to gain. A taller tile's rows would evict each other.
  return std::all_of(projections.begin(), projections.end(), [](const Projection& projection) {
    const Matrix& weight = projection.weight;
    const bool is_float32 = !weight.quantized() && weight.dtype == Dtype::kFloat32;
    return is_float32 && weight.inputs % kChunk == 0 && weight.outputs % kPanel == 0;
  });
}

DirectProducts::DirectProducts(Rows rows, const float* x, const std::vector<Projection>& projections, int threads)
    : rows_(rows), x_(x), inputs_(projections[0].weight.inputs), threads_(threads) {
  for (const auto& [weight, bias, out] : projections) {
    for (int column = 0; column < weight.outputs; column += kPanel) {
      const auto* panel = reinterpret_cast<const float*>(weight.panel(column / kPanel));
      places_.push_back({panel, bias ? bias + column : kNoBias, out + column, weight.outputs});
    }
  }
}

int DirectProducts::plan() {
  const int64_t panel_bytes = sizeof(float) * kPanel * inputs_;
  const int panels = places_.size();
  tiles_ = EvenSplit(rows_.count(), kTileRows);
  blocks_ = EvenSplit(tiles_.runs(), ceil_div(kBlockRows, kTileRows));
  const int widest = std::min<int64_t>(kStripBytes / panel_bytes, panels * blocks_.runs() / threads_);
  strips_ = EvenSplit(panels, std::max(1, widest));
  const int pairs = blocks_.runs() * strips_.runs(), block_tiles = blocks_.length(0);
  const int64_t by_size = block_tiles * strips_.length(0) * panel_bytes / kTaskBytes;
  const int64_t by_threads = ceil_div(kLeastTasksPerThread * threads_, pairs);
  shares_ = std::min<int64_t>(std::max(by_size, by_threads), block_tiles);
  return pairs * shares_;
}

void DirectProducts::run(int task, int) noexcept {
  const int share = task % shares_, strip = task / shares_ % strips_.runs(), block = task / shares_ / strips_.runs();
  const int length = blocks_.length(block), width = strips_.length(strip);
  const size_t ahead_bytes = sizeof(float) * kPanel * inputs_ / length,
               stride = ceil_div(kInputsPerFetch * kLine, length);
  for (int index = length * share / shares_; index < length * (share + 1) / shares_; ++index) {
    const int tile = blocks_.start(block) + index;
    with_constant<kTileRows>(tiles_.length(tile), [&](auto rows) {
      for (size_t panel = strips_.start(strip), end = panel + width; panel < end; ++panel) {
        // Each tile fetches its share of the next strip, so that memory is busy for as long as the arithmetic is.
        const size_t next = panel + width < places_.size() ? panel + width : panel - strips_.start(strip);
        const uintptr_t ahead = uintptr_t(places_[next].weights) + index * ahead_bytes;
        multiply<decltype(rows)::value>(x_, inputs_, tiles_.start(tile), places_[panel], ahead, stride);
      }
    });
  }
}

}  // namespace tp
