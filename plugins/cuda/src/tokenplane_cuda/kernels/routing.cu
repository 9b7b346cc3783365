// The first and the last launch of Experts. `route` chooses each row's experts and groups the pairs by expert.
// `combine` adds up each row's results, in the order of its choices.
#include "cooperation.cuh"
#include "ranks.cuh"
#include "tiles.cuh"

constexpr int kMaxThreads = 256;  // Of `route`. It has fewer if the experts are so many that shared memory is short.
constexpr int kNotHeld = -1;

// The choices of one pass, which takes `rows` rows of the step from `first_row`.
struct Choices {
  int* matrices;   // For each pair: its expert's place in the stacks, or `kNotHeld`.
  float* weights;  // For each pair.
  int first_row, rows, top_k;

  DEVICE int live_rows(const Rows& step) const { return min(step.live() - first_row, rows); }
};

struct Router {
  Matrix logits, choice_bias, scales;
  int experts, groups, top_groups, first_held, held;
  int is_softmax, normalizes;

  DEVICE int group_size() const { return experts / groups; }
  DEVICE bool drops_groups() const { return top_groups < groups; }
};

// Where the grouped products find their work.
struct Lists {
  Tile* tiles;
  int* pairs;
  int tile_rows, tile_count;
};

// One row's scores. A warp makes it.
struct Scores {
  const Router& router;
  const int row;
  float peak = kLowest, total = 0;  // Of a softmax.

  DEVICE Scores(const Router& router, int row) : router(router), row(row) {
    if (!router.is_softmax) return;
    for (int expert = lane_index(); expert < router.experts; expert += 32) peak = fmaxf(peak, logit(expert));
    peak = reduce_lanes<32>(peak, Largest{});
    for (int expert = lane_index(); expert < router.experts; expert += 32) total += expf(logit(expert) - peak);
    total = reduce_lanes<32>(total, Sum{});
  }

  DEVICE float logit(int expert) const { return router.logits.get(row, expert); }

  DEVICE float score(int expert) const {
    return router.is_softmax ? expf(logit(expert) - peak) / total : 1 / (1 + expf(-logit(expert)));
  }

  // What the choice goes by. The logits are in the scores' order, and stay apart where scores round to 0 or 1.
  DEVICE float merit(int expert) const {
    if (router.choice_bias.data) return score(expert) + router.choice_bias.get(0, expert);
    return router.drops_groups() ? score(expert) : logit(expert);
  }
};

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

DEVICE float sum_of_best_two(const float* values, int count) {
  float best = minus_infinity(), second = minus_infinity();
  for (int i = 0; i < count; ++i) {
    second = fmaxf(second, fminf(best, values[i]));
    best = fmaxf(best, values[i]);
  }
  return best + second;
}

// Gives the lowest merit to the experts outside a row's best groups. A lane takes a group.
DEVICE void drop_groups(const Router& router, float* merits, float* group_merits) {
  const int size = router.group_size();
  __syncthreads();
  for (int group = lane_index(); group < router.groups; group += 32) {
    group_merits[group] = sum_of_best_two(merits + group * size, size);
  }
  __syncthreads();
  for (int group = lane_index(); group < router.groups; group += 32) {
    const Rank own = rank_by_value(group_merits[group], group);
    int better = 0;
    for (int other = 0; other < router.groups; ++other) better += rank_by_value(group_merits[other], other) > own;
    if (better < router.top_groups) continue;
    for (int i = 0; i < size; ++i) merits[group * size + i] = minus_infinity();
  }
  __syncthreads();
}

// Writes a row's choices, from the best down. Ranks are all different, so even NaN leads to experts that exist.
DEVICE void choose(const Scores& scores, const float* merits, int top_k, int* matrices, float* weights) {
  const Router& router = scores.router;
  Rank highest_left = ~Rank{0};
  for (int place = 0; place < top_k; ++place) {
    Rank best = 0;
    for (int expert = lane_index(); expert < router.experts; expert += 32) {
      const Rank rank = rank_by_value(merits[expert], expert);
      if (rank <= highest_left && rank > best) best = rank;
    }
    best = reduce_lanes<32>(best, Largest{});
    highest_left = best - 1;
    if (lane_index() == place % 32) matrices[place] = column_of(best);
  }

  // Each lane goes on with the experts that it wrote.
  float total = 0;
  for (int place = lane_index(); place < top_k; place += 32) total += scores.score(matrices[place]);
  total = reduce_lanes<32>(total, Sum{});
  for (int place = lane_index(); place < top_k; place += 32) {
    const int expert = matrices[place], matrix = expert - router.first_held;
    const float weight = router.normalizes ? scores.score(expert) / (total + 1e-20f) : scores.score(expert);
    weights[place] = router.scales.data ? weight * router.scales.get(0, expert) : weight;
    matrices[place] = matrix >= 0 && matrix < router.held ? matrix : kNotHeld;
  }
}

