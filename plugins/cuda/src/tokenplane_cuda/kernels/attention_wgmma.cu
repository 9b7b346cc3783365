// PagedAttention for a step of any layout, with wgmma. A block takes 128 queries.
//
// Two warpgroups, the consumers, take 64 queries each. In a third, one warp brings keys and one brings values by TMA,
// each into a ring of stages. A consumer computes one tile's softmax while the tensor cores add up the tile before.
#include "attention_prefill.cuh"
#include "wgmma.cuh"

constexpr int kStages = STAGES, kPanels = kHead / kPanelColumns;
constexpr int kGroupQueries = 64, kConsumerThreads = 2 * kWarpgroupThreads;
constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;
static_assert(kQueries == 2 * kGroupQueries);

constexpr int kQueryPanelBytes = kGroupQueries * kPanelRowBytes, kGroupQueryBytes = kPanels * kQueryPanelBytes;
constexpr int kKeyPanelBytes = kKeys * kPanelRowBytes, kTileBytes = kPanels * kKeyPanelBytes;
constexpr int kBoxSlots = 16;  // The slots that one copy brings. A block of the cache holds a multiple of them.

enum NamedBarrier { kAllConsumers = 1, kFirstWarpgroup };

// Each views a cache as a matrix with a row for each slot of each head. A box is one panel wide.
struct Maps {
  TensorMap keys, values;  // With boxes of `kBoxSlots` rows.
  TensorMap one_value;     // With boxes of one row.
};

struct RingBarriers {
  TransferBarrier filled[kStages], emptied[kStages];
};

// The stages for keys, or those for values. Tiles count from the block's first.
struct Ring {
  char* stages;
  RingBarriers& barriers;

  DEVICE char* stage(u32 tile) const { return stages + tile % kStages * kTileBytes; }
  DEVICE TransferBarrier& filled(u32 tile) const { return barriers.filled[tile % kStages]; }

  // It traps if the consumers never get that far.
  DEVICE void await_release(int tile) const {
    if (tile >= 0) barriers.emptied[u32(tile) % kStages].await(u32(tile) / kStages);
  }

  // It cannot trap: with a trap in the consumers' code, ptxas leaves unused the registers that they have acquired.
  DEVICE void await(u32 tile) const {
    while (!filled(tile).try_await(tile / kStages)) {
    }
  }

  // Each warp that reads the tile calls it, once its products have finished.
  DEVICE void release(u32 tile) const {
    if (lane_index() == 0) barriers.emptied[tile % kStages].arrive();
  }
};

// The tiles that cover a span. They start where a box does.
struct Tiles {
  int first, count;

  DEVICE explicit Tiles(const Span& span)
      : first(span.begin / kBoxSlots * kBoxSlots),
        count(span.begin < span.end ? ceil_div(span.end - first, kKeys) : 0) {}
};

constexpr int kRowOfZeros = -kBoxSlots;  // A box from here lies outside the tensor.

DEVICE void request_rows(char* to, const TensorMap& map, int row, TransferBarrier& barrier) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    load_tile(to + panel * kKeyPanelBytes, map, panel * kPanelColumns, row, barrier);
  }
}

