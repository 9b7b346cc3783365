// Shares a step's attention out as tasks. Each reads a KV head once for many of the query heads that use it.
#pragma once

#include "cache.h"

namespace tp {

// The positions that are summed together. Every result's bits depend on this number.
constexpr int kSegment = 256;
// The queries that share each key or value that is loaded, and those that share a segment while it is in the cache.
constexpr int kTileQueries = 6;
constexpr int kMostQueries = 8 * kTileQueries;

struct Attention {
  Cache cache;
  Batch batch;
  const float* queries;
  float* out;
  int heads;
  int window;
  float scale;
  float softcap;  // 0 for none.
  const float* sinks;
  const int32_t* mask;
  int mask_width;

  int group() const { return heads / cache.kv_heads; }

  // These count a sequence's rows from its first.
  int position(int sequence, int row) const { return batch.positions[batch.starts[sequence] + row]; }

  bool hides(int sequence, int row, int earlier) const {
    if (earlier >= std::min(row, mask_width)) return false;
    return mask[(int64_t{batch.starts[sequence]} + row) * mask_width + earlier] == 0;
  }

  // How many positions the row sees, before the window is applied.
  int seen(int sequence, int row) const {
    int count = position(sequence, row) + 1;
    for (int earlier = 0; earlier < std::min(row, mask_width); ++earlier) count -= hides(sequence, row, earlier);
    return std::max(count, 1);
  }
};

// Some queries of one sequence and KV head. A sequence's queries count through each row's group of heads.
struct QueryRun {
  int sequence, head;
  int first_query, queries;
  int first, end;  // The positions that any of them sees.

  // If each segment is a task, where their results start in the shared workspace: [segment][query]. Otherwise -1.
  int64_t partials = -1;

  bool is_split() const { return partials >= 0; }
  int first_segment() const { return first / kSegment; }
  int last_segment() const { return (end - 1) / kSegment; }
  int segments() const { return last_segment() - first_segment() + 1; }
  int64_t cost() const { return int64_t{queries} * (end - first); }
};

struct AttentionTask {
  int run;
  int first_segment, last_segment;
};

class AttentionPlan {
 public:
  std::vector<QueryRun> runs;
  std::vector<AttentionTask> tasks;
  int64_t partials = 0;

  // Reads what this step holds.
  void make(const Attention& attention, int threads);

 private:
  void find_runs(const Attention& attention, int most_queries);
  void find_tasks(int threads);
};

}  // namespace tp
