// One row of logits, cut into segments. The grid is [rows, parts of a row].
//
// The row's blocks share one pass, which finds each segment's largest value and its sum of weights. The last block to
// finish goes on alone, and reads again only the segments that are high enough to matter.
// The segments and the block's size depend only on the width, so no result depends on the grid.
//
// Macros: DTYPE, of the logits, and LIST_CAPACITY, the ranks that a block can sort, which is a power of two.
#pragma once

#include "cooperation.cuh"
#include "ranks.cuh"

constexpr int kMostThreads = 896;   // With 72 registers each, which Sample needs.
constexpr int kMostSegments = 512;  // A block has a thread for each of its row's segments.
constexpr int kWarpColumns = 256;   // What a warp takes in one load.
constexpr int kListCapacity = LIST_CAPACITY;
constexpr int kMostListed = kListCapacity / 2;  // That a caller can ask for.

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// The lowest rank that a value can have.
DEVICE Rank lowest_rank_of(float value) { return rank_by_value(value, -1); }

// Both ends are included, and have finite values.
struct RankRange {
  Rank low, high;

  DEVICE bool holds(Rank rank) const { return low <= rank && rank <= high; }
};

struct Logits {
  Matrix x;
  int width;
  int segment_width;  // A multiple of 2 * kWarpColumns.
  int segments;
};

// Of some columns: the largest value, and the sum of `exp2((value - peak) * sharpness)`.
// The peak is infinity if a logit is not finite, and minus infinity if every column was dropped.
struct alignas(8) Summary {
  float peak, total;

  // The total relative to a peak that is no lower.
  DEVICE float total_below(float higher, float sharpness) const {
    return total * fast_exp2((peak - fmaxf(higher, kLowest)) * sharpness);
  }
};

__shared__ Summary summaries[kMostSegments];
__shared__ Rank ranked_segments[kMostSegments];  // Each is its segment's peak, at its first column.
__shared__ Rank listed[kListCapacity];
__shared__ int listed_count;

struct NoEdits {
  DEVICE void apply(Floats<8>&, int) const {}
};

// `Edits` changes 8 logits as they are loaded. Unless a method says otherwise, the whole block calls it.
template <typename Edits>
class LogitRow {
 public:
  DEVICE LogitRow(const Logits& logits, const Edits& edits) : logits_(logits), edits_(edits) {
    logits_.x.dtype = Matrix::DTYPE;  // As a constant, it leaves no branch between two loads.
  }

  DEVICE int width() const { return logits_.width; }
  DEVICE int segments() const { return logits_.segments; }

  // Summarises this block's segments. Returns true in the block that goes on. With a sharpness of 0, totals are 0.
  DEVICE bool summarise_segments(float sharpness, const Workspace& workspace) const {
    const int parts = gridDim.y, warps = blockDim.x / 32;
    float2* const of_parts = static_cast<float2*>(workspace.parts) + size_t(blockIdx.x) * segments();
    for (int segment = blockIdx.y * warps + warp_index(); segment < segments(); segment += parts * warps) {
      const Summary summary = summarise_segment(segment, sharpness);
      if (lane_index() == 0 && parts == 1) summaries[segment] = summary;
      if (lane_index() == 0 && parts > 1) of_parts[segment] = {summary.peak, summary.total};
    }
    if (parts > 1) {
      if (!workspace.finishes(blockIdx.x, parts)) return false;
      if (threadIdx.x < segments()) {
        const float2 summary = __ldcg(of_parts + threadIdx.x);
        summaries[threadIdx.x] = {summary.x, summary.y};
      }
    }
    __syncthreads();
    return true;
  }

  // The row's peak, at the first column of the first segment that has it. No column ranks higher.
  DEVICE Rank top_rank() const { return reduce_block(own_segment_rank(), Rank(0), Largest{}); }

  DEVICE float total(float peak, float sharpness) const {
    return reduce_block(own_summary().total_below(peak, sharpness), 0.0f, Sum{});
  }

  // The first column that holds the peak. One warp calls it.
  DEVICE int best_column(Rank top) const {
    Rank best = 0;
    walk(column_of(top), [&](const Floats<8>& values, int column) {
#pragma unroll
      for (int i = 0; i < 8; ++i) best = Largest{}(best, rank_by_value(values[i], column + i));
    });
    return column_of(reduce_lanes<32>(best, Largest{}));
  }

  // This must come before the methods below.
  DEVICE void rank_segments() const {
    if (threadIdx.x < segments()) ranked_segments[threadIdx.x] = own_segment_rank();
    sort_ranks(ranked_segments, segments());
  }

