// The gated delta rule. The columns of a head's state are independent, so a tile of them stays in the first-level
// cache for a run of tokens. Each sum over the keys is one chain of multiply-adds, whatever the tile or the run.
#include "states.h"

namespace tp {
namespace {

constexpr int kVectors = kLanes == 16 ? 2 : 4, kTile = kVectors * kLanes;
constexpr int kRun = 16;

struct DeltaRule {
  StateBatch batch;
  int heads, key_size, value_size, key_heads;
  const float *x, *a, *b, *a_log, *dt_bias;
  float *state, *out;
};

// One token's part, for one head.
struct Token {
  const float *query, *key;
  float decay, beta;
};

void normalize(const float* x, float* out, int size, float gain) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats value = load_first(x + i, size - i);
    squares = fma(value, value, squares);
  }
  const float scale = gain / std::sqrt(sum_lanes(squares) + 1e-6f);
  for (int i = 0; i < size; ++i) out[i] = x[i] * scale;
}

// Updates a tile, [size, kTile], and gives query @ tile. With kMore, `recalled` becomes next_key @ tile on the way.
template <bool kMore>
TP_INLINE void update(float* tile, int size, const Token& token, const float* next_key,
                      const Floats (&change)[kVectors], Floats (&result)[kVectors], Floats (&recalled)[kVectors]) {
  const float *keys = token.key, *queries = token.query;
  const Floats decay = splat(token.decay);
  clear(result);
  clear(recalled);
  for (int i = 0; i < size; ++i, tile += kTile) {
    const Floats key = splat(keys[i]), query = splat(queries[i]), next = splat(kMore ? next_key[i] : 0);
    TP_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats held = fma(key, change[v], load(tile + v * kLanes) * decay);
      store(tile + v * kLanes, held);
      result[v] = fma(query, held, result[v]);
      if constexpr (kMore) recalled[v] = fma(next, held, recalled[v]);
    }
  }
}

class GatedDelta final : public Phase, DeltaRule {
 public:
  GatedDelta(Pool& pool, const DeltaRule& arguments)
      : DeltaRule(arguments),
        pool_(pool),
        tiles_(ceil_div(value_size, kTile)),
        values_at_(int64_t{2} * key_heads * key_size),
        out_width_(int64_t{heads} * value_size),
        width_(values_at_ + out_width_) {}

  int plan() override {
    find_spans(batch, spans_);
    if (spans_.empty()) return 0;
    const int whole_heads = spans_.size() * heads;  // They are only split for threads that would be idle.
    tiles_per_task_ = ceil_div(tiles_, ceil_div(pool_.threads(), whole_heads));
    parts_ = ceil_div(tiles_, tiles_per_task_);
    reserve_each(pool_, (size_t(tiles_per_task_) * kTile + 2 * kRun) * key_size);
    return whole_heads * parts_;
  }

