// What decode and prefill attention share: tiles of queries, keys and values in shared memory, and a running softmax on
// tensor cores. The query heads that read one KV head are rows of one tile, so keys and values are read once for all.
//
// The sums of a head of over 256 do not fit one warp's registers. So its columns are cut into slices, one for each of
// several neighbouring warps, which add up their shares of each score through shared memory.
#pragma once

#include "pages.cuh"
#include "tensor_core.cuh"

using Half = HALF;           // Of the cache.
constexpr int kHead = HEAD;  // The head size, padded with zeros to a multiple of 64.
constexpr int kKeys = KEYS;  // In a tile.
constexpr int kSlices = SLICES, kColumns = kHead / kSlices;
constexpr int kRowBytes = 2 * kHead, kTileBytes = kKeys * kRowBytes;
constexpr int kStageBytes = 2 * kTileBytes;  // Keys, then values. There are two stages.

DEVICE int slice_index() { return warp_index() % kSlices; }
DEVICE int team_index() { return warp_index() / kSlices; }  // A team is the warps that share the slices of a head.

struct Attention {
  Matrix queries, out, sinks;
  const int* positions;
  int group;  // Query heads for each KV head.
  int head_size, window;
  // A score is `scale` times q . k, or with a softcap `scale` times tanh(`cap_slope` * q . k). It is in powers of 2.
  float scale;
  float cap_slope;  // 0 with no softcap.
};

// Where a row of the query tile is in `queries` and in `out`. Its `row` is -1 if it is idle.
struct Place {
  int row, column;
};

// What a query's sums are multiplied by at the end. A sink is one more term of the total.
DEVICE float inverse_total(const Attention& a, Place place, float peak, float total) {
  if (a.sinks.data) total += fast_exp2(kLog2E * a.sinks.get(0, u32(place.column) / a.head_size) - peak * a.scale);
  return 1 / total;
}

template <int kRows, int kThreads, typename Locate>
DEVICE void load_queries(char* tile, const Attention& a, Locate locate) {
#pragma unroll 2
  for (int item = threadIdx.x; item < kRows * kHead / 8; item += kThreads) {
    const int row = item / (kHead / 8), chunk = item % (kHead / 8);
    const Place place = locate(row);
    const int left = place.row < 0 ? 0 : a.head_size - 8 * chunk;
    Floats<8> values = {};
    if (a.head_size % 8 == 0) {
      if (left > 0) values = a.queries.load<8>(place.row, place.column + 8 * chunk);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = i < left ? a.queries.get(place.row, place.column + 8 * chunk + i) : 0;
    }
    *reinterpret_cast<Chunk*>(tile + swizzled<kRowBytes>(row, chunk)) = to_halves<Half>(values);
  }
}

DEVICE void store_pair(const Attention& a, Place place, int column, float first, float second) {
  if (column >= a.head_size) return;
  if (a.head_size % 2 == 0) return a.out.store<2>(place.row, place.column + column, {first, second});
  a.out.set(place.row, place.column + column, first);
  if (column + 1 < a.head_size) a.out.set(place.row, place.column + column + 1, second);
}

// Positions `begin` to `end` of one KV head of one sequence.
struct Span {
  int sequence, kv_head, begin, end;
};

// Positions from `span.end` on arrive as zeros, since an unused slot may hold NaN.
template <int kThreads>
DEVICE void request_tile(char* stage, const Pages& pages, int head_size, const Span& span, int first) {
  constexpr int kKeysPerPass = kThreads / 8 < kKeys ? kThreads / 8 : kKeys, kPasses = kKeys / kKeysPerPass;
  constexpr int kThreadsPerKey = kThreads / kKeysPerPass, kChunks = kHead / 8;
  long long rows[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const u32 position = first + pass * kKeysPerPass + threadIdx.x / kThreadsPerKey;
    rows[pass] =
        position < span.end ? pages.row(span.sequence, position / pages.block_size, span.kv_head, position) : -1;
  }
#pragma unroll
  for (int i = 0; i < kPasses * ceil_div(kChunks, kThreadsPerKey); ++i) {
    const int pass = i % kPasses, chunk = i / kPasses * kThreadsPerKey + threadIdx.x % kThreadsPerKey;
    if (chunk >= kChunks) break;
    char* to = stage + swizzled<kRowBytes>(pass * kKeysPerPass + threadIdx.x / kThreadsPerKey, chunk);
    const size_t offset = 2 * rows[pass] * pages.keys.pitch + 16 * chunk;
    const int bytes = rows[pass] < 0 ? 0 : 2 * head_size - 16 * chunk;
    copy_async(to, pages.keys.data, offset, bytes);
    copy_async(to + kTileBytes, pages.values.data, offset, bytes);
  }
}

