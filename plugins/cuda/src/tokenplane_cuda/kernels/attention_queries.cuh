// The queries of one thread block: where they are, and how they are loaded and their results stored.
//
// A sequence's queries for one KV head are numbered by row and then by head, and cut into tiles. So the query heads
// that read one KV head are in one tile, and keys and values are read once for all of them.
#pragma once

#include "async_copy.cuh"
#include "pages.cuh"

using Half = HALF;                               // Of the cache, or what an int8 one is widened to.
constexpr int kHead = HEAD;                      // The head size, padded with zeros to a multiple of 16.
constexpr int kQueries = QUERIES, kKeys = KEYS;  // In a tile.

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

// The live rows of one sequence.
struct SequenceRows {
  int first_row, count, first_position;

  static DEVICE SequenceRows of_decode(const Attention& a, int sequence) {
    const int position = a.positions[sequence];
    return {sequence, position >= 0, position};
  }

  static DEVICE SequenceRows of_any_step(const Attention& a, const Pages& pages, int sequence) {
    const int first_row = pages.starts[sequence], rows = pages.starts[sequence + 1] - first_row;
    if (rows == 0) return {};
    // Live rows come first. The search starts with the last row, since few sequences have any padding.
    int live = 0, most = rows;
#pragma unroll 1
    for (int tried = rows; live < most; tried = (live + most + 1) / 2) {
      if (a.positions[first_row + tried - 1] >= 0) {
        live = tried;
      } else {
        most = tried - 1;
      }
    }
    return {first_row, live, a.positions[first_row]};
  }
};

// Positions `begin` to `end` of one KV head of one sequence.
struct Span {
  int sequence, kv_head, begin, end;
};

struct QueryTile {
  SequenceRows rows;
  int kv_head, first_query;
  int live;  // Its queries from here on are idle.

  DEVICE int row_in_sequence(const Attention& a, int query) const { return u32(first_query + query) / a.group; }
  DEVICE int position(const Attention& a, int query) const { return rows.first_position + row_in_sequence(a, query); }
  DEVICE int last_position(const Attention& a) const { return position(a, live - 1); }

  DEVICE Place locate(const Attention& a, int query) const {
    const int head = kv_head * a.group + u32(first_query + query) % a.group;
    return {query < live ? rows.first_row + row_in_sequence(a, query) : -1, head * a.head_size};
  }
};

// `offset_of(query, chunk)` says where in shared memory 8 columns of a query go.
template <int kThreads, typename OffsetOf>
DEVICE void load_queries(char* to, const Attention& a, const QueryTile& tile, OffsetOf offset_of) {
#pragma unroll 2
  for (int item = threadIdx.x; item < kQueries * kHead / 8; item += kThreads) {
    const int query = item / (kHead / 8), chunk = item % (kHead / 8);
    const Place place = tile.locate(a, query);
    const int left = place.row < 0 ? 0 : a.head_size - 8 * chunk;
    Floats<8> values = {};
    if (a.head_size % 8 == 0) {
      if (left > 0) values = a.queries.load<8>(place.row, place.column + 8 * chunk);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = i < left ? a.queries.get(place.row, place.column + 8 * chunk + i) : 0;
    }
    *reinterpret_cast<Chunk*>(to + offset_of(query, chunk)) = to_halves<Half>(values);
  }
}

DEVICE void store_pair(const Attention& a, Place place, int column, float first, float second) {
  if (column >= a.head_size) return;
  if (a.head_size % 2 == 0) return a.out.store<2>(place.row, place.column + column, {first, second});
  a.out.set(place.row, place.column + column, first);
  if (column + 1 < a.head_size) a.out.set(place.row, place.column + column + 1, second);
}
