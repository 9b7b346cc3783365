// Finds places in a row's ranking without sorting the row.
//
// Only one slice of the ranking is ever sorted. The first is the head, which holds nearly all the mass of a confident
// model. For a goal outside it, histograms narrow the row down to another slice that is short enough to list.
#pragma once

#include "logit_edits.cuh"
#include "tallies.cuh"

constexpr int kValueBins = 2048;
constexpr int kRankBinBits = 10;
// For a row with no top-k, the head reaches down to the peaks of so many segments, or has so many columns.
constexpr int kHeadSegments = 64, kHeadColumns = 256;

__shared__ Bin value_bins[kValueBins];
__shared__ Bin rank_bins[1 << kRankBinBits];

DEVICE float round_down_to_power_of_two(float value) { return __uint_as_float(__float_as_uint(value) & 0x7f800000); }

// The weights of a row's columns, in a fixed point in which they add up to between 2^40 and 2^41.
struct Weights {
  float peak, temperature, sharpness;
  float scale;  // The peak's weight. It is a power of two, so that ties with the peak add up exactly.

  Weights() = default;
  DEVICE Weights(float peak, float temperature, float total)
      : peak(peak),
        temperature(temperature),
        sharpness(kLog2E / temperature),
        scale(0x1p40f / round_down_to_power_of_two(total)) {}

  DEVICE Tally tally_of(float value) const {
    return kOneColumn + __float2ull_rn(fast_exp2((value - peak) * sharpness) * scale);
  }

  // The lowest rank whose weight is at least `share` of the peak's.
  DEVICE Rank floor_of_share(float share) const {
    const float distance = temperature * logf(share), value = __fadd_rn(peak, distance);
    const bool was_rounded_down = value - peak < distance;
    return lowest_rank_of(value) + (Rank(was_rounded_down) << 32);
  }
};

// Up to kValueBins bins of equal width over a range of values, the highest first. Floats crowd around 0, so bins of
// their bits would leave most logits in a few. The width is a power of two, which makes the bins' edges exact.
class ValueGrid {
 public:
  DEVICE explicit ValueGrid(const RankRange& range) : range_(range) {
    const float peak = value_of(range.high), needed = (peak - value_of(range.low)) * (1.0f / (kValueBins - 8));
    // No value may be 2^22 widths from 0, and the width's inverse must be finite.
    width_ = 2 * round_down_to_power_of_two(fmaxf(fmaxf(needed, fabsf(peak) * 0x1p-21f), 0x1p-100f));
    inverse_ = 1 / width_;
    top_level_ = level_of(peak);
  }

  DEVICE int bin_of(float value) const { return __float_as_int(top_level_) - __float_as_int(level_of(value)); }

  DEVICE RankRange range_of(int bin) const {
    const float widths = top_level_ - kUnitStep - bin;
    return {max(lowest_rank_of(widths * width_), range_.low),
            min(lowest_rank_of((widths + 1) * width_) - 1, range_.high)};
  }

 private:
  static constexpr float kUnitStep = 0x1.8p23f;  // Around it, the last mantissa bit is worth 1.

  // kUnitStep + floor(value / width).
  DEVICE float level_of(float value) const { return __fmaf_rd(value, inverse_, kUnitStep); }

  RankRange range_;
  float width_, inverse_, top_level_;
};

struct Slice {
  RankRange range;
  Tally before;  // Of all the columns that rank higher.
};

// A search's state is the same in every thread, and would not fit in their registers.
__shared__ Weights weights;
__shared__ RankRange whole_range;  // Columns that weigh less than one unit are left out.
__shared__ Slice slice;

// The whole block calls each method.
class Ranking {
 public:
  struct Place {
    int column;
    u64 mass;  // Of the ranking down to this column, with it.
  };