  void run(int task, int thread) noexcept override {
    const Span& span = spans_[task / parts_ / heads];
    const int64_t head = task / parts_ % heads, tile_floats = int64_t{key_size} * kTile;
    const int first = task % parts_ * tiles_per_task_ * kTile;
    const int columns = std::min(tiles_per_task_ * kTile, value_size - first), tiles = ceil_div(columns, kTile);
    float* held = state + (span.slot * heads + head) * key_size * value_size + first;
    float *packed = pool_.own(thread).as<float>(), *normed = packed + tiles * tile_floats;
    // In place, a tile's rows would be a power of two apart, and fall in a few sets of the cache.
    const auto repack = [=, rows = key_size, pitch = value_size](auto move) {
      for (int64_t i = 0; i < rows; ++i) {
        each_vector(columns, [&](uint64_t j, int lanes) __attribute__((always_inline)) {
          move(held + i * pitch + j, packed + j / kTile * tile_floats + i * kTile + j % kTile, lanes);
        });
      }
    };
    if (span.fresh || columns % kTile) std::fill_n(packed, tiles * tile_floats, 0.0f);
    if (!span.fresh) repack([](float* from, float* to, int count) { store(to, load_first(from, count)); });
    for (int64_t row = span.start; row < span.stop; row += kRun) {
      Token tokens[kRun];
      const int count = std::min<int64_t>(kRun, span.stop - row);
      for (int t = 0; t < count; ++t) tokens[t] = prepare(row + t, head, normed + int64_t{2} * t * key_size);
      for (int tile = 0; tile < tiles; ++tile) {
        const int64_t column = head * value_size + first + tile * kTile;
        // The thread's next task is most likely the next head, so a share of that is fetched meanwhile.
        const auto upcoming = reinterpret_cast<uintptr_t>(held + int64_t{key_size} * value_size - first);
        advance(packed + tile * tile_floats, tokens, count, x + row * width_ + values_at_ + column,
                out + row * out_width_ + column, columns - tile * kTile, upcoming + tile * tile_floats * sizeof(float));
      }
    }
    repack([](float* to, float* from, int count) { store_first(to, load(from), count); });
  }

 private:
  Token prepare(int64_t row, int64_t head, float* room) const {
    const float *query = x + row * width_ + head / (heads / key_heads) * key_size, *key = query + values_at_ / 2;
    prefetch_floats(query, width_, key_size);
    prefetch_floats(key, width_, key_size);
    normalize(query, room, key_size, 1 / std::sqrt(float(key_size)));
    normalize(key, room + key_size, key_size, 1);
    const float decay = std::exp(-std::exp(a_log[head]) * softplus(a[row * heads + head] + dt_bias[head]));
    return {room, room + key_size, decay, 1 / (1 + std::exp(-b[row * heads + head]))};
  }

  void advance(float* tile, const Token* tokens, int count, const float* values, float* results, int columns,
               uintptr_t upcoming) const {
    Floats recalled[kVectors], change[kVectors], result[kVectors];
    clear(recalled);
    for (int64_t i = 0; i < key_size; ++i) {
      const Floats key = splat(tokens[0].key[i]);
      for (int j = 0; j < kTile; j += 16) prefetch_near<2>(upcoming, (i * kTile + j) * sizeof(float));
      TP_UNROLL for (int v = 0; v < kVectors; ++v) recalled[v] =
          fma(key, load(tile + i * kTile + v * kLanes), recalled[v]);
    }
    for (int t = 0; t < count; ++t) {
      const Token& token = tokens[t];
      prefetch_floats(values, (t + 1) * width_, kTile);
      TP_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int left = columns - v * kLanes;
        const Floats value = left > 0 ? load_first(values + t * width_ + v * kLanes, left) : Floats{};
        change[v] = (value - recalled[v] * token.decay) * token.beta;
      }
      if (t + 1 < count)
        update<true>(tile, key_size, token, tokens[t + 1].key, change, result, recalled);
      else
        update<false>(tile, key_size, token, nullptr, change, result, recalled);
      TP_UNROLL for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes < columns) store_first(results + t * out_width_ + v * kLanes, result[v], columns - v * kLanes);
      }
    }
  }

  Pool& pool_;
  const int tiles_;
  const int64_t values_at_, out_width_, width_;
  int tiles_per_task_ = 0, parts_ = 0;
  std::vector<Span> spans_;
};

}  // namespace

TP_EXPORT int tp_add_gated_delta(Program* program, const StateBatch* batch, int heads, int key_size, int value_size,
                                 int key_heads, const float* x, const float* a, const float* b, const float* a_log,
                                 const float* dt_bias, float* state, float* out) {
  const DeltaRule arguments{*batch, heads, key_size, value_size, key_heads, x, a, b, a_log, dt_bias, state, out};
  return guarded([&] { program->add<GatedDelta>(program->pool, arguments); });
}

}  // namespace tp
