// Shares matrix products out as tasks. This is the only file that uses dot-product instructions.
#include "products.h"

#include "compressed_tile.h"
#include "float8_tile.h"
#include "general_tile.h"

#if defined(TP_HAS_DOTS)
#include "dot_tile.h"
#else
#include "run_products.h"
#include "short_tile.h"
#endif

namespace tp {
namespace {

// A strip of panels stays in the second-level cache while a block of rows passes by, a tile at a time. Each tile stays
// in the first-level cache for the whole strip, and its results are stored side by side.
constexpr int kStripBytes = 192 << 10;
constexpr int kMostStripPanels = 8;
constexpr int kBlockRows = 256;
// Strips and blocks shrink to give each thread this many tasks, so that all the threads finish at about the same time.
constexpr int kTasksPerThread = 24;
constexpr int kLeastBlockTiles = 8;
// Fewer activations than this are packed sooner than another thread could be started on them.
constexpr int kLeastSliceValues = 4096;
// So few rows leave a product waiting for memory, which is fastest when a core reads several streams from it.
constexpr int kStreamedRows = 3;

// Whether a tile expands a panel that more than its `kMostDirectTiles` tiles share.
template <class Tile, class = void>
constexpr bool kExpands = false;
template <class Tile>
constexpr bool kExpands<Tile, std::void_t<decltype(Tile::kMostDirectTiles)>> = true;

// The group that holds a task or a tile, given the field that counts them.
const RowGroup& find_group(const RowGroup* groups, int count, int RowGroup::* first, int index) {
  const auto before = [first](int value, const RowGroup& group) { return value < group.*first; };
  return std::upper_bound(groups + 1, groups + count, index, before)[-1];
}

// A task is one strip of panels for one block of tiles; or, for a few rows, one panel from each stream.
template <class Tile>
class TiledProducts final : public Products {
 public:
  TiledProducts(Pool& pool, Tile tile, const std::vector<Projection>& projections, int parts, int most_rows,
                Placement placement)
      : pool_(pool), tile_(tile), placement_(placement), panel_bytes_(projections[0].weight.panel_bytes()) {
    for (const Projection& projection : projections) stacks_.push_back({projection, projection.weight.outputs / parts});
    pool.shared().reserve(most_rows * tile.row_bytes());
    for (int thread = 0; thread < pool.threads(); ++thread) pool.own(thread).reserve(own_bytes(most_rows));
  }

  void set_out(int projection, float* out) override { stacks_[projection].out = out; }

  void run(RowGroup* groups, int count, const Inputs& inputs) override {
    int packed_rows = 0, tiles = 0, tasks = 0;
    for (RowGroup* group = groups; group < groups + count; ++group) {
      split(*group, count);
      const bool repeats = group->repeats && first_weight().format.column_orders <= 1;
      group->first_packed_row = repeats ? group[-1].first_packed_row : packed_rows;
      group->first_tile = tiles;
      group->first_task = tasks;
      tasks += count_tasks(*group);
      if (repeats) continue;
      packed_rows += group->rows;
      tiles += group->tiles.runs();
    }
    const int slices = count == 1 ? count_slices(*groups) : 1;
    pool_.for_each(tiles * slices, [&inputs, this, groups, count, slices](int task, int thread) {
      const int tile = task / slices;
      const RowGroup& group = find_group(groups, count, &RowGroup::first_tile, tile);
      pack(group, tile - group.first_tile, Slice::of(first_weight().inputs, task % slices, slices), inputs, thread);
    });
    pool_.for_each(tasks, [this, groups, count](int task, int thread) {
      const RowGroup& group = find_group(groups, count, &RowGroup::first_task, task);
      if (!group.streams) return multiply_block(group, task - group.first_task, thread);
      with_constant<kStreamedRows>(group.rows,
                                   [&](auto rows) { stream<decltype(rows)::value>(group, task - group.first_task); });
    });
  }

 private:
  static constexpr bool kCompressed = std::is_same_v<Tile, CompressedTile>;
  // The part of a panel that is usually in use, in bytes for each line.
  static constexpr int kUsed = kCompressed ? 50 : kLine;

  struct Stack : Projection {
    int part_outputs;

