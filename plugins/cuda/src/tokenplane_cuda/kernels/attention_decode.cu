// PagedAttention for one row a sequence. A block takes 16 query heads, and shares each tile of keys among its teams.
#include "attention.cuh"
#include "attention_splits.cuh"

constexpr int kTeams = kKeys / 16, kThreads = 32 * kTeams * kSlices;
static_assert(kQueries == 16);
static_assert(kSlices == 1 || kTeams == 1, "A team that has no keys would miss the barrier in `add_slices`.");

extern "C" __global__ void __launch_bounds__(kThreads, 2) attend_decode(Attention a, Pages pages, Sharing sharing) {
  await_previous_kernel();
  const auto rows_of = [&](int sequence) { return SequenceRows::of_decode(a, sequence); };
  const Task task = Schedule<kThreads, decltype(rows_of)>{a, pages, sharing, rows_of}.find_task([&](u32 index) {
    const int jobs = ceil_div(a.group, kQueries);
    return whole_job(index / jobs, index % jobs);
  });
  if (task.sequence < 0) return;
  const QueryTile tile = task.queries(a, pages, rows_of(task.sequence));
  const int position = tile.rows.first_position, oldest = max(0, position - (a.window - 1));
  const Span span = task.share(tile, oldest, oldest, position + 1);

  char* const stages = aligned_shared_memory();
  char* const queries = stages + 2 * kStageBytes;
  RunningSoftmax<kColumns> softmax;
  walk_tiles<kThreads>(
      stages, pages, a.head_size, span, [&] { load_queries<kThreads>(queries, a, tile, offset_in_tile); },
      [&](const char* stage, int first) {
        const int first_key = 16 * team_index(), left = span.end - first - first_key;
        if (left <= 0) return;
        const Visible visible = {left >= 16, {first_keys(left), first_keys(left)}};
        attend<kThreads, 16>(softmax, a, queries, 0, stage, first_key, visible);
      });

  static_assert(kTeams * kQueries * sizeof(Part) <= 2 * kStageBytes);
  Part* const of_teams = reinterpret_cast<Part*>(stages);
  softmax.publish(of_teams + kQueries * team_index(), tile.live, slice_index() * kColumns);
  __syncthreads();

  for (int item = threadIdx.x; item < tile.live * kHead / 4; item += kThreads) {
    const int query = item / (kHead / 4), quad = item % (kHead / 4);
    Merged merged;
#pragma unroll
    for (int team = 0; team < kTeams; ++team) {
      const Part& part = of_teams[kQueries * team + query];
      merged.add(part.sums[quad], part.peak_and_total, a.scale);
    }
    if (task.splits == 1) {
      merged.store(a, tile.locate(a, query), quad);
    } else {
      Part& part = task.parts(sharing, tile, task.split)[query];
      part.sums[quad] = merged.sums;
      if (quad == 0) part.peak_and_total = {merged.peak, merged.total};
    }
  }
  if (task.splits > 1 && sharing.workspace.finishes(task.counter(tile, sharing), task.splits)) {
    merge_splits<kThreads>(a, sharing, task, tile);
  }
}
