// What the kernels for a step of any layout share: how a block finds its task, and which keys each query sees.
#pragma once

#include "attention_splits.cuh"

struct Mask {
  const int* data;  // Null if there is none.
  int columns;      // 0 if there is none.

  DEVICE bool shows(int row, int column) const { return data[size_t(row) * columns + column] != 0; }

  // The keys of a tile that it hides from a row, of those that this lane holds. Columns count from the step's start.
  DEVICE LaneKeys hidden(int row, int tile_column, int own_column) const {
    LaneKeys keys = 0;
#pragma unroll 1
    for (int bit = 0; bit < kKeys / 4; ++bit) {
      const int column = tile_column + key_of_bit(bit);
      if (column >= 0 && column < min(columns, own_column) && !shows(row, column)) keys |= 1u << bit;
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

template <int kThreads>
DEVICE Task find_prefill_task(const Attention& a, const Pages& pages, const Sharing& sharing) {
  const auto rows_of = [&](int sequence) { return SequenceRows::of_any_step(a, pages, sequence); };
  return Schedule<kThreads, decltype(rows_of)>{a, pages, sharing, rows_of}.find_task([&](int index) {
    // Numbered so, each sequence has enough tiles and no table of them is needed. The last, which see most, start
    // first.
    const auto first_tile = [&](int sequence) { return pages.starts[sequence] * a.group / kQueries + sequence; };
    const int tile = gridDim.x / pages.kv_heads - sharing.spare_blocks - 1 - index;
    const int sequence = pages.find_sequence([&](int s) { return first_tile(s) <= tile; });
    return whole_job(sequence, tile - first_tile(sequence));
  });
}

// No query of the tile sees an earlier one. With a mask, any row's window may reach as far back as the first row's.
DEVICE int first_position_seen(const Attention& a, const Mask& mask, const QueryTile& tile) {
  return max(0, (mask.data ? tile.rows.first_position : tile.position(a, 0)) - (a.window - 1));
}

// Which keys this lane's two queries see.
struct Sight {
  int step_start, earliest, latest;  // The positions of the sequence's first row, and of the tile's first and last.
  int rows[2], positions[2], oldest[2];

  DEVICE Sight(const Attention& a, const Mask& mask, const QueryTile& tile, int warp_query)
      : step_start(tile.rows.first_position), earliest(tile.position(a, 0)), latest(tile.last_position(a)) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int query = warp_query + lane_index() / 4 + 8 * which;
      rows[which] = tile.locate(a, query).row;
      positions[which] = rows[which] < 0 ? -1 : tile.position(a, query);
      oldest[which] = mask.window_start(rows[which], positions[which], step_start, a.window);
    }
  }

  // In the tile of keys from position `first`.
  DEVICE Visible visible(const Attention& a, const Mask& mask, int first) const {
    const int last = first + kKeys - 1;
    Visible visible = {last <= earliest && latest - first < a.window && !(mask.data && last >= step_start)};
    if (visible.is_all) return visible;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      visible.keys[which] = first_keys(positions[which] + 1 - first) & ~first_keys(oldest[which] - first);
      if (mask.data)
        visible.keys[which] &= ~mask.hidden(rows[which], first - step_start, positions[which] - step_start);
    }
    return visible;
  }
};
