// PackedAttention, with mma.sync. A block takes QUERIES queries of one sequence and KV head, and each team 16 of them.
//
// The grid has enough blocks for any packing, and each finds its queries in `starts`. So one graph serves every step.
// Tiles are counted from a sequence's first row, and no block reads a row of another sequence.
#include "attention.cuh"

constexpr int kThreads = 32 * kQueries / 16 * kSlices;
static_assert(kSlices == 1 || kQueries == 16, "an idle team would miss the barrier of the slices");

struct Packing {
  Matrix keys, values;  // Their dtype is `Half`, and they have one pitch.
  const int* starts;
  int sequences;
  int is_causal;
};

// This block's queries. An idle block has no live ones.
DEVICE QueryTile find_queries(const Attention& a, const Packing& packing) {
  // Numbered so, each sequence has enough tiles and no table of them is needed.
  const auto first_tile = [&](int sequence) { return packing.starts[sequence] * a.group / kQueries + sequence; };
  const int tile = gridDim.x - 1 - blockIdx.x;  // The last tiles of a causal sequence see most, so they start first.
  const int sequence = find_last(packing.sequences + 1, [&](int s) { return first_tile(s) <= tile; });
  if (sequence == packing.sequences || tile < first_tile(sequence)) return {};
  const int first_row = packing.starts[sequence], rows = packing.starts[sequence + 1] - first_row;
  const int own_tile = tile - first_tile(sequence);
  if (own_tile >= ceil_div(rows * a.group, kQueries)) return {};
  const int first_query = own_tile * kQueries;
  return {{first_row, rows, 0}, int(blockIdx.y), first_query, min(kQueries, rows * a.group - first_query)};
}

// Stores up to 8 elements as one chunk, with zeros after the first `count`.
DEVICE void copy_unaligned(char* to, const Matrix& from, size_t element, int count) {
  const u16* elements = static_cast<const u16*>(from.data) + element;
  Chunk pairs = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i < count) pairs[i / 2] |= u32(elements[i]) << i % 2 * 16;
  }
  *reinterpret_cast<Chunk*>(to) = pairs;
}

// Brings the keys and values from position `first` of the queries' sequence. Those from `end` on arrive as zeros, since
// the rows after a sequence may hold NaN. So do the columns past the head's.
template <bool kIsAligned>
DEVICE void request_rows(char* stage, const Packing& packing, int head_size, const QueryTile& tile, int first,
                         int end) {
  constexpr int kChunks = kHead / 8, kPasses = kKeys * kChunks / kThreads;
  static_assert(kKeys * kChunks % kThreads == 0);
  constexpr int kUnrolled = kIsAligned && kHead <= 128 ? kPasses : 1;  // Wider heads have no registers to spare.
#pragma unroll kUnrolled
  for (int pass = 0; pass < kPasses; ++pass) {
    const u32 item = pass * kThreads + threadIdx.x;
    const int key = item / kChunks, chunk = item % kChunks;
    const size_t row = tile.rows.first_row + first + key;
    const size_t element = row * packing.keys.pitch + tile.kv_head * head_size + 8 * chunk;
    const int count = first + key < end ? head_size - 8 * chunk : 0;
    char* const to = stage + offset_in_tile(key, chunk);
    if constexpr (kIsAligned) {
      copy_async(to, packing.keys.data, 2 * element, 2 * count);
      copy_async(to + kTileBytes, packing.values.data, 2 * element, 2 * count);
    } else {
      copy_unaligned(to, packing.keys, element, count);
      copy_unaligned(to + kTileBytes, packing.values, element, count);
    }
  }
}

// Which keys of the tile from position `first` this lane's two queries see.
DEVICE Visible visible_rows(const Attention& a, const Packing& packing, const QueryTile& tile, int warp_query,
                            int first) {
  const auto seen_by = [&](int query) { return packing.is_causal ? tile.position(a, query) + 1 : tile.rows.count; };
  Visible visible = {first + kKeys <= seen_by(warp_query)};
  if (visible.is_all) return visible;
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    visible.keys[which] = first_keys(seen_by(warp_query + lane_index() / 4 + 8 * which) - first);
  }
  return visible;
}

extern "C" __global__ void __launch_bounds__(kThreads, 256 / kThreads) attend_packed(Attention a, Packing packing) {
  await_previous_kernel();
  const QueryTile tile = find_queries(a, packing);
  if (tile.live == 0) return;
  const int warp_query = 16 * team_index();
  const Span span = {0, tile.kv_head, 0, packing.is_causal ? tile.last_position(a) + 1 : tile.rows.count};

  char* const stages = aligned_shared_memory();
  char* const queries = stages + 2 * kStageBytes;
  RunningSoftmax<kColumns> softmax;
  pipeline_tiles(
      stages, span,
      [&](char* stage, int first) {
        if (a.head_size % 8 == 0) {  // cp.async needs each head to start at a multiple of 16 bytes.
          request_rows<true>(stage, packing, a.head_size, tile, first, span.end);
        } else {
          request_rows<false>(stage, packing, a.head_size, tile, first, span.end);
        }
      },
      [&] { load_queries<kThreads>(queries, a, tile, offset_in_tile); },
      [&](const char* stage, int first) {
        if (warp_query >= tile.live) return;
        const Visible visible = visible_rows(a, packing, tile, warp_query, first);
        attend<kThreads, kKeys>(softmax, a, queries, warp_query, stage, 0, visible);
      });
  softmax.store(a, tile, warp_query, slice_index() * kColumns);
}
