// Attention with no cache, over sequences that lie one after another in the rows.
//
// Each query has a lane of its own, so a softmax never sums across lanes. The keys pass by in blocks that count from
// the sequence's start. So a query's bits do not depend on where its sequence lies, or on the task that it is in.
#include <cmath>

#include "outer_product.h"
#include "tiles.h"

namespace tp {

struct PackedSequences {
  const float *queries, *keys, *values;
  const int32_t* starts;
  float* out;
  int32_t sequences, heads, kv_heads, head_size, causal;
  float scale;
};

namespace {

constexpr int kTileQueries = 2 * kLanes;
// A block's keys, values and scores stay in the first-level cache.
constexpr int kBlockKeys = 48;
// The queries of a task share one copy of each block. A task has fewer if a thread would have under kTasksPerThread.
constexpr int kMostTaskQueries = 256, kTasksPerThread = 8;

// One number for each query of a tile.
using PerQuery = Floats[2];

// Prefetches the next head of some rows, a row at a time, while this one is computed. A thread usually takes it next.
class NextHead {
 public:
  NextHead(const PackedSequences& batch, int head, int first_row, int rows)
      : batch_(batch), head_(head + 1), row_(first_row), end_(head_ < batch.heads ? first_row + rows : first_row) {
    kv_head_ = head_ / (batch.heads / batch.kv_heads);
  }

  TP_INLINE void fetch_row() {
    if (row_ == end_) return;
    const int64_t at = (row_ * batch_.heads + head_) * batch_.head_size;
    const int64_t kv_at = (row_ * batch_.kv_heads + kv_head_) * batch_.head_size;
    for (size_t line = 0; line < batch_.head_size * sizeof(float); line += kLine) {
      prefetch_near<2>(batch_.queries + at, line);
      prefetch_near<2>(batch_.out + at, line);
      prefetch_near<2>(batch_.keys + kv_at, line);
      prefetch_near<2>(batch_.values + kv_at, line);
    }
    ++row_;
  }

 private:
  const PackedSequences& batch_;
  int head_, kv_head_;
  int64_t row_, end_;
};

// A small matrix of scalars.
struct Scalars {
  const float* data;
  int64_t row_stride, column_stride;
};

// out[row] = the sum of scalars[row, i] * vectors[i], plus out[row] * decay if there is a `decay`.
template <int kRows>
__attribute__((noinline)) void multiply_rows(const Scalars& scalars, const PerQuery* vectors, int columns,
                                             const Floats* decay, PerQuery* out) {
  const int64_t row_stride = scalars.row_stride, column_stride = scalars.column_stride;
  const float* at = scalars.data;
  PerQuery sums[kRows];
  clear(sums);
  for (const PerQuery* end = vectors + columns; vectors < end; ++vectors, at += column_stride) {
    add_outer_product(
        sums, [&](int r) { return splat(at[r * row_stride]); }, [&](int half) { return (*vectors)[half]; });
  }
  unrolled<2 * kRows>([&](int i) TP_INLINE_LAMBDA {
    const int r = i / 2, half = i % 2;
    out[r][half] = decay ? fma(out[r][half], decay[half], sums[r][half]) : sums[r][half];
  });
}

void multiply(Scalars scalars, int rows, int columns, const PerQuery* vectors, const Floats* decay, PerQuery* out,
              NextHead& next) {
  const EvenSplit runs(rows, kTileRows);
  for (int run = 0; run < runs.runs(); ++run) {
    next.fetch_row();
    with_constant<kTileRows>(runs.length(run), [&](auto count) {
      multiply_rows<decltype(count)::value>(scalars, vectors, columns, decay, out + runs.start(run));
    });
    scalars.data += runs.length(run) * scalars.row_stride;
  }
}

// Swaps the corners of ever smaller squares, so that lane j of vector i becomes lane i of vector j.
template <int kBit = kLanes / 2>
TP_INLINE void transpose(Floats (&square)[kLanes]) {
  Ints is_right;
  TP_UNROLL for (int lane = 0; lane < kLanes; ++lane) is_right[lane] = lane & kBit;
  TP_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & kBit) continue;
    const Floats upper = square[i], lower = square[i | kBit];
    const Floats corners = exchange<kBit>(is_right ? upper : lower);
    square[i] = is_right ? corners : upper;
    square[i | kBit] = is_right ? lower : corners;
  }
  if constexpr (kBit > 1) transpose<kBit / 2>(square);
}