  // `total` is the sum of the weights, with the peak's as 1.
  DEVICE Ranking(const LogitRow<Edits>& row, Rank top, float temperature, float total, int top_k)
      : row_(row), head_columns_(top_k > 0 ? top_k : kHeadColumns) {
    row.rank_segments();
    if (threadIdx.x == 0) {
      weights = Weights(value_of(top), temperature, total);
      whole_range = {weights.floor_of_share(1 / weights.scale), top};
      const int head_segments = min(top_k > 0 ? top_k : kHeadSegments, row.segments());
      const Rank head_floor = row.width() > kListCapacity ? row.floor_of_best(head_segments) : 0;
      slice = {{max(whole_range.low, head_floor), top}, 0};
    }
    __syncthreads();
    const bool is_flat = top_k == 0 && total > 4 * kHeadColumns;  // The head holds too little to be worth a try.
    is_slice_due_ = !is_flat && head_columns_ <= kMostListed;
  }

  // The first column at which the goal is met, or else the last column.
  DEVICE Place find(const Goal& goal) {
#pragma unroll 1
    for (bool is_narrowed = false;; is_narrowed = true) {
      if (is_slice_due_) listed_ = row_.list_best(slice.range, head_columns_);  // Only the head may not fit.
      is_slice_due_ = false;
      if (listed_ > 0 && !goal.is_met_by(slice.before)) {
        const auto tally_of = [](int item) { return weights.tally_of(value_of(listed[item])); };
        const Stop stop = find_stop(listed_, slice.before, goal, tally_of);
        const Tally through = stop.before + tally_of(stop.item);
        const bool is_last = is_narrowed || (listed_ < head_columns_ && slice.range.low == whole_range.low);
        if (is_last || goal.is_met_by(through)) return {column_of(listed[stop.item]), mass_of(through)};
      }
      int count = narrow_by_value(goal);
#pragma unroll 1
      while (count > kListCapacity) count = narrow_by_rank(goal);
      is_slice_due_ = true;
    }
  }

  // The mass of the columns whose weight is at least `share` of the peak's.
  DEVICE u64 mass_with_share(float share) const {
    const Weights own_weights = weights;
    const RankRange range = {max(whole_range.low, weights.floor_of_share(share)), whole_range.high};
    Tally own = 0;
    row_.scan(range, [&](float value, int) { own += own_weights.tally_of(value); });
    return mass_of(reduce_block(own, Tally(0), SumOfTallies{}));
  }

 private:
  // Every read of the old slice must be before the last barrier, or in thread 0.
  static DEVICE void move_to(const Slice& next) {
    if (threadIdx.x == 0) slice = next;
    __syncthreads();
  }

  // These two move to a slice that holds the goal's column, and return its size. The first starts from the whole row.
  DEVICE int narrow_by_value(const Goal& goal) {
    if (!has_value_bins_) {
      clear(value_bins);
      const Weights own_weights = weights;
      const ValueGrid grid(whole_range);
      row_.scan(whole_range,
                [&](float value, int) { value_bins[grid.bin_of(value)].add(own_weights.tally_of(value)); });
      __syncthreads();
      has_value_bins_ = true;
    }
    const Stop stop = find_stop(kValueBins, 0, goal, [](int bin) { return value_bins[bin].tally(); });
    move_to({ValueGrid(whole_range).range_of(stop.item), stop.before});
    return count_of(value_bins[stop.item].tally());
  }

  // One step of a radix select. Ranks hold the column too, so it also splits ties.
  DEVICE int narrow_by_rank(const Goal& goal) {
    clear(rank_bins);
    const RankRange range = slice.range;
    const int shift = max(64 - __clzll(range.high - range.low) - kRankBinBits, 0);
    row_.scan(range, [&](float value, int column) {
      const Rank rank = rank_by_value(value, column);
      if (range.holds(rank)) rank_bins[(range.high - rank) >> shift].add(weights.tally_of(value));
    });
    __syncthreads();
    const Stop stop = find_stop(1 << kRankBinBits, slice.before, goal, [](int bin) { return rank_bins[bin].tally(); });
    const Rank high = range.high - (Rank(stop.item) << shift);
    move_to({{high - min(high - range.low, (Rank(1) << shift) - 1), high}, stop.before});
    return count_of(rank_bins[stop.item].tally());
  }

  const LogitRow<Edits>& row_;
  int head_columns_;
  int listed_ = 0;     // The columns in `listed`, which are the first of the slice.
  bool is_slice_due_;  // To be listed.
  bool has_value_bins_ = false;
};
