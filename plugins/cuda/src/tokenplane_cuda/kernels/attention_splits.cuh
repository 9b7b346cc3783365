// Which thread block takes which queries and positions, and how the results of a split are merged.
//
// A job is one tile of queries of one KV head. Every job has a home block, and before those the grid has spare blocks.
// A sequence is long if one of its jobs is more than a fair share of the step's work. The jobs of long sequences are
// split by position among the spare blocks, which start first, and their home blocks return at once.
//
// Each block works this out for itself from the step's lengths. So one graph serves every step, no block waits for
// another, and the same lengths always give the same sums. Every KV head is shared out alike, so all counts are for
// one.
#pragma once

#include "attention_softmax.cuh"

// The grid is [spare blocks and then home blocks, KV heads], with the KV heads the fastest.
struct Sharing {
  Workspace workspace;
  int wanted_blocks;  // So many fill the card.
  int spare_blocks;   // Enough for any lengths. Rounding each job's splits up takes under twice `wanted_blocks`.
  int parts;          // The workspace has room for so many.
};

// The work of one sequence.
struct Load {
  int queries, key_tiles;

  static DEVICE Load of(const Attention& a, const SequenceRows& rows) {
    if (rows.count == 0) return {};
    const int oldest = max(0, rows.first_position - (a.window - 1));
    return {rows.count * a.group, ceil_div(rows.first_position + rows.count - oldest, kKeys)};
  }

  DEVICE int jobs() const { return ceil_div(queries, kQueries); }
  DEVICE u64 tiles() const { return u64(jobs()) * key_tiles; }

  // A prefill of many rows fills the card as it is. Its work must not make a decoding row's look small, either.
  DEVICE bool has_few_rows(const Sharing& sharing) const { return 2 * jobs() <= sharing.wanted_blocks; }

  // With more, merging would cost more than it saves. A query's part has as many bytes as a key and its value, and one
  // block reads all of a job's parts.
  DEVICE int most_splits() const {
    const int in_job = max(1, min(queries, kQueries)), fewest_tiles = max(2, 8 * in_job / kKeys);
    return min(key_tiles / fewest_tiles, 1024 / max(16, in_job));
  }

  DEVICE bool may_be_long(const Sharing& sharing) const { return has_few_rows(sharing) && most_splits() > 1; }

  DEVICE bool is_long(const Sharing& sharing, u64 tiles_of_step) const {
    return u64(key_tiles) * sharing.wanted_blocks > tiles_of_step && may_be_long(sharing);
  }
};

// What one block does: a whole job, or one split of it.
struct Task {
  int sequence;  // -1 if there is nothing to do.
  int query_tile;
  int split, splits;
  int first_block, first_part;  // Of the sequence, among the spare blocks and in the workspace.

  DEVICE QueryTile queries(const Attention& a, const Pages& pages, const SequenceRows& rows) const {
    const int first_query = query_tile * kQueries;
    return {rows, int(blockIdx.x % pages.kv_heads), first_query, min(kQueries, rows.count * a.group - first_query)};
  }

  // Its share of the job's positions, whose tiles count from `origin`. It may be empty.
  DEVICE Span share(const QueryTile& tile, int origin, int begin, int end) const {
    const u32 tiles = ceil_div(end - origin, kKeys), each = tiles / splits, left_over = tiles % splits;
    const auto start_of = [&](u32 index) { return origin + int(index * each + min(index, left_over)) * kKeys; };
    return {sequence, tile.kv_head, max(begin, start_of(split)), min(end, start_of(split + 1))};
  }

  // Where the parts of one of the job's splits are, one for each live query.
  DEVICE Part* parts(const Sharing& sharing, const QueryTile& tile, int of_split) const {
    const int of_job = tile.kv_head * sharing.parts + first_part + tile.first_query * splits;
    return static_cast<Part*>(sharing.workspace.parts) + of_job + of_split * tile.live;
  }

  DEVICE int counter(const QueryTile& tile, const Sharing& sharing) const {
    return tile.kv_head * sharing.spare_blocks + first_block + query_tile;
  }
};

DEVICE Task whole_job(int sequence, int query_tile) { return {sequence, query_tile, 0, 1}; }
DEVICE Task no_task() { return {-1}; }

// Shares out a step. `rows_of(sequence)` gives a sequence's rows. All the block's threads must call each function.
template <int kThreads, typename RowsOf>
struct Schedule {
  const Attention& a;
  const Pages& pages;
  const Sharing& sharing;
  RowsOf rows_of;

  // `job_at(index)` gives the task of a home block.
  template <typename JobAt>
  DEVICE Task find_task(JobAt job_at) const {
    const int index = blockIdx.x / pages.kv_heads;
    if (index < sharing.spare_blocks) return task_of_spare_block(index);
    const Task task = job_at(index - sharing.spare_blocks);
    const Load load = load_of(task.sequence);
    if (task.query_tile < 0 || task.query_tile >= load.jobs()) return no_task();
    return load.may_be_long(sharing) && load.is_long(sharing, tiles_of_step()) ? no_task() : task;
  }

