// Projections of one input by one or more matrices of the same format: a phase that packs, and one that multiplies.
#if defined(TOKENPLANE_AVX512_VNNI)
#include "vnni_tile.h"
#else
#include "stepped_tile.h"
#endif

namespace tp {

struct Projection {
  Matrix weight;
  const float* bias;
  float* out;
};

namespace {

// The activations of a block of tiles stay in the second-level cache while the panels pass by.
constexpr int kBlockBytes = 256 << 10;
constexpr int kMinBlockTiles = 8;
// So few rows leave a product waiting for memory, which is fastest when a core reads several streams from it.
constexpr int kStreamedRows = 3;

// Cuts `count` things into the fewest runs of at most `most`, which differ in length by at most one.
class EvenSplit {
 public:
  EvenSplit(int count, int most) : runs_(ceil_div(count, most)) {
    if (runs_) length_ = count / runs_, longer_ = count % runs_;
  }

  int runs() const { return runs_; }
  int start(int run) const { return run * length_ + std::min(run, longer_); }
  int length(int run) const { return length_ + (run < longer_); }

 private:
  int runs_, length_ = 0, longer_ = 0;
};

// Packs each tile into the shared workspace, at its first row's place.
template <class Tile>
class PackPhase final : public Phase {
 public:
  PackPhase(Pool& pool, Rows rows, Tile tile, const float* x) : pool_(pool), rows_(rows), tile_(tile), x_(x) {
    pool.shared().reserve(rows.capacity * tile.row_bytes());
  }

  int plan() override { return ceil_div(rows_.count(), Tile::kMostRows); }

  void run(int task, int) noexcept override {
    const EvenSplit tiles(rows_.count(), Tile::kMostRows);
    const int64_t row = tiles.start(task);
    tile_.pack(x_ + row * tile_.inputs, tiles.length(task), pool_.shared().as<char>() + row * tile_.row_bytes());
  }

 private:
  Pool& pool_;
  Rows rows_;
  Tile tile_;
  const float* x_;
};

// A task is one panel for one block of tiles; or, for a few rows, one panel from each stream.
template <class Tile>
class LinearPhase final : public Phase {
 public:
  LinearPhase(Pool& pool, Rows rows, Tile tile, std::vector<Projection> projections)
      : pool_(pool), rows_(rows), tile_(tile), projections_(std::move(projections)) {
    panel_bytes_ = projections_[0].weight.panel_bytes();
    for (const auto& projection : projections_) panels_ += projection.weight.panels();
  }

  int plan() override {
    if (rows_.count() != planned_rows_) {  // Left alone, the plan stays in every core's cache from step to step.
      planned_rows_ = rows_.count();
      tiles_ = EvenSplit(planned_rows_, Tile::kMostRows);
      blocks_ =
          EvenSplit(tiles_.runs(), std::max<int>(kMinBlockTiles, kBlockBytes / Tile::kMostRows / tile_.row_bytes()));
    }
    if (planned_rows_ == 0 || planned_rows_ > kStreamedRows) return blocks_.runs() * panels_;
    return ceil_div(panels_, Tile::streams(planned_rows_));
  }

  void run(int task, int) noexcept override {
    if (planned_rows_ <= kStreamedRows) {
      return with_constant<kStreamedRows>(planned_rows_, [&](auto rows) { stream<decltype(rows)::value>(task); });
    }
    const int block = task / panels_, tiles = blocks_.length(block);
    const Place place = find(task % panels_);
    // Each tile fetches its share of the next panel, so that memory is busy for as long as the arithmetic is.
    Panels<1> panel{
        {place.weights}, reinterpret_cast<uintptr_t>(place.weights) + panel_bytes_, size_t(ceil_div(kLine, tiles))};
    const size_t share = panel_bytes_ / tiles;
    for (int tile = blocks_.start(block); tile < blocks_.start(block + 1); ++tile, panel.ahead += share) {
      with_constant<Tile::kMostRows>(
          tiles_.length(tile), [&](auto rows) { multiply<decltype(rows)::value>(tiles_.start(tile), panel, &place); });
    }
  }

 private:
  struct Place {
    const Projection* projection;
    const char* weights;
    int column;
  };

  // Panels are numbered through all the projections.
  Place find(int panel) const {
    const Projection* projection = projections_.data();
    for (; panel >= projection->weight.panels(); ++projection) panel -= projection->weight.panels();
    return {projection, projection->weight.data + panel * panel_bytes_, panel * kPanel};
  }

  template <int kRows>
  void stream(int task) {
    constexpr int kStreams = Tile::streams(kRows);
    Place places[kStreams];
    Panels<kStreams> panels;
    for (int s = 0; s < kStreams; ++s) {
      // A stream that has run out repeats the task's first panel.
      const int panel = task + s * ceil_div(panels_, kStreams);
      places[s] = find(panel < panels_ ? panel : task);
      panels.at[s] = places[s].weights;
    }
    multiply<kRows>(0, panels, places);
  }

  template <int kRows, int kPanels>
  TP_INLINE void multiply(int64_t row, Panels<kPanels> panels, const Place* places) {
    if constexpr (kPanels == 1) {  // The outputs' lines arrive while the sums are made.
      const int64_t outputs = places->projection->weight.outputs;
      TP_UNROLL for (int r = 0; r < kRows; ++r) {
        const float* out = places->projection->out + (row + r) * outputs + places->column;
        TP_UNROLL for (size_t line = 0; line < kPanel * sizeof(float); line += kLine) prefetch_near(out, line);
      }
    }
    Floats sums[kPanels][kRows][2];
    tile_.template multiply<kRows>(pool_.shared().as<char>() + row * tile_.row_bytes(), panels, sums);
    for (int p = 0; p < kPanels; ++p) {
      const Projection& projection = *places[p].projection;
      const int outputs = projection.weight.outputs;
      for (int half = 0, column = places[p].column; half < 2 && column < outputs; ++half, column += kLanes) {
        const Floats bias = projection.bias ? load_first(projection.bias + column, outputs - column) : Floats{};
        float* out = projection.out + row * outputs + column;
        for (int r = 0; r < kRows; ++r, out += outputs) store_first(out, sums[p][r][half] + bias, outputs - column);
      }
    }
  }

  Pool& pool_;
  Rows rows_;
  Tile tile_;
  std::vector<Projection> projections_;
  size_t panel_bytes_;
  int panels_ = 0;
  int planned_rows_ = 0;
  EvenSplit tiles_{0, 1}, blocks_{0, 1};
};

}  // namespace

TP_EXPORT int tp_add_linear(Program* program, Rows rows, const float* x, const Projection* projections, int count) {
  const auto add = [&](auto tile) {
    return guarded([&] {
      program->add<PackPhase<decltype(tile)>>(program->pool, rows, tile, x);
      program->add<LinearPhase<decltype(tile)>>(program->pool, rows, tile,
                                                std::vector(projections, projections + count));
    });
  };
  const Matrix& weight = projections[0].weight;
  if (weight.dtype == Dtype::kInt8) return add(IntegerTile<8>{weight.inputs, weight.group_size});
  if (weight.dtype == Dtype::kInt4) return add(IntegerTile<4>{weight.inputs, weight.group_size});
  return with_float_type(weight.dtype, [&](auto type) { return add(FloatTile<decltype(type)>{weight.inputs}); });
}

}  // namespace tp
