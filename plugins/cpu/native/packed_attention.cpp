// Attention with no cache, over sequences that lie one after another in the rows.
//
// Each query has a lane of its own, so a softmax never sums across lanes. The keys pass by in blocks that count from
// the sequence's start. So a query's bits do not depend on where its sequence lies, or on the task that it is in.
#include <cmath>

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

// For each of `count` rows, calls `take(row, half, sum)` with the sum over i of scalars[row, i] * vectors[i][half].
template <class Take>
TP_INLINE void multiply(const float* scalars, int count, int64_t row_stride, int64_t step_stride,
                        const PerQuery* vectors, int steps, Take take) {
  const EvenSplit runs(count, kTileRows);
  for (int run = 0; run < runs.runs(); ++run) {
    with_constant<kTileRows>(runs.length(run), [&](auto rows) TP_INLINE_LAMBDA {
      constexpr int kRows = decltype(rows)::value;
      const int first = runs.start(run);
      const float* at = scalars + first * row_stride;
      PerQuery sums[kRows];
      clear(sums);
      _Pragma("GCC unroll 2") for (int i = 0; i < steps; ++i, at += step_stride) {
        const Floats low = vectors[i][0], high = vectors[i][1];
        TP_UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats scalar = splat(at[r * row_stride]);
          accumulate(sums[r][0], scalar, low);
          accumulate(sums[r][1], scalar, high);
        }
      }
      TP_UNROLL for (int r = 0; r < kRows; ++r) take(first + r, 0, sums[r][0]), take(first + r, 1, sums[r][1]);
    });
  }
}

// The unfinished softmax of up to kTileQueries neighbouring queries of one head, in a thread's own memory.
class QueryTile {
 public:
  static size_t bytes(int head_size) { return (2 + size_t{2} * head_size) * sizeof(PerQuery); }

  QueryTile(char* memory, int head_size)
      : head_size_(head_size),
        peaks_(reinterpret_cast<Floats*>(memory)),
        totals_(peaks_ + 2),
        queries_(reinterpret_cast<PerQuery*>(memory) + 2),
        sums_(queries_ + head_size) {}

  void begin(const float* queries, int count, int64_t stride, float scale) {
    std::memset(static_cast<void*>(peaks_), 0, bytes(head_size_));
    peaks_[0] = peaks_[1] = splat(-INFINITY);
    float* columns = reinterpret_cast<float*>(queries_);
    for (int q = 0; q < count; ++q, queries += stride) {
      for (int64_t d = 0; d < head_size_; ++d) columns[d * kTileQueries + q] = queries[d] * scale;
    }
  }

  // Takes in `count` keys and values, each [key][head size]. Query q sees the first `seen_by_first + q` of them.
  void attend(const float* keys, const float* values, int count, int seen_by_first) {
    PerQuery weights[kBlockKeys], decay;
    multiply(keys, count, head_size_, 1, queries_, head_size_,
             [&](int key, int half, Floats score) TP_INLINE_LAMBDA { weights[key][half] = score; });
    for (int key = std::max(0, seen_by_first); key < count; ++key) {
      std::fill_n(reinterpret_cast<float*>(weights[key]), key - seen_by_first + 1, -INFINITY);
    }
    soften(weights, count, decay);
    PerQuery* sums = sums_;
    multiply(values, head_size_, 1, head_size_, weights, count, [&](int d, int half, Floats sum) TP_INLINE_LAMBDA {
      sums[d][half] = fma(sums[d][half], decay[half], sum);
    });
  }

  void finish(float* out, int count, int64_t stride) {
    const PerQuery factors = {1.0f / totals_[0], 1.0f / totals_[1]};
    for (int d = 0; d < head_size_; ++d) sums_[d][0] *= factors[0], sums_[d][1] *= factors[1];
    const float* columns = reinterpret_cast<const float*>(sums_);
    for (int q = 0; q < count; ++q, out += stride) {
      for (int64_t d = 0; d < head_size_; ++d) out[d] = columns[d * kTileQueries + q];
    }
  }

 private:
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
  PerQuery *queries_, *sums_;  // [head size]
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
    const int end = batch_.causal ? run.end : run.length;
    for (int block = 0; block < end; block += kBlockKeys) {
      const int block_keys = std::min(kBlockKeys, end - block);
      copy_head(batch_.keys + kv_origin + block * kv_width, block_keys, keys);
      copy_head(batch_.values + kv_origin + block * kv_width, block_keys, values);
      for_each_tile([&](QueryTile tile, int first, int count) {
        if (!batch_.causal) return tile.attend(keys, values, block_keys, block_keys);
        const int seen = std::min(block_keys, first + count - block);
        if (seen > 0) tile.attend(keys, values, seen, first + 1 - block);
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
    for (int row = 0; row < rows; ++row) std::copy_n(from + row * stride, size, to + row * size);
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