// Calls `visit(stage, first position)` for each tile of `span`, while the next one is on its way.
// `meanwhile` runs while the first one is, and what it stores in shared memory is visible to `visit`.
template <int kThreads, typename Meanwhile, typename Visit>
DEVICE void walk_tiles(char* stages, const Pages& pages, int head_size, const Span& span, Meanwhile meanwhile,
                       Visit visit) {
#pragma unroll 1
  for (int tile = 0, first = span.begin; first - kKeys < span.end; ++tile, first += kKeys) {
    if (first < span.end) request_tile<kThreads>(stages + tile % 2 * kStageBytes, pages, head_size, span, first);
    commit_copies();
    if (tile == 0) {
      meanwhile();
      continue;
    }
    await_copies<1>();
    __syncthreads();
    visit(stages + (tile - 1) % 2 * kStageBytes, first - kKeys);
    __syncthreads();
  }
}

// The set of a tile's first `count` keys, one bit each.
DEVICE u64 first_keys(int count) { return count >= 64 ? ~u64{0} : (u64{1} << max(count, 0)) - 1; }

// Gives each warp of a team the sum of their `scores`, with the same bits. All the block's threads must call it, and
// pass a barrier before they call it again.
template <int kThreads, int kResults>
DEVICE void add_slices(Floats<4> (&scores)[kResults]) {
  __shared__ Floats<4> shares[kResults][kThreads];
#pragma unroll
  for (int result = 0; result < kResults; ++result) shares[result][threadIdx.x] = scores[result];
  __syncthreads();
#pragma unroll
  for (int result = 0; result < kResults; ++result) {
    scores[result] = sum_of_warps(shares[result] + 32 * kSlices * team_index(), kSlices);
  }
}

// One warp's slice of softmax(q K^T) V for 16 queries, not yet divided by `totals`. A lane has queries g and g + 8.
template <int kThreads>
struct RunningSoftmax {
  Floats<4> sums[kColumns / 8] = {};
  float peaks[2] = {kLowest, kLowest};  // Finite, so that a query that has seen nothing makes no NaN.
  float totals[2] = {};                 // This lane's share. Four lanes make up a query.

  // Takes in `kCount` keys from `first_key` of the stage. If `hides_some`, each query sees only its `visible` set.
  template <int kCount>
  DEVICE void attend(const Attention& attention, const char* queries, int first_query, const char* stage, int first_key,
                     bool hides_some, const u64 (&visible)[2]) {
    Floats<4> scores[kCount / 8] = {};
    constexpr int kSteps = kColumns / 16;
    constexpr int kUnrolled = kColumns < 256 ? kSteps : kSteps / 4;  // The widest slices have no registers to spare.
    const int first_step = slice_index() * kSteps;
#pragma unroll kUnrolled
    for (int step = 0; step < kSteps; ++step) {
      const Chunk a = load_a<kRowBytes>(queries, first_query, first_step + step);
#pragma unroll
      for (int keys = 0; keys < kCount / 16; ++keys) {
        const Chunk b = load_b<kRowBytes>(stage, first_key + 16 * keys, first_step + step);
        multiply_add(Half{}, scores[2 * keys], a, b[0], b[1]);
        multiply_add(Half{}, scores[2 * keys + 1], a, b[2], b[3]);
      }
    }
    if constexpr (kSlices > 1) add_slices<kThreads>(scores);
    if (attention.cap_slope != 0) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) scores[i / 4][i % 4] = tanhf(attention.cap_slope * scores[i / 4][i % 4]);
    }
    if (hides_some) {
      const int lane_key = first_key + lane_index() % 4 * 2;
      const u64 own[2] = {visible[0] >> lane_key, visible[1] >> lane_key};
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const bool sees = own[i / 2 % 2] >> (i / 4 * 8 + i % 2) & 1;
        if (!sees) scores[i / 4][i % 4] = __uint_as_float(0xff800000);  // Minus infinity.
      }
    }
    exponentiate<0>(scores, attention.scale);
    exponentiate<1>(scores, attention.scale);
#pragma unroll
    for (int keys = 0; keys < kCount / 16; ++keys) {
      // Two results side by side have the layout of one A operand.
      const auto left = to_halves<Half>(scores[2 * keys]), right = to_halves<Half>(scores[2 * keys + 1]);
      const Chunk a = {left[0], left[1], right[0], right[1]};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const Chunk b = load_b_transposed<kRowBytes>(stage + kTileBytes, first_key + 16 * keys, first_step + step);
        multiply_add(Half{}, sums[2 * step], a, b[0], b[1]);
        multiply_add(Half{}, sums[2 * step + 1], a, b[2], b[3]);
      }
    }
  }

  // Turns one query's scores into weights, and moves what it has so far to the new peak.
  template <int kQuery, int kResults>
  DEVICE void exponentiate(Floats<4> (&scores)[kResults], float scale) {
    float peak = peaks[kQuery];
#pragma unroll
    for (int i = 0; i < 2 * kResults; ++i) peak = fmaxf(peak, scores[i / 2][2 * kQuery + i % 2]);
    peak = reduce_lanes<4>(peak, Largest{});
    const float shrink = fast_exp2((peaks[kQuery] - peak) * scale);
    peaks[kQuery] = peak;
    totals[kQuery] *= shrink;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) sums[i / 2][2 * kQuery + i % 2] *= shrink;
#pragma unroll
    for (int i = 0; i < 2 * kResults; ++i) {
      float& score = scores[i / 2][2 * kQuery + i % 2];
      score = fast_exp2((score - peak) * scale);
      totals[kQuery] += score;
    }
  }
};