// One warp fills a ring, and each of its first lanes brings one box of every tile.
//
// A slot outside the span may hold NaN. Such a key is harmless, since its score is replaced. But such a value would
// spoil the sums even with a weight of 0. So a box of values at an end of the span comes row by row, with zeros for
// those.
template <bool kOfValues>
DEVICE void fill_ring(const Ring& ring, const Maps& maps, const Pages& pages, const Span& span) {
  const int first_slot = lane_index() * kBoxSlots;
  if (first_slot >= kKeys) return;
  const Tiles tiles(span);
#pragma unroll 1
  for (int tile = 0; tile < tiles.count; ++tile) {
    const u32 position = tiles.first + tile * kKeys + first_slot;
    const int row =
        position < span.end ? pages.row(span.sequence, position / pages.block_size, span.kv_head, position) : -1;
    ring.await_release(tile - kStages);
    if (lane_index() == 0) ring.filled(tile).expect(kTileBytes);
    char* const to = ring.stage(tile) + first_slot * kPanelRowBytes;
    const bool is_cut = row >= 0 && (position < span.begin || position + kBoxSlots > span.end);
    if (kOfValues && is_cut) {
#pragma unroll 1
      for (int slot = 0; slot < kBoxSlots; ++slot) {
        const bool is_inside = position + slot >= span.begin && position + slot < span.end;
        request_rows(to + slot * kPanelRowBytes, maps.one_value, is_inside ? row + slot : kRowOfZeros,
                     ring.filled(tile));
      }
    } else {
      request_rows(to, kOfValues ? maps.values : maps.keys, row >= 0 ? row : kRowOfZeros, ring.filled(tile));
    }
  }
  ring.await_release(tiles.count - 1);  // So a copy that never arrives ends in a trap, and not in a hang.
}

// A warpgroup brings its 64 queries, which are in the cache's dtype. Idle ones are zeros.
DEVICE void copy_queries(char* panels, const Attention& a, const QueryTile& tile, int warpgroup) {
  constexpr int kChunks = kHead / 8, kPanelChunks = kPanelColumns / 8;
  const int thread = threadIdx.x % kWarpgroupThreads, chunk = thread % kChunks;
#pragma unroll 4
  for (int query = thread / kChunks; query < kGroupQueries; query += kWarpgroupThreads / kChunks) {
    const Place place = tile.locate(a, warpgroup * kGroupQueries + query);
    char* const to =
        panels + chunk / kPanelChunks * kQueryPanelBytes + swizzled<kPanelRowBytes>(query, chunk % kPanelChunks);
    const size_t offset = 2 * (size_t(place.row) * a.queries.pitch + place.column + 8 * chunk);
    copy_async(to, a.queries.data, offset, place.row < 0 ? 0 : 2 * a.head_size - 16 * chunk);
  }
  commit_copies();
  await_copies<0>();
  fence_before_tma();
  await_named_barrier(kFirstWarpgroup + warpgroup, kWarpgroupThreads);
}

using Softmax = RunningSoftmax<kHead>;
using Scores = Floats<4>[kKeys / 8];
using Weights = Chunk[kKeys / 16];

DEVICE void start_scores(Scores& scores, const char* queries, const char* keys) {
  wgmma_fence(scores);
#pragma unroll
  for (int step = 0; step < kHead / 16; ++step) {
    const int panel = step / 4, slice = step % 4;
    wgmma(Half{}, scores, summed_along_rows(queries + panel * kQueryPanelBytes, slice),
          summed_along_rows(keys + panel * kKeyPanelBytes, slice), step > 0);
  }
  wgmma_commit();
}

DEVICE void start_sums(Softmax& softmax, Weights& weights, const char* values) {
  wgmma_fence(softmax.sums, weights);
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
    wgmma(Half{}, softmax.sums, weights[step], summed_down_columns(values, step, kKeyPanelBytes));
  }
  wgmma_commit();
}

DEVICE void round_weights(Weights& weights, const Scores& scores) {
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) weights[step] = as_operand(scores[2 * step], scores[2 * step + 1]);
}