  // A rank that the best `count` columns all reach, since the peaks of that many segments do.
  DEVICE Rank floor_of_best(int count) const {
    const Rank of_segment = count <= segments() ? ranked_segments[count - 1] - (logits_.segment_width - 1) : 0;
    return Largest{}(of_segment, lowest_rank_of(kLowest));
  }

  // Calls `visit(value, column)` for each column in the range, in any order. It may also do so for columns that tie
  // with an end of the range.
  template <typename Visit>
  DEVICE void scan(const RankRange& range, Visit visit) const {
    const float least = value_of(range.low), most = value_of(range.high);
    for (int place = warp_index(); place < segments(); place += blockDim.x / 32) {
      const Rank segment = ranked_segments[place];
      if (segment < range.low) break;
      walk(column_of(segment), [&](const Floats<8>& values, int column) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (least <= values[i] && values[i] <= most) visit(values[i], column + i);
        }
      });
    }
  }

  // Sorts the range's ranks into `listed`, and returns their number. If they do not fit, only the best are listed, but
  // at least `least` of those, which is up to kMostListed. How many more may depend on timing.
  DEVICE int list_best(RankRange range, int least) const {
#pragma unroll 1
    while (true) {
      const int count = gather(range);
      sort_ranks(listed, min(count, kListCapacity));
      if (count <= kListCapacity) return count;
      range.low = listed[least - 1];  // Some were lost, but those that were kept give a higher floor.
    }
  }

 private:
  // Puts the range's ranks into `listed`, in any order, and returns their number. Those past the capacity are lost.
  DEVICE int gather(const RankRange& range) const {
    __syncthreads();
    if (threadIdx.x == 0) listed_count = 0;
    __syncthreads();
    scan(range, [&](float value, int column) {
      const Rank rank = rank_by_value(value, column);
      if (!range.holds(rank)) return;
      const int place = atomicAdd(&listed_count, 1);
      if (place < kListCapacity) listed[place] = rank;
    });
    __syncthreads();
    return listed_count;
  }

  DEVICE Summary own_summary() const {
    return threadIdx.x < segments() ? summaries[threadIdx.x] : Summary{-infinity(), 0};
  }

  DEVICE Rank own_segment_rank() const {
    return rank_by_value(own_summary().peak, threadIdx.x * logits_.segment_width);
  }

  DEVICE Summary summarise_segment(int segment, float sharpness) const {
    Summary own = {-infinity(), 0};
    const bool is_finite = walk(segment * logits_.segment_width, [&](const Floats<8>& values, int) {
      float peak = own.peak;
#pragma unroll
      for (int i = 0; i < 8; ++i) peak = fmaxf(peak, values[i]);
      if (sharpness > 0) {
        own.total = own.total_below(peak, sharpness);
#pragma unroll
        for (int i = 0; i < 8; ++i) own.total += Summary{values[i], 1}.total_below(peak, sharpness);
      }
      own.peak = peak;
    });
    const float peak = reduce_lanes<32>(is_finite ? own.peak : infinity(), Largest{});
    return {peak, sharpness > 0 ? reduce_lanes<32>(own.total_below(peak, sharpness), Sum{}) : 0};
  }

  // A warp calls `visit(8 edited values, their first column)` over the segment that starts at `first_column`.
  // Values past the row's end are minus infinity. Returns whether this lane's logits were all finite.
  template <typename Visit>
  DEVICE bool walk(int first_column, Visit visit) const {
    const int end = min(first_column + logits_.segment_width, width());
    float zero_if_finite = 0;
#pragma unroll 1
    for (int column = first_column + 8 * lane_index(); column < end;) {
      // Two loads are in flight at once, to hide their latency.
      Floats<8> values = logits_.x.load<8>(blockIdx.x, column);
      const Floats<8> next =
          logits_.x.load<8>(blockIdx.x, column + kWarpColumns < end ? column + kWarpColumns : column);
#pragma unroll 1
      for (int turn = 0; turn < 2 && column < end; ++turn, column += kWarpColumns) {
        fill_padding(values, column, 0);
#pragma unroll
        for (int i = 0; i < 8; ++i) zero_if_finite = fmaf(values[i], 0, zero_if_finite);
        edits_.apply(values, column);
        fill_padding(values, column, -infinity());
        visit(values, column);
        values = next;
      }
    }
    return zero_if_finite == 0;
  }

  DEVICE void fill_padding(Floats<8>& values, int column, float filler) const {
    if (column + 8 <= width()) return;
#pragma unroll
    for (int i = 1; i < 8; ++i) values[i] = column + i < width() ? values[i] : filler;
  }

  Logits logits_;
  const Edits& edits_;
};
