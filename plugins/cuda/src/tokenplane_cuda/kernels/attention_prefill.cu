// PagedAttention for a step of any layout. The grid is [query tiles, KV heads].
//
// A sequence's queries for one KV head are numbered by row and then by head. A block takes QUERIES, and a team 16.
#include "attention.cuh"

constexpr int kQueries = QUERIES, kThreads = 32 * kQueries / 16 * kSlices;

struct Mask {
  const int* data;  // Null if there is none.
  int columns;      // 0 if there is none.

  DEVICE bool shows(int row, int column) const { return data[size_t(row) * columns + column] != 0; }

  // The keys of a tile that it hides from a row, of those that this lane holds. Columns count from the step's start.
  DEVICE u64 hidden(int row, int tile_column, int own_column) const {
    u64 keys = 0;
#pragma unroll 1
    for (int i = 0; i < kKeys / 4; ++i) {
      const int key = i / 2 * 8 + lane_index() % 4 * 2 + i % 2, column = tile_column + key;
      if (column >= 0 && column < min(columns, own_column) && !shows(row, column)) keys |= u64{1} << key;
    }
    return keys;
  }

  // Where the window of a row at `position` starts. It counts only what the row sees.
  DEVICE int window_start(int row, int position, int step_start, int window) const {
    if (window > position) return 0;
    int oldest = max(position - (window - 1), step_start + min(position - step_start, columns));
    int left = window - 1 - (position - oldest);
#pragma unroll 1
    while (left > 0 && oldest > step_start) left -= shows(row, --oldest - step_start);
    return oldest - left;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 256 / kThreads)
    attend_prefill(Attention a, Pages pages, Mask mask) {
  await_previous_kernel();
  // Numbered so, each sequence has enough tiles and no table of them is needed. The last, which see most, start first.
  const auto first_tile = [&](int sequence) { return pages.starts[sequence] * a.group / kQueries + sequence; };
  const int tile = gridDim.x - 1 - blockIdx.x;
  const int sequence = pages.find_sequence([&](int s) { return first_tile(s) <= tile; });
  const int first_row = pages.starts[sequence], end_row = pages.starts[sequence + 1];
  const int first_query = (tile - first_tile(sequence)) * kQueries;
  if (first_query < 0) return;

  const auto row_of = [&](int query) { return first_row + u32(first_query + query) / a.group; };
  const bool is_live = threadIdx.x < kQueries && row_of(threadIdx.x) < end_row && a.positions[row_of(threadIdx.x)] >= 0;
  const int live = __syncthreads_count(is_live);  // Live rows come first.
  if (live == 0) return;
  const auto locate = [&](int query) {
    const int head = blockIdx.y * a.group + u32(first_query + query) % a.group;
    return Place{query < live ? int(row_of(query)) : -1, head * a.head_size};
  };
  const int step_start = a.positions[first_row];
  const int earliest = a.positions[row_of(0)], latest = a.positions[row_of(live - 1)];
  const Span span = {sequence, int(blockIdx.y), max(0, (mask.data ? step_start : earliest) - (a.window - 1)),
                     latest + 1};

  const int warp_query = 16 * team_index(), lane_query = warp_query + lane_index() / 4;
  const Place places[2] = {locate(lane_query), locate(lane_query + 8)};
  int positions[2], oldest[2];
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    positions[which] = places[which].row < 0 ? -1 : a.positions[places[which].row];
    oldest[which] = mask.window_start(places[which].row, positions[which], step_start, a.window);
  }

  char* const stages = aligned_shared_memory();
  char* const queries = stages + 2 * kStageBytes;
  RunningSoftmax<kThreads> softmax;
  walk_tiles<kThreads>(
      stages, pages, a.head_size, span, [&] { load_queries<kQueries, kThreads>(queries, a, locate); },
      [&](const char* stage, int first) {
        if (kSlices == 1 && warp_query >= live) return;  // With slices, an idle team too must reach their barrier.
        const int last = first + kKeys - 1;
        u64 visible[2] = {~u64{0}, ~u64{0}};
        const bool hides_some = last > earliest || latest - first >= a.window || (mask.data && last >= step_start);
        if (hides_some) {
#pragma unroll
          for (int which = 0; which < 2; ++which) {
            visible[which] = first_keys(positions[which] + 1 - first) & ~first_keys(oldest[which] - first);
            if (mask.data)
              visible[which] &= ~mask.hidden(places[which].row, first - step_start, positions[which] - step_start);
          }
        }
        softmax.attend<kKeys>(a, queries, warp_query, stage, 0, hides_some, visible);
      });

#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const float total = reduce_lanes<4>(softmax.totals[which], Sum{});
    if (places[which].row < 0) continue;
    const float inverse = inverse_total(a, places[which], softmax.peaks[which], total);
    const int lane_column = slice_index() * kColumns + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const Floats<4>& sums = softmax.sums[i];
      store_pair(a, places[which], lane_column + 8 * i, sums[2 * which] * inverse, sums[2 * which + 1] * inverse);
    }
  }
}