// Calls `visit(pair, its matrix)` for this thread's share of the held pairs, with several loads in flight.
template <typename Visit>
DEVICE void visit_pairs(const int* matrices, int pairs, Visit visit) {
  constexpr int kLoads = 8;
  for (int first = threadIdx.x; first < pairs; first += kLoads * blockDim.x) {
    int loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      loaded[i] = first + i * blockDim.x < pairs ? __ldcg(matrices + first + i * blockDim.x) : kNotHeld;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (loaded[i] != kNotHeld) visit(first + i * blockDim.x, loaded[i]);
    }
  }
}

// A counting sort by one block. The order of the tiles, and of one expert's pairs, may differ from run to run.
// No result does, since a pair's sums are the same in any row of any tile.
DEVICE void group_pairs(const int* matrices, int pairs, int held, const Lists& lists, int* counters) {
  __shared__ int listed_pairs, listed_tiles;
  if (threadIdx.x == 0) listed_pairs = listed_tiles = 0;
  for (int matrix = threadIdx.x; matrix < held; matrix += blockDim.x) counters[matrix] = 0;
  __syncthreads();
  visit_pairs(matrices, pairs, [&](int, int matrix) { atomicAdd(counters + matrix, 1); });
  __syncthreads();

  for (int matrix = threadIdx.x; matrix < held; matrix += blockDim.x) {
    const int count = counters[matrix];
    if (count == 0) continue;
    const int first = atomicAdd(&listed_pairs, count);
    Tile* tile = lists.tiles + atomicAdd(&listed_tiles, ceil_div(count, lists.tile_rows));
    for (int done = 0; done < count; done += lists.tile_rows) {
      *tile++ = {matrix, first + done, min(lists.tile_rows, count - done)};
    }
    counters[matrix] = first;  // From here on, where the matrix's next pair goes.
  }
  __syncthreads();

  visit_pairs(matrices, pairs, [&](int pair, int matrix) { lists.pairs[atomicAdd(counters + matrix, 1)] = pair; });
  for (int tile = listed_tiles + threadIdx.x; tile < lists.tile_count; tile += blockDim.x) lists.tiles[tile] = {};
}

// A warp takes a row, and the last block to finish groups the pairs of all.
extern "C" __global__ void __launch_bounds__(kMaxThreads)
    route(const __grid_constant__ Router router, Choices choices, Lists lists, Rows rows, Workspace workspace) {
  await_previous_kernel();
  extern __shared__ float of_warps[];  // For each: the merits of the experts, and of the groups.
  float* const merits = of_warps + warp_index() * (router.experts + router.groups);
  const int live_rows = choices.live_rows(rows), row = blockIdx.x * (blockDim.x / 32) + warp_index();
  if (row - warp_index() < live_rows) {
    // A warp past the last live row repeats that row, so that it reaches every barrier.
    const Scores scores(router, choices.first_row + min(row, live_rows - 1));
    for (int expert = lane_index(); expert < router.experts; expert += 32) merits[expert] = scores.merit(expert);
    if (router.drops_groups()) drop_groups(router, merits, merits + router.experts);
    const int first_pair = row * choices.top_k;
    if (row < live_rows)
      choose(scores, merits, choices.top_k, choices.matrices + first_pair, choices.weights + first_pair);
  }
  if (!workspace.finishes(0, gridDim.x)) return;
  group_pairs(choices.matrices, max(live_rows, 0) * choices.top_k, router.held, lists,
              reinterpret_cast<int*>(of_warps));
}

// A thread takes 8 columns, and the grid is [rows, parts of a row]. `results` has a row for each pair.
extern "C" __global__ void combine(Choices choices, Matrix results, Matrix out, Rows rows) {
  await_previous_kernel();
  const int row = blockIdx.x, column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (row >= choices.live_rows(rows) || column >= out.pitch) return;
  Floats<8> sums = {};
#pragma unroll 4
  for (int pair = row * choices.top_k; pair < (row + 1) * choices.top_k; ++pair) {
    // The row of an expert that is not held may hold anything. It is loaded even so, so that no load waits for another.
    const Floats<8> values = results.load<8>(pair, column);
    const float weight = choices.weights[pair];
    const bool is_held = choices.matrices[pair] != kNotHeld;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = is_held ? fmaf(weight, values[i], sums[i]) : sums[i];
  }
  out.store(choices.first_row + row, column, sums);
}
