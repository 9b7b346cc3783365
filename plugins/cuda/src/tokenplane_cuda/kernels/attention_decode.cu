// PagedAttention for one row a sequence. The grid is [sequences, KV heads x tiles of 16 query heads, splits].
//
// The positions are split among blocks, so that one long sequence fills the card, and each tile of them among the
// teams. How many splits a sequence uses follows from its length at run time, so one graph serves every length.
#include "attention.cuh"

constexpr int kTeams = kKeys / 16, kThreads = 32 * kTeams * kSlices;
constexpr int kFewestTiles = FEWEST_TILES;  // In a split. With fewer, merging costs more than it saves.
static_assert(kSlices == 1 || kTeams == 1, "A team that has no keys would miss the barrier in `add_slices`.");

// One query's result over some of the positions.
struct Part {
  Floats<4> sums[kHead / 4];
  Floats<4> peak_and_total;
};

// Four columns of several parts together.
struct Merged {
  Floats<4> sums = {};
  float peak = kLowest, total = 0;

  DEVICE void add(const Floats<4>& more, const Floats<4>& peak_and_total, float scale) {
    const float higher = fmaxf(peak, peak_and_total[0]);
    const float own = fast_exp2((peak - higher) * scale), other = fast_exp2((peak_and_total[0] - higher) * scale);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = own * sums[i] + other * more[i];
    total = own * total + other * peak_and_total[1];
    peak = higher;
  }

  DEVICE void store(const Attention& a, Place place, int quad) const {
    const float inverse = inverse_total(a, place, peak, total);
    store_pair(a, place, 4 * quad, sums[0] * inverse, sums[1] * inverse);
    store_pair(a, place, 4 * quad + 2, sums[2] * inverse, sums[3] * inverse);
  }
};

DEVICE Floats<4> load_from_l2(const Floats<4>& from) {
  const float4 values = __ldcg(reinterpret_cast<const float4*>(&from));
  return {values.x, values.y, values.z, values.w};
}

DEVICE void publish(const RunningSoftmax<kThreads>& softmax, Part* parts, int heads) {
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const int head = lane_index() / 4 + 8 * which;
    const float total = reduce_lanes<4>(softmax.totals[which], Sum{});
    if (head >= heads) continue;
    Floats<2>* pairs = reinterpret_cast<Floats<2>*>(parts[head].sums + slice_index() * kColumns / 4) + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) pairs[4 * i] = {softmax.sums[i][2 * which], softmax.sums[i][2 * which + 1]};
    if (slice_index() == 0 && lane_index() % 4 == 0) parts[head].peak_and_total = {softmax.peaks[which], total};
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) attend_decode(Attention a, Pages pages, Workspace workspace) {
  await_previous_kernel();
  const int row = blockIdx.x, position = a.positions[row];
  if (position < 0) return;
  const int oldest = max(0, position - (a.window - 1)), tiles = ceil_div(position + 1 - oldest, kKeys);
  const int tiles_each = max(kFewestTiles, ceil_div(tiles, gridDim.z)), splits = ceil_div(tiles, tiles_each);
  if (blockIdx.z >= splits) return;

  const int head_tiles = ceil_div(a.group, 16), kv_head = blockIdx.y / head_tiles;
  const int first_head = blockIdx.y % head_tiles * 16, heads = min(16, a.group - first_head);
  const auto locate = [&](int head) {
    return Place{head < heads ? row : -1, (kv_head * a.group + first_head + head) * a.head_size};
  };
  const int begin = oldest + blockIdx.z * tiles_each * kKeys;
  const Span span = {row, kv_head, begin, min(position + 1, begin + tiles_each * kKeys)};

  char* const stages = aligned_shared_memory();
  char* const queries = stages + 2 * kStageBytes;
  RunningSoftmax<kThreads> softmax;
  walk_tiles<kThreads>(
      stages, pages, a.head_size, span, [&] { load_queries<16, kThreads>(queries, a, locate); },
      [&](const char* stage, int first) {
        const int first_key = 16 * team_index(), left = span.end - first;
        if (first_key >= left) return;
        softmax.attend<16>(a, queries, 0, stage, first_key, left < kKeys, {first_keys(left), first_keys(left)});
      });

  static_assert(kTeams * 16 * sizeof(Part) <= 2 * kStageBytes);
  Part* const of_teams = reinterpret_cast<Part*>(stages);
  publish(softmax, of_teams + 16 * team_index(), heads);
  __syncthreads();

  const int job = blockIdx.x * gridDim.y + blockIdx.y;
  Part* const of_splits = static_cast<Part*>(workspace.parts) + size_t(job) * gridDim.z * 16;
  for (int item = threadIdx.x; item < heads * kHead / 4; item += kThreads) {
    const int head = item / (kHead / 4), quad = item % (kHead / 4);
    Merged merged;
#pragma unroll
    for (int team = 0; team < kTeams; ++team) {
      const Part& part = of_teams[16 * team + head];
      merged.add(part.sums[quad], part.peak_and_total, a.scale);
    }
    if (splits == 1) {
      merged.store(a, locate(head), quad);
    } else {
      Part& part = of_splits[16 * blockIdx.z + head];
      part.sums[quad] = merged.sums;
      if (quad == 0) part.peak_and_total = {merged.peak, merged.total};
    }
  }
  if (splits == 1 || !workspace.finishes(job, splits)) return;

  for (int item = threadIdx.x; item < heads * kHead / 4; item += kThreads) {
    const int head = item / (kHead / 4), quad = item % (kHead / 4);
    Merged merged;
#pragma unroll 8
    for (int split = 0; split < splits; ++split) {
      const Part& part = of_splits[16 * split + head];
      merged.add(load_from_l2(part.sums[quad]), load_from_l2(part.peak_and_total), a.scale);
    }
    merged.store(a, locate(head), quad);
  }
}