    // A part need not begin or end with a panel. It then shares that panel with its neighbour.
    int first_panel(int part) const { return part * part_outputs / kPanel; }
    int panels(int part) const { return ceil_div((part + 1) * part_outputs, kPanel) - first_panel(part); }
  };

  // One panel, and where its results go.
  struct Place {
    const char* weights;
    const float* bias;  // The part's, as `out` is.
    float* out;
    int64_t out_stride;
    int outputs;
    int column;  // Of the panel's first output, within the part. It is negative if the panel begins before the part.
  };

  const Matrix& first_weight() const { return stacks_[0].weight; }

  // The size of a panel as the tiles of a large block read it.
  size_t read_bytes() const {
    if constexpr (kExpands<Tile>) return tile_.expanded().panel_bytes();
    return panel_bytes_;
  }

  int most_strip_panels() const { return std::clamp<int>(kStripBytes / read_bytes(), 1, kMostStripPanels); }

  // What a thread needs for a tile's reordered inputs, and then for an expanded strip.
  size_t own_bytes(int most_rows) const {
    const Matrix& weight = first_weight();
    const size_t reordered = weight.format.column_orders ? sizeof(float) * Tile::kMostRows * weight.inputs : 0;
    if (most_rows <= kStreamedRows || !kExpands<Tile>) return reordered;
    return std::max(reordered, most_strip_panels() * read_bytes());
  }

  // Cuts a group, which is one of `groups`, into tasks.
  void split(RowGroup& group, int groups) const {
    const int tasks = ceil_div(kTasksPerThread * pool_.threads(), groups);
    group.panels = 0;
    for (const Stack& stack : stacks_) group.panels += stack.panels(group.part);
    group.tiles = EvenSplit(group.rows, Tile::kMostRows);
    const int tiles = group.tiles.runs(), wanted_blocks = ceil_div(tasks, group.panels);
    const int block_tiles = std::min(ceil_div(tiles, wanted_blocks), ceil_div(kBlockRows, Tile::kMostRows));
    group.blocks = EvenSplit(tiles, std::max(block_tiles, kLeastBlockTiles));
    // A few tiles stay in the cache anyway.
    const int widest = tiles < kLeastBlockTiles ? 1 : most_strip_panels();
    group.strips = EvenSplit(group.panels, std::clamp(group.panels * group.blocks.runs() / tasks, 1, widest));
    group.streams = group.rows > 0 && group.rows <= kStreamedRows;
    if (group.streams &&
        reads_stored_panels()) {  // Side by side, the panels must still make two tasks for each thread.
      group.streams = group.panels * groups >= 2 * pool_.threads() * Tile::streams(group.rows);
    }
  }

  int count_tasks(const RowGroup& group) const {
    if (group.streams) return ceil_div(group.panels, Tile::streams(group.rows));
    return group.blocks.runs() * group.strips.runs();
  }

  // With fewer tiles than threads, several threads pack each tile.
  int count_slices(const RowGroup& group) const {
    if (!group.stored || group.rows == 0 || first_weight().format.column_orders) return 1;
    const int64_t worthwhile = int64_t{group.tiles.length(0)} * first_weight().inputs / kLeastSliceValues;
    return std::clamp<int64_t>(std::min<int64_t>(pool_.threads() / group.tiles.runs(), worthwhile), 1, Slice::kMost);
  }

  char* packed(const RowGroup& group, int row) const {
    return pool_.shared().as<char>() + (group.first_packed_row + row) * tile_.row_bytes();
  }

  void pack(const RowGroup& group, int tile, Slice slice, const Inputs& inputs, int thread) const {
    const EvenSplit tiles = group.tiles;
    const float* rows[Tile::kMostRows];
    for (int r = 0; r < tiles.length(tile); ++r) rows[r] = inputs(group, tiles.start(tile) + r);
    if (const int32_t* order = first_weight().order(group.part)) {
      const int width = first_weight().inputs;
      float* reordered = pool_.own(thread).as<float>();
      for (int r = 0; r < tiles.length(tile); ++r, reordered += width) {
        for (int k = 0; k < width; ++k) reordered[k] = rows[r][order[k]];
        rows[r] = reordered;
      }
    }
    tile_.pack(rows, tiles.length(tile), slice, packed(group, tiles.start(tile)));
  }