// Takes a warpgroup's queries through at least one tile. `visible_in(tile)` says which of its keys they see.
template <typename VisibleIn>
DEVICE void attend(Softmax& softmax, const Attention& a, const char* queries, const Ring& keys, const Ring& values,
                   int tiles, VisibleIn visible_in) {
  Scores scores = {};
  Weights weights;
  keys.await(0);
  start_scores(scores, queries, keys.stage(0));
  wgmma_wait<0>(scores);
  keys.release(0);
  softmax.weigh(a, scores, visible_in(0));  // There are no sums to rescale yet.
  round_weights(weights, scores);
  values.await(0);
#pragma unroll 1
  for (int tile = 1; tile < tiles; ++tile) {
    const Visible visible = visible_in(tile);
    keys.await(tile);
    start_scores(scores, queries, keys.stage(tile));
    start_sums(softmax, weights, values.stage(tile - 1));
    wgmma_wait<1>(scores);
    keys.release(tile);
    const Floats<2> factors = softmax.weigh(a, scores, visible);
    pin_registers(scores);
    values.await(tile);  // Its loop also stops ptxas from moving the next wait ahead of the softmax.
    wgmma_wait<0>(softmax.sums, weights);
    values.release(tile - 1);
    softmax.rescale(factors);
    round_weights(weights, scores);
  }
  start_sums(softmax, weights, values.stage(tiles - 1));
  wgmma_wait<0>(softmax.sums, weights);
  values.release(tiles - 1);
}

// `Workspace::finishes` for the consumers alone, since the other warps have returned.
DEVICE bool consumers_finish(const Workspace& workspace, int job, int blocks) {
  __shared__ int is_last;
  __threadfence();
  await_named_barrier(kAllConsumers, kConsumerThreads);
  if (threadIdx.x == 0) is_last = workspace.count_block(job, blocks);
  __threadfence();
  await_named_barrier(kAllConsumers, kConsumerThreads);
  return is_last;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attend_wgmma(const __grid_constant__ Maps maps, Attention a, Pages pages, Sharing sharing, Mask mask) {
  await_previous_kernel();
  const Task& task = keep_in_shared_memory(find_prefill_task<kThreads>(a, pages, sharing));
  if (task.sequence < 0) return;
  const QueryTile& tile =
      keep_in_shared_memory(task.queries(a, pages, SequenceRows::of_any_step(a, pages, task.sequence)));
  const int begin = first_position_seen(a, mask, tile);
  const Span span = task.share(tile, begin / kBoxSlots * kBoxSlots, begin, tile.last_position(a) + 1);

  __shared__ RingBarriers barriers[2];
  char* const shared = aligned_shared_memory();
  const Ring keys = {shared, barriers[0]}, values = {shared + kStages * kTileBytes, barriers[1]};
  if (threadIdx.x < 2 * kStages) {
    const int working_warps = 4 * ceil_div(tile.live, kGroupQueries);
    barriers[threadIdx.x / kStages].filled[threadIdx.x % kStages].initialize();
    barriers[threadIdx.x / kStages].emptied[threadIdx.x % kStages].initialize(working_warps);
  }
  __syncthreads();

  // Each thread starts with 168 registers, and 40 + 2 * 232 is three times that.
  const int warpgroup = warpgroup_index();
  if (warpgroup == 2) {
    release_registers<40>();
    if (warp_index() % 4 == 0) fill_ring<false>(keys, maps, pages, span);
    if (warp_index() % 4 == 1) fill_ring<true>(values, maps, pages, span);
    return;
  }
  acquire_registers<232>();

  const int warp_query = 16 * warp_index();
  const Tiles tiles(span);
  Softmax softmax;
  if (warpgroup * kGroupQueries < tile.live && tiles.count > 0) {
    char* const queries = shared + 2 * kStages * kTileBytes + warpgroup * kGroupQueryBytes;
    copy_queries(queries, a, tile, warpgroup);
    const Sight sight(a, mask, tile, warp_query);
    attend(softmax, a, queries, keys, values, tiles.count,
           [&](int index) { return sight.visible(a, mask, tiles.first + index * kKeys); });
  }

  if (task.splits == 1) return softmax.store(a, tile, warp_query, 0);
  softmax.publish(task.parts(sharing, tile, task.split) + warp_query, tile.live - warp_query, 0);
  if (consumers_finish(sharing.workspace, task.counter(tile, sharing), task.splits)) {
    merge_splits<kConsumerThreads>(a, sharing, task, tile);
  }
}