// The unfinished softmax of up to kTileQueries neighbouring queries of one head, in a thread's own memory.
class QueryTile {
 public:
  static size_t bytes(int head_size) { return (2 + size_t{2} * padded(head_size)) * sizeof(PerQuery); }

  QueryTile(char* memory, int head_size)
      : head_size_(head_size),
        peaks_(reinterpret_cast<Floats*>(memory)),
        totals_(peaks_ + 2),
        queries_(reinterpret_cast<PerQuery*>(memory) + 2),
        sums_(queries_ + padded(head_size)) {}

  void begin(const float* queries, int count, int64_t stride, float scale) {
    peaks_[0] = peaks_[1] = splat(-INFINITY);
    totals_[0] = totals_[1] = Floats{};
    for (int half = 0; half < 2; ++half, count -= kLanes) {
      for (int d = 0; d < head_size_; d += kLanes) {
        Floats square[kLanes];
        TP_UNROLL for (int q = 0; q < kLanes; ++q) {
          square[q] = q < count ? load_first(queries + (half * kLanes + q) * stride + d, head_size_ - d) : Floats{};
        }
        transpose(square);
        TP_UNROLL for (int i = 0; i < kLanes; ++i) queries_[d + i][half] = square[i] * scale,
                                                                sums_[d + i][half] = Floats{};
      }
    }
  }

  // Takes in `count` keys and values, each [key][head size]. Query q sees the first `seen_by_first + q` of them.
  void attend(const float* keys, const float* values, int count, int seen_by_first, NextHead& next) {
    PerQuery weights[kBlockKeys], decay;
    multiply({keys, head_size_, 1}, count, head_size_, queries_, nullptr, weights, next);
    for (int key = std::max(0, seen_by_first); key < count; ++key) {
      std::fill_n(reinterpret_cast<float*>(weights[key]), key - seen_by_first + 1, -INFINITY);
    }
    soften(weights, count, decay);
    multiply({values, 1, head_size_}, head_size_, count, weights, decay, sums_, next);
  }

  void finish(float* out, int count, int64_t stride) {
    for (int half = 0; half < 2 && count > 0; ++half, count -= kLanes) {
      const Floats factors = 1.0f / totals_[half];
      for (int d = 0; d < head_size_; d += kLanes) {
        Floats square[kLanes];
        TP_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = sums_[d + i][half] * factors;
        transpose(square);
        TP_UNROLL for (int q = 0; q < kLanes; ++q) {
          if (q < count) store_first(out + (half * kLanes + q) * stride + d, square[q], head_size_ - d);
        }
      }
    }
  }

 private:
  static int padded(int head_size) { return ceil_div(head_size, kLanes) * kLanes; }

  // Turns scores into weights. `decay` becomes the factor that brings the earlier sums to the new peaks.
  void soften(PerQuery* scores, int count, PerQuery& decay) {
    PerQuery peaks = {peaks_[0], peaks_[1]}, totals = {};
    for (int key = 0; key < count; ++key) {
      TP_UNROLL for (int half = 0; half < 2; ++half) peaks[half] = maximum(peaks[half], scores[key][half]);
    }
    for (int key = 0; key < count; ++key) {
      TP_UNROLL for (int half = 0; half < 2; ++half) {
        scores[key][half] = exp_of_negative(scores[key][half] - peaks[half]);
        totals[half] += scores[key][half];
      }
    }
    TP_UNROLL for (int half = 0; half < 2; ++half) {
      decay[half] = exp_of_negative(peaks_[half] - peaks[half]);
      totals_[half] = fma(totals_[half], decay[half], totals[half]);
      peaks_[half] = peaks[half];
    }
  }

  int head_size_;
  Floats *peaks_, *totals_;
  PerQuery *queries_, *sums_;  // [head size, padded]
};