  // A group's panels are numbered through all the projections.
  Place find_panel(const RowGroup& group, int panel) const {
    const Stack* stack = stacks_.data();
    for (; panel >= stack->panels(group.part); ++stack) panel -= stack->panels(group.part);
    panel += stack->first_panel(group.part);
    const int outputs = stack->part_outputs, first_output = group.part * outputs;
    const bool stacked = placement_ == Placement::kStacked;
    return {stack->weight.data + panel * panel_bytes_,
            stack->bias ? stack->bias + first_output : nullptr,
            stack->out + (stacked ? int64_t{group.first_row} * outputs : first_output),
            stacked ? outputs : stack->weight.outputs,
            outputs,
            panel * kPanel - first_output};
  }

  void multiply_block(const RowGroup& group, int task, [[maybe_unused]] int thread) const {
    const int block = task / group.strips.runs(), strip = task % group.strips.runs();
    const int width = group.strips.length(strip);
    Place places[kMostStripPanels];
    for (int p = 0; p < width; ++p) places[p] = find_panel(group, group.strips.start(strip) + p);
    if constexpr (kExpands<Tile>) {
      if (group.blocks.length(block) > Tile::kMostDirectTiles) {
        char* expanded = pool_.own(thread).as<char>();
        for (int p = 0; p < width; ++p) tile_.expand(places[p].weights, expanded + p * read_bytes());
        return multiply_strip(tile_.expanded(), group, block, places, width, expanded);
      }
    }
    if constexpr (reads_stored_panels()) multiply_strip(tile_, group, block, places, width, nullptr);
  }

  static constexpr bool reads_stored_panels() {
    if constexpr (kExpands<Tile>) return Tile::kMostDirectTiles > 0;
    return true;
  }

  // Reads the strip's panels from `expanded`, unless that is null.
  template <class Multiplier>
  void multiply_strip(const Multiplier& multiplier, const RowGroup& group, int block, const Place* places, int width,
                      const char* expanded) const {
    const int length = group.blocks.length(block);
    const size_t bytes = expanded ? std::max(panel_bytes_, read_bytes()) : panel_bytes_;
    // Each tile fetches its share of the next strip, so that memory is busy for as long as the arithmetic is.
    const size_t share = panel_bytes_ * kUsed / kLine / length, stride = ceil_div(panel_bytes_ * kUsed, bytes * length);
    for (int index = 0; index < length; ++index) {
      const int tile = group.blocks.start(block) + index;
      with_constant<Tile::kMostRows>(group.tiles.length(tile), [&](auto rows) {
        for (int p = 0; p < width; ++p) {
          const char* weights = expanded ? expanded + p * read_bytes() : places[p].weights;
          const uintptr_t ahead = uintptr_t(places[p].weights) + width * panel_bytes_ + index * share;
          multiply<decltype(rows)::value>(multiplier, group, group.tiles.start(tile),
                                          Panels<1>{{weights}, ahead, stride}, places + p);
        }
      });
    }
  }

  template <int kRows>
  void stream(const RowGroup& group, int task) const {
    constexpr int kStreams = Tile::streams(kRows);
    const int count = group.panels;
    Place places[kStreams];
    Panels<kStreams> panels;
    for (int s = 0; s < kStreams; ++s) {
      // A stream that has run out repeats the task's first panel.
      const int panel = task + s * ceil_div(count, kStreams);
      places[s] = find_panel(group, panel < count ? panel : task);
      panels.at[s] = places[s].weights;
    }
    multiply<kRows>(tile_, group, 0, panels, places);
  }

  template <int kRows, int kPanels, class Multiplier>
  TP_INLINE void multiply(const Multiplier& multiplier, const RowGroup& group, int row, const Panels<kPanels>& panels,
                          const Place* places) const {
    // The outputs' lines arrive while the sums are made.
    for (const Place* place = places; place < places + kPanels; ++place) {
      TP_UNROLL for (int r = 0; r < kRows; ++r) {
        const float* out = place->out + (row + r) * place->out_stride + std::max(0, place->column);
        TP_UNROLL for (size_t line = 0; line < kPanel * sizeof(float); line += kLine) prefetch_near(out, line);
      }
    }
    Floats sums[kPanels][kRows][2];
    multiplier.template multiply<kRows>(packed(group, row), panels, sums);
    for (int p = 0; p < kPanels; ++p) store_sums(places[p], row, sums[p]);
  }

