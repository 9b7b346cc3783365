// Counts of columns with the sums of their weights. They are integers, so the order of the additions does not matter.
#pragma once

#include "cooperation.cuh"

// The count is in the high 22 bits, and the mass, which is the sum of the weights in fixed point, in the low 42.
using Tally = u64;
constexpr int kMassBits = 42;
constexpr Tally kOneColumn = Tally(1) << kMassBits;

DEVICE int count_of(Tally tally) { return tally >> kMassBits; }
DEVICE u64 mass_of(Tally tally) { return tally % kOneColumn; }

struct SumOfTallies {
  DEVICE Tally operator()(Tally a, Tally b) const { return a + b; }
};

// Where a walk down the ranking stops: at so many columns, or at so much mass.
struct Goal {
  u64 amount;
  bool is_count;

  DEVICE bool is_met_by(Tally tally) const { return (is_count ? count_of(tally) : mass_of(tally)) >= amount; }
};

// A tally in shared memory. It has two halves, since a 64-bit atomic addition there is a loop of compare-and-swap.
struct alignas(8) Bin {
  u32 low, high;

  DEVICE void add(Tally tally) {
    const u32 carry = atomicAdd(&low, u32(tally)) > ~u32(tally);
    atomicAdd(&high, u32(tally >> 32) + carry);
  }
  DEVICE Tally tally() const { return Tally(high) << 32 | low; }
};

template <int kCount>
DEVICE void clear(Bin (&bins)[kCount]) {
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < kCount; i += blockDim.x) bins[i] = {0, 0};
  __syncthreads();
}

// The sum over the lanes before this one.
DEVICE Tally sum_of_earlier_lanes(Tally own) {
  Tally earlier = 0, of_run = own;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Tally of_other_run = __shfl_xor_sync(kWholeWarp, of_run, step);
    earlier += lane_index() & step ? of_other_run : 0;
    of_run += of_other_run;
  }
  return earlier;
}

DEVICE Tally sum_of_earlier_threads(Tally own) {
  __shared__ Tally of_warp[32];
  const Tally in_warp = sum_of_earlier_lanes(own);
  if (lane_index() == 31) of_warp[warp_index()] = in_warp + own;
  __syncthreads();
  const Tally of_earlier_warp = lane_index() < warp_index() ? of_warp[lane_index()] : 0;
  __syncthreads();
  return in_warp + reduce_lanes<32>(of_earlier_warp, SumOfTallies{});
}

struct Stop {
  int item;
  Tally before;
};

// Adds `tally_of(0)`, `tally_of(1)` and so on to `start`, which does not meet the goal, and finds the item that does.
// If none does, it is the last that is not empty. The whole block calls it.
template <typename TallyOf>
DEVICE Stop find_stop(int items, Tally start, const Goal& goal, TallyOf tally_of) {
  const int items_each = ceil_div(items, blockDim.x);
  const int first = threadIdx.x * items_each, end = min(first + items_each, items);
  Tally own = 0;
#pragma unroll 1
  for (int item = first; item < end; ++item) own += tally_of(item);
  Tally running = start + sum_of_earlier_threads(own);
  Stop last = {0, 0};
#pragma unroll 1
  for (int item = first; item < end && !goal.is_met_by(running); ++item) {
    const Tally tally = tally_of(item);
    if (tally != 0) last = {item, running};
    running += tally;
  }
  // Both grow along the items, so the largest of each belong together.
  return {int(reduce_block(u64(last.item), u64(0), Largest{})), reduce_block(last.before, Tally(0), Largest{})};
}
