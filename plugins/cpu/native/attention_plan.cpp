#include "attention_plan.h"

#include "partial.h"

namespace tp {
namespace {

// No task should hold more than this fraction of a thread's share, or the others would wait for it.
constexpr int kTasksPerThread = 8;
constexpr size_t kPartialBytes = 32 << 20;

}  // namespace

// Long runs of queries read the cache least often. They are shortened only if some threads would have no task, or if
// splitting them by segment would take too much memory.
void AttentionPlan::make(const Attention& attention, int threads) {
  for (int most_queries = kMostQueries; most_queries >= kTileQueries; most_queries /= 2) {
    find_runs(attention, most_queries);
    find_tasks(threads);
    const bool fits = partials * Partial::bytes(attention.cache.head_size) <= kPartialBytes;
    if (fits && tasks.size() >= size_t(threads)) return;
    if (std::all_of(runs.begin(), runs.end(), [](const QueryRun& run) { return run.queries <= kTileQueries; })) return;
  }
}

void AttentionPlan::find_runs(const Attention& a, int most_queries) {
  runs.clear();
  const int group = a.group();
  for (int sequence = 0; sequence < a.batch.sequences; ++sequence) {
    const int queries = a.batch.live_rows(sequence) * group;
    const size_t start = runs.size();
    for (int first = 0; first < queries; first += most_queries) {
      QueryRun run{sequence, 0, first, std::min(most_queries, queries - first), INT32_MAX, 0};
      for (int row = first / group; row * group < first + run.queries; ++row) {
        const int end = a.seen(sequence, row);
        run.first = std::min(run.first, std::max(0, end - a.window));
        run.end = std::max(run.end, end);
      }
      runs.push_back(run);
    }
    const size_t stop = runs.size();
    for (int head = 1; head < a.cache.kv_heads; ++head) {
      for (size_t i = start; i < stop; ++i) {
        runs.push_back(runs[i]);
        runs.back().head = head;
      }
    }
  }
}

// A run of a few queries, as in decode, is always split by segment, since its partial results are small.
void AttentionPlan::find_tasks(int threads) {
  int64_t total_cost = 0;
  for (const QueryRun& run : runs) total_cost += run.cost();
  const int64_t most_cost = total_cost / kTasksPerThread / threads;
  tasks.clear();
  partials = 0;
  for (int index = 0; index < int(runs.size()); ++index) {
    QueryRun& run = runs[index];
    const bool is_worth_splitting = run.queries <= kTileQueries || run.cost() > most_cost;
    if (threads == 1 || run.segments() == 1 || !is_worth_splitting) {
      tasks.push_back({index, run.first_segment(), run.last_segment()});
      continue;
    }
    run.partials = partials;
    partials += int64_t{run.segments()} * run.queries;
    // The two halves of the run take turns, so that each of the prefetcher's streams goes on through one of them.
    const int half = ceil_div(run.segments(), 2);
    for (int turn = 0; turn < run.segments(); ++turn) {
      const int segment = run.first_segment() + turn % 2 * half + turn / 2;
      tasks.push_back({index, segment, segment});
    }
  }
}

}  // namespace tp