  template <int kRows>
  static TP_INLINE void store_sums(const Place& place, int row, const Floats (&sums)[kRows][2]) {
    if (place.column < 0 || place.column + kPanel > place.outputs) return store_some_sums(place, row, kRows, sums);
    TP_UNROLL for (int half = 0; half < 2; ++half) {
      const int column = place.column + half * kLanes;
      const Floats bias = place.bias ? load(place.bias + column) : Floats{};
      const int64_t stride = place.out_stride;
      float* out = place.out + row * stride + column;
      TP_UNROLL for (int r = 0; r < kRows; ++r) store(out + r * stride, sums[r][half] + bias);
    }
  }

  // For a panel that reaches beyond its part.
  __attribute__((noinline)) static void store_some_sums(const Place& place, int row, int rows,
                                                        const Floats (*sums)[2]) {
    const int end = std::min(place.column + kPanel, place.outputs);
    for (int column = std::max(0, place.column); column < end; column += kLanes) {
      const Floats bias = place.bias ? load_first(place.bias + column, end - column) : Floats{};
      float* out = place.out + row * place.out_stride + column;
      for (int r = 0; r < rows; ++r, out += place.out_stride) {
        const float* sum = reinterpret_cast<const float*>(sums[r]) + (column - place.column);
        store_first(out, load_first(sum, end - column) + bias, end - column);
      }
    }
  }

  Pool& pool_;
  Tile tile_;
  Placement placement_;
  size_t panel_bytes_;
  std::vector<Stack> stacks_;
};

// Returns `with_tile(tile)` for a matrix of integers or of a codebook.
template <class WithTile>
std::unique_ptr<Products> with_integer_tile(const Matrix& weight, WithTile with_tile) {
  const Format& format = weight.format;
#if defined(TP_HAS_DOTS)
  const auto runs = DotProducts::of(weight);
  if (format.is_plain() && format.bits == 8) return with_tile(DotTile<8>{runs, format.group_size});
  if (format.is_plain()) return with_tile(DotTile<4>{runs, format.group_size});
  if (format.has_codebook) return with_tile(GeneralTile<DotProducts, 4, true>{runs, format});
  return with_bits(format.bits,
                   [&](auto bits) { return with_tile(GeneralTile<DotProducts, decltype(bits)::value>{runs, format}); });
#else
  if (format.is_plain() && format.bits == 8) return with_tile(SteppedTile{weight.inputs, format.group_size});
  const auto runs = RunProducts::of(weight);
  if (const auto shorts = ShortProducts::of(weight); shorts.run_size) return with_short_tile(shorts, format, with_tile);
  if (format.has_codebook) return with_tile(GeneralTile<RunProducts, 4, true>{runs, format});
  if (format.bits == 6) return with_tile(GeneralTile<RunProducts, 6>{runs, format});
  return with_tile(GeneralTile<RunProducts, 8>{runs, format});
#endif
}

}  // namespace

std::unique_ptr<Products> Products::make(Pool& pool, std::vector<Projection> projections, int parts, int most_rows,
                                         Placement placement) {
  const auto with_tile = [&](auto tile) -> std::unique_ptr<Products> {
    return std::make_unique<TiledProducts<decltype(tile)>>(pool, tile, projections, parts, most_rows, placement);
  };
  const Matrix& weight = projections[0].weight;
  if (weight.format.is_float8) return with_tile(Float8Tile{{weight.inputs}, weight.format});
  if (weight.quantized()) return with_integer_tile(weight, with_tile);
  if constexpr (kCompresses) {
    if (weight.compressed()) return with_tile(CompressedTile{{weight.inputs}});
  }
  return with_float_type(weight.dtype, [&](auto type) { return with_tile(FloatTile<decltype(type)>{weight.inputs}); });
}

}  // namespace tp
