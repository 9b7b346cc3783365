// PagedAttention for a step of any layout, with mma.sync. A block takes QUERIES queries, and each team 16 of them.
#include "attention.cuh"
#include "attention_prefill.cuh"

constexpr int kThreads = 32 * kQueries / 16 * kSlices;

extern "C" __global__ void __launch_bounds__(kThreads, 256 / kThreads)
    attend_prefill(Attention a, Pages pages, Sharing sharing, Mask mask) {
  await_previous_kernel();
  const Task& task = keep_in_shared_memory(find_prefill_task<kThreads>(a, pages, sharing));
  if (task.sequence < 0) return;
  const QueryTile tile = task.queries(a, pages, SequenceRows::of_any_step(a, pages, task.sequence));
  const int warp_query = 16 * team_index();
  const Sight sight(a, mask, tile, warp_query);
  const int begin = first_position_seen(a, mask, tile);
  const Span span = task.share(tile, begin, begin, tile.last_position(a) + 1);

  char* const stages = aligned_shared_memory();
  char* const queries = stages + 2 * kStageBytes;
  RunningSoftmax<kColumns> softmax;
  walk_tiles<kThreads>(
      stages, pages, a.head_size, span, [&] { load_queries<kThreads>(queries, a, tile, offset_in_tile); },
      [&](const char* stage, int first) {
        if (kSlices == 1 && warp_query >= tile.live) return;  // With slices, an idle team too must reach their barrier.
        attend<kThreads, kKeys>(softmax, a, queries, warp_query, stage, 0, sight.visible(a, mask, first));
      });

  const int first_column = slice_index() * kColumns;
  if (task.splits == 1) return softmax.store(a, tile, warp_query, first_column);
  softmax.publish(task.parts(sharing, tile, task.split) + warp_query, tile.live - warp_query, first_column);
  if (sharing.workspace.finishes(task.counter(tile, sharing), task.splits))
    merge_splits<kThreads>(a, sharing, task, tile);
}
