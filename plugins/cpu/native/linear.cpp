// Projections of one input by one or more matrices of the same format, as one phase.
#include "tiles.h"

namespace tp {

struct Projection {
  Matrix weight;
  const float* bias;
  float* out;
};

namespace {

// The activations of a block of rows stay in the second-level cache while the panels pass by.
constexpr int kBlockBytes = 256 << 10;
constexpr int kMinBlockRows = 48;
// With a single tile there is no later panel's worth of time to fill, only the memory's latency.
constexpr int kStreamAhead = 2048;

// Where the rounded activations are: in the pool's shared workspace, the scales first.
struct RoundedInput {
  Pool* pool;
  int inputs;
  int group_size;
  int64_t capacity;

  size_t scale_count() const { return ceil_div<size_t>(capacity * (inputs / group_size), 16) * 16; }
  size_t bytes() const { return scale_count() * sizeof(float) + capacity * inputs * sizeof(int16_t); }
  float* scales() const { return pool->shared().as<float>(); }
  int16_t* values() const { return reinterpret_cast<int16_t*>(scales() + scale_count()); }

  void round_row(const float* x, int64_t row) const {
    using Narrow = int16_t __attribute__((vector_size(2 * kLanes)));
    float* scale = scales() + row * (inputs / group_size);
    int16_t* rounded = values();
    for (int64_t start = row * inputs; start < (row + 1) * inputs; start += group_size) {
      // Magnitudes compare as integers, and NaN is then the largest, so it reaches the scale and the result.
      Ints peaks{};
      for (int k = 0; k < group_size; k += kLanes) {
        const Ints magnitudes = load_as<Ints>(x + start + k) & 0x7fffffff;
        peaks = magnitudes > peaks ? magnitudes : peaks;
      }
      const int32_t bits = max_lanes(peaks);
      const float peak = std::max(load_as<float>(&bits), 1e-33f);  // The floor keeps its inverse finite.
      *scale++ = peak * (1.0f / 32767);
      const Floats inverse = splat(32767 / peak);
      for (int k = 0; k < group_size; k += kLanes) {
        const Ints nearest = (Ints)fma(load(x + start + k), inverse, splat(kRounder));
        store(rounded + start + k, __builtin_convertvector(nearest, Narrow));
      }
    }
  }
};

// A task is one panel for one block of rows. `make_tile` is called in each run, when the workspace is settled.
template <class MakeTile>
class LinearPhase final : public Phase {
 public:
  LinearPhase(Rows rows, std::vector<Projection> projections, MakeTile make_tile)
      : rows_(rows), projections_(std::move(projections)), make_tile_(make_tile) {
    const Matrix& weight = projections_[0].weight;
    panel_bytes_ = weight.panel_bytes();
    max_block_rows_ = std::max<int64_t>(kMinBlockRows, kBlockBytes / (weight.quantized() ? 2 : 4) / weight.inputs);
    for (const auto& projection : projections_) panels_ += projection.weight.panels();
  }

  int plan() override {
    const int rows = rows_.count();
    if (rows != planned_rows_) {  // Left alone, this stays in every core's cache from step to step.
      planned_rows_ = rows;
      blocks_ = ceil_div(rows, max_block_rows_);
      block_rows_ = rows ? ceil_div(ceil_div(rows, blocks_), kTileRows) * kTileRows : 1;
      blocks_ = ceil_div(rows, block_rows_);
    }
    return blocks_ * panels_;
  }

  void run(int task, int) noexcept override {
    int panel = task % panels_;
    const Projection* projection = projections_.data();
    for (; panel >= projection->weight.panels(); ++projection) panel -= projection->weight.panels();
    const char* weights = projection->weight.data + panel * panel_bytes_;

    const int first = task / panels_ * block_rows_, rows = std::min(block_rows_, planned_rows_ - first);
    const int tiles = ceil_div(rows, kTileRows);
    const auto tile = make_tile_();
    for (int index = 0; index < tiles; ++index) {
      const int row = first + rows * index / tiles, count = first + rows * (index + 1) / tiles - row;
      // Each tile fetches its share of the next panel, so that memory is busy for as long as the arithmetic is.
      const size_t ahead = tiles == 1 ? kStreamAhead : panel_bytes_ + panel_bytes_ * index / tiles;
      const Prefetch prefetch{reinterpret_cast<uintptr_t>(weights) + ahead, size_t(ceil_div(kTurnBytes, tiles))};
      Floats sums[kTileRows][2];
      with_constant<kTileRows>(count, [&](auto constant) {
        tile.template multiply<decltype(constant)::value>(row, weights, prefetch, sums);
      });
      write(*projection, panel, row, count, sums);
    }
  }

 private:
  static void write(const Projection& projection, int panel, int64_t row, int count, const Floats (*sums)[2]) {
    const int outputs = projection.weight.outputs;
    for (int half = 0, column = panel * kPanel; half < 2 && column < outputs; ++half, column += kLanes) {
      const Floats bias = projection.bias ? load_first(projection.bias + column, outputs - column) : Floats{};
      for (int r = 0; r < count; ++r) {
        store_first(projection.out + (row + r) * outputs + column, sums[r][half] + bias, outputs - column);
      }
    }
  }

  Rows rows_;
  std::vector<Projection> projections_;
  MakeTile make_tile_;
  size_t panel_bytes_;
  int max_block_rows_;
  int panels_ = 0;
  int planned_rows_ = -1, blocks_ = 0, block_rows_ = 1;
};

}  // namespace

TP_EXPORT int tp_add_linear(Program* program, Rows rows, const float* x, const Projection* projections, int count) {
  const Matrix& weight = projections[0].weight;
  const auto add = [&](auto make_tile) {
    return guarded([&] {
      program->add<LinearPhase<decltype(make_tile)>>(rows, std::vector(projections, projections + count), make_tile);
    });
  };
  if (!weight.quantized()) {
    return with_float_type(weight.dtype, [&](auto type) {
      return add([tile = FloatTile<decltype(type)>{x, weight.inputs}] { return tile; });
    });
  }
  const RoundedInput input{&program->pool, weight.inputs, weight.group_size, rows.capacity};
  if (guarded([&] { program->pool.shared().reserve(input.bytes()); }) ||
      add_rows(program, rows, weight.inputs, [=](int64_t row) { input.round_row(x, row); })) {
    return 1;
  }
  if (weight.dtype == Dtype::kInt8) {
    return add([=] { return IntegerTile<8>{input.values(), input.scales(), input.inputs, input.group_size}; });
  }
  return add([=] { return IntegerTile<4>{input.values(), input.scales(), input.inputs, input.group_size}; });
}

}  // namespace tp