// A task is one head of a run of one sequence's queries.
class PackedAttention final : public Phase {
 public:
  PackedAttention(Pool& pool, const PackedSequences& batch) : pool_(pool), batch_(batch) {
    const size_t bytes = tiles_bytes() + sizeof(float) * 2 * kBlockKeys * batch.head_size;
    for (int thread = 0; thread < pool.threads(); ++thread) pool.own(thread).reserve(bytes);
  }

  int plan() override {
    const int64_t all_tiles = int64_t{ceil_div(batch_.starts[batch_.sequences], kTileQueries)} * batch_.heads;
    const int64_t wanted = all_tiles / (kTasksPerThread * pool_.threads());
    const int task_tiles = std::clamp<int64_t>(wanted, 1, kMostTaskQueries / kTileQueries);
    runs_.clear();
    for (int sequence = 0; sequence < batch_.sequences; ++sequence) {
      const int start = batch_.starts[sequence], length = batch_.starts[sequence + 1] - start;
      const EvenSplit split(ceil_div(std::max(0, length), kTileQueries), task_tiles);
      for (int run = 0; run < split.runs(); ++run) {
        const int first = split.start(run) * kTileQueries;
        runs_.push_back({start, length, first, std::min(length, first + split.length(run) * kTileQueries)});
      }
    }
    return runs_.size() * batch_.heads;
  }

  void run(int task, int thread) noexcept override {
    const Run& run = runs_[task / batch_.heads];
    const int head = task % batch_.heads, kv_head = head / (batch_.heads / batch_.kv_heads);
    const int64_t size = batch_.head_size, width = batch_.heads * size, kv_width = batch_.kv_heads * size;
    char* memory = pool_.own(thread).as<char>();
    float* keys = reinterpret_cast<float*>(memory + tiles_bytes());
    float* values = keys + kBlockKeys * size;

    // Calls `action(tile, its first query, its number of queries)`.
    const auto for_each_tile = [&](auto action) {
      char* at = memory;
      for (int first = run.first; first < run.end; first += kTileQueries, at += QueryTile::bytes(size)) {
        action(QueryTile(at, size), first, std::min(kTileQueries, run.end - first));
      }
    };
    const int64_t origin = run.start * width + head * size, kv_origin = run.start * kv_width + kv_head * size;

    for_each_tile([&](QueryTile tile, int first, int count) {
      tile.begin(batch_.queries + origin + first * width, count, width, batch_.scale);
    });
    NextHead next(batch_, head, run.start + run.first, run.end - run.first);
    const int end = batch_.causal ? run.end : run.length;
    for (int block = 0; block < end; block += kBlockKeys) {
      const int block_keys = std::min(kBlockKeys, end - block);
      copy_head(batch_.keys + kv_origin + block * kv_width, block_keys, keys);
      copy_head(batch_.values + kv_origin + block * kv_width, block_keys, values);
      for_each_tile([&](QueryTile tile, int first, int count) {
        if (!batch_.causal) return tile.attend(keys, values, block_keys, block_keys, next);
        const int seen = std::min(block_keys, first + count - block);
        if (seen > 0) tile.attend(keys, values, seen, first + 1 - block, next);
      });
    }
    for_each_tile(
        [&](QueryTile tile, int first, int count) { tile.finish(batch_.out + origin + first * width, count, width); });
  }

 private:
  // The queries from `first` to `end` of the sequence that has `length` rows from row `start`.
  struct Run {
    int start, length;
    int first, end;
  };

  size_t tiles_bytes() const { return kMostTaskQueries / kTileQueries * QueryTile::bytes(batch_.head_size); }

  // Where they lie, a head's rows are so far apart that they would share a few sets of the cache.
  void copy_head(const float* from, int rows, float* to) const {
    const int64_t size = batch_.head_size, stride = batch_.kv_heads * size;
    for (int row = 0; row < rows; ++row, from += stride, to += size) {
      for (int d = 0; d < size; d += kLanes) store_first(to + d, load_first(from + d, size - d), size - d);
    }
  }

  Pool& pool_;
  PackedSequences batch_;
  std::vector<Run> runs_;
};

}  // namespace

TP_EXPORT int tp_add_packed_attention(Program* program, const PackedSequences* batch) {
  return guarded([&] { program->add<PackedAttention>(program->pool, *batch); });
}

}  // namespace tp