 private:
  DEVICE Load load_of(int sequence) const { return Load::of(a, rows_of(sequence)); }

  // The threads take the sequences in turn.
  template <typename Visit>
  DEVICE void for_own_sequences(Visit visit) const {
#pragma unroll 1
    for (int sequence = threadIdx.x; sequence < pages.sequences; sequence += kThreads)
      visit(sequence, load_of(sequence));
  }

  template <typename Visit>
  DEVICE void for_own_long_sequences(u64 tiles_of_step, Visit visit) const {
    for_own_sequences([&](int sequence, const Load& load) {
      if (load.is_long(sharing, tiles_of_step)) visit(sequence, load);
    });
  }

  DEVICE u64 tiles_of_step() const {
    u64 tiles = 0;
    for_own_sequences([&](int, const Load& load) { tiles += load.has_few_rows(sharing) ? load.tiles() : 0; });
    return scan_block<kThreads>(tiles).total;
  }

  DEVICE Task task_of_spare_block(int index) const {
    if (pages.sequences == 1) return task_in_lone_sequence(index);
    const u64 of_step = tiles_of_step();
    u64 tiles = 0, weighted_tiles = 0;
    for_own_long_sequences(of_step, [&](int, const Load& load) {
      tiles += load.tiles();
      weighted_tiles += u64(load.queries) * load.key_tiles;
    });
    tiles = scan_block<kThreads>(tiles).total;
    if (tiles == 0) return no_task();
    weighted_tiles = scan_block<kThreads>(weighted_tiles).total;

    // Each long sequence takes a run of the spare blocks, and one of the parts. One scan places both.
    const auto needs = [&](const Load& load, int splits) {
      return u64(splits > 1 ? load.queries * splits : 0) << 32 | load.jobs() * splits;
    };
    u64 own_needs = 0;
    for_own_long_sequences(
        of_step, [&](int, const Load& load) { own_needs += needs(load, splits_of(load, tiles, weighted_tiles)); });
    const Scan placed = scan_block<kThreads>(own_needs);
    if (index >= int(placed.total)) return no_task();

    __shared__ Task found;
    u64 taken = placed.before;
    if (index >= int(taken) && index < int(taken + own_needs)) {
      for_own_long_sequences(of_step, [&](int sequence, const Load& load) {
        const int splits = splits_of(load, tiles, weighted_tiles), jobs = load.jobs(), in_sequence = index - int(taken);
        if (in_sequence >= 0 && in_sequence < jobs * splits) {
          found = {sequence, in_sequence % jobs, in_sequence / jobs, splits, int(taken), int(taken >> 32)};
        }
        taken += needs(load, splits);
      });
    }
    __syncthreads();
    return found;
  }

  // The same with no sums over the block, which would delay the step that is most sensitive to it.
  DEVICE Task task_in_lone_sequence(int index) const {
    const Load load = load_of(0);
    if (!load.may_be_long(sharing)) return no_task();
    const int jobs = load.jobs();
    const int splits = limited(load, ceil_div(sharing.wanted_blocks, jobs), sharing.parts / load.queries);
    return index < jobs * splits ? Task{0, index % jobs, index / jobs, splits} : no_task();
  }

  // Long sequences share the blocks and the workspace in proportion to their work. Over all of them, `tiles` is the sum
  // of jobs times key tiles, and `weighted_tiles` that of queries times key tiles.
  DEVICE int splits_of(const Load& load, u64 tiles, u64 weighted_tiles) const {
    const u64 key_tiles = load.key_tiles;
    return limited(load, (key_tiles * sharing.wanted_blocks + tiles - 1) / tiles,
                   key_tiles * sharing.parts / weighted_tiles);
  }

  static DEVICE int limited(const Load& load, int by_blocks, int by_workspace) {
    return max(1, min(load.most_splits(), min(by_blocks, by_workspace)));
  }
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

// Merges a job's splits, in their order, and writes its results. It is for the last of the job's blocks to finish.
template <int kThreads>
DEVICE void merge_splits(const Attention& a, const Sharing& sharing, const Task& task, const QueryTile& tile) {
  const Part* const parts = task.parts(sharing, tile, 0);
  for (int item = threadIdx.x; item < tile.live * kHead / 4; item += kThreads) {
    const int query = item / (kHead / 4), quad = item % (kHead / 4);
    Merged merged;
#pragma unroll 8
    for (int split = 0; split < task.splits; ++split) {
      const Part& part = parts[split * tile.live + query];
      merged.add(load_from_l2(part.sums[quad]), load_from_l2(part.peak_and_total), a.scale);
    }
    merged.store(a, tile.locate(a, query), quad);
  }
}
