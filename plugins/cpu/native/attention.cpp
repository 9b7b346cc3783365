// Runs the tasks of a step's attention, and merges the results of their segments.
//
// Under a mask, what a row sees of this step is taken as consecutive positions. So a node of a tree gets the bits that
// it would get as the end of a chain.
#include "segment.h"

namespace tp {
namespace {

// The thread that computes a run's last segment merges the run, which saves a barrier. If it has more partial results
// than this, the others would wait too long: a second phase then merges each query as a task.
constexpr int kMostPartialsInPassing = 256;

// Where a run's query starts, in the queries and in the output.
int64_t offset(const Attention& a, const QueryRun& run, int index) {
  const int query = run.first_query + index;
  const int64_t row = a.batch.starts[run.sequence] + query / a.group();
  return (row * a.heads + run.head * a.group() + query % a.group()) * a.cache.head_size;
}

Query query_of(const Attention& a, const QueryRun& run, int index) {
  const int end = a.seen(run.sequence, (run.first_query + index) / a.group());
  return {a.queries + offset(a, run, index), std::max(0, end - a.window), end};
}

void finish(const Attention& a, const QueryRun& run, int index, Partial& partial) {
  const int head = run.head * a.group() + (run.first_query + index) % a.group();
  partial.finish(a.out + offset(a, run, index), a.cache.head_size, a.sinks ? a.sinks + head : nullptr);
}

// Finishes the queries from `first` to `end` of a run that was split by segment.
void merge(const Attention& a, const QueryRun& run, int first, int end, char* partials) {
  const int size = a.cache.head_size;
  const auto partial = [&](int64_t segment, int q) {
    return Partial::at(partials, run.partials + segment * run.queries + q, size);
  };
  for (int later = 1; later < run.segments(); ++later) {
    for (int q = first; q < end; ++q) partial(0, q)->merge(*partial(later, q), size);
  }
  for (int q = first; q < end; ++q) finish(a, run, q, *partial(0, q));
}

bool merges_in_passing(const QueryRun& run) { return int64_t{run.segments()} * run.queries <= kMostPartialsInPassing; }

template <class T>
class PagedAttention final : public Operation {
 public:
  PagedAttention(Pool& pool, Attention attention) : pool_(pool), a_(attention) {
    const size_t bytes = 2 * run_bytes() + Segment<T>::spare_bytes(a_.cache.head_size);
    for (int thread = 0; thread < pool.threads(); ++thread) pool.own(thread).reserve(bytes);
  }

  void execute(Pool&) override {
    plan_.make(a_, pool_.threads());
    pool_.shared().reserve(plan_.partials * Partial::bytes(a_.cache.head_size));
    if (plan_.partials && unfinished_.size() < plan_.runs.size()) unfinished_ = std::vector<Count>(plan_.runs.size());
    late_merges_.clear();
    for (size_t index = 0; index < plan_.runs.size(); ++index) {
      const QueryRun& run = plan_.runs[index];
      if (!run.is_split()) continue;
      unfinished_[index].store(run.segments(), std::memory_order_relaxed);
      if (merges_in_passing(run)) continue;
      for (int q = 0; q < run.queries; ++q) late_merges_.push_back({&run, q});
    }
    pool_.for_each(plan_.tasks.size(), [this](int task, int thread) { run_task(task, thread); });
    pool_.for_each(late_merges_.size(), [this](int task) {
      const auto [run, query] = late_merges_[task];
      merge(a_, *run, query, query + 1, pool_.shared().template as<char>());
    });
  }

 private:
  struct alignas(64) Count : std::atomic<int> {};

  struct LateMerge {
    const QueryRun* run;
    int query;
  };

  // A segment of a task.
  struct Place {
    size_t task;
    int segment;
  };

  // Room for one partial result of each query of a run.
  size_t run_bytes() const { return kMostQueries * Partial::bytes(a_.cache.head_size); }

  Context<T> context_of(const QueryRun& run) const { return {a_.cache, a_.batch.pages(run.sequence), run.head}; }

  void run_task(size_t index, int thread) {
    const AttentionTask& task = plan_.tasks[index];
    const QueryRun& run = plan_.runs[task.run];
    const int size = a_.cache.head_size;
    Query queries[kMostQueries];
    for (int q = 0; q < run.queries; ++q) queries[q] = query_of(a_, run, q);
    char *merged = pool_.own(thread).as<char>(), *latest = merged + run_bytes();
    T* spare = reinterpret_cast<T*>(latest + run_bytes());
    if (run.is_split()) {
      char* partials = pool_.shared().as<char>();
      const int64_t first = run.partials + int64_t{task.first_segment - run.first_segment()} * run.queries;
      attend({index, task.first_segment}, queries, spare, partials + first * Partial::bytes(size));
      if (!merges_in_passing(run) || unfinished_[task.run].fetch_sub(1, std::memory_order_acq_rel) > 1) return;
      merge(a_, run, 0, run.queries, partials);
      return;
    }
    attend({index, task.first_segment}, queries, spare, merged);
    for (int segment = task.first_segment + 1; segment <= task.last_segment; ++segment) {
      attend({index, segment}, queries, spare, latest);
      for (int q = 0; q < run.queries; ++q) Partial::at(merged, q, size)->merge(*Partial::at(latest, q, size), size);
    }
    for (int q = 0; q < run.queries; ++q) finish(a_, run, q, *Partial::at(merged, q, size));
  }

  // Moves to the segment that the same thread most likely computes next, if there is one.
  bool advance(Place& place) const {
    if (place.segment++ < plan_.tasks[place.task].last_segment) return true;
    if (++place.task == plan_.tasks.size()) return false;
    place.segment = plan_.tasks[place.task].first_segment;
    return true;
  }

  // Fetches the second half of the next segment, and the first half of the one after it.
  Prefetcher look_ahead(Place place, Prefetcher::Tiles* tiles) const {
    if (!a_.cache.has_whole_tiles()) return {};
    int counts[Prefetcher::kRuns] = {};
    for (int ahead = 0; ahead < Prefetcher::kRuns && advance(place); ++ahead) {
      const QueryRun& run = plan_.runs[plan_.tasks[place.task].run];
      const int start = place.segment * kSegment;
      const int first = std::max(start, run.first), end = start + std::min(kSegment, run.end - start);
      const int middle = (first + (end - first) / 2) / kTilePositions * kTilePositions;
      int count = 0;
      const auto add = [&](const CacheTile<T>& tile, int) { tiles[count++].of[ahead] = uintptr_t(tile.keys); };
      context_of(run).for_each_tile(ahead == 0 ? middle : first, ahead == 0 ? end : middle, add);
      counts[ahead] = count;
    }
    // The shorter run is filled up from the longer one.
    for (int i = counts[0]; i < counts[1]; ++i) tiles[i].of[0] = tiles[i].of[1];
    for (int i = counts[1]; i < counts[0]; ++i) tiles[i].of[1] = tiles[i].of[0];
    const int64_t tile_bytes = sizeof(T) * CacheTile<T>::size(kTilePositions, a_.cache.head_size);
    return {tiles, std::max(counts[0], counts[1]), tile_bytes, uintptr_t(a_.cache.values) - uintptr_t(a_.cache.keys)};
  }

  void attend(Place place, const Query* queries, T* spare, char* out) const {
    const QueryRun& run = plan_.runs[plan_.tasks[place.task].run];
    const Context<T> context = context_of(run);
    Prefetcher::Tiles upcoming[Segment<T>::kTiles];
    Prefetcher prefetcher = look_ahead(place, upcoming);
    const int step_start = a_.position(run.sequence, 0);
    if (!a_.mask || (place.segment + 1) * kSegment <= step_start) {
      const Segment<T> segment(context, place.segment, run.first, run.end, spare);
      return attend_tiles(segment, queries, run.queries, out, prefetcher);
    }
    // The segment holds rows of this step, and each row sees its own choice of them.
    for (int q = 0, count; q < run.queries; q += count) {
      const int row = (run.first_query + q) / a_.group(), end = queries[q].end;
      count = std::min((row + 1) * a_.group() - run.first_query, run.queries) - q;
      Segment<T> segment(context, place.segment, run.first, run.end, spare);
      for (int earlier = 0, position = step_start; earlier <= row && position < end; ++earlier) {
        if (a_.hides(run.sequence, row, earlier)) continue;
        const int source = a_.position(run.sequence, earlier);
        if (position != source && position >= run.first && position / kSegment == place.segment) {
          segment.redirect(context, position, source);
        }
        ++position;
      }
      attend_tiles(segment, queries + q, count, out + q * Partial::bytes(a_.cache.head_size), prefetcher);
    }
  }

  void attend_tiles(const Segment<T>& segment, const Query* queries, int total, char* out,
                    Prefetcher& prefetcher) const {
    const EvenSplit tiles(total, kTileQueries);
    for (int tile = 0; tile < tiles.runs(); ++tile) {
      const int first = tiles.start(tile);
      with_constant<kTileQueries>(tiles.length(tile), [&](auto count) {
        char* partials = out + first * Partial::bytes(a_.cache.head_size);
        segment.template attend<decltype(count)::value>(queries + first, a_.scale, a_.softcap, partials, prefetcher);
      });
    }
  }

  Pool& pool_;
  Attention a_;
  AttentionPlan plan_;
  std::vector<Count> unfinished_;  // For each run that is split: its segments.
  std::vector<LateMerge> late_merges_;
};

}  // namespace

TP_EXPORT int tp_add_attention(Program* program, const Cache* cache, const Batch* batch, int heads, int window,
                               float scale, float softcap, const float* sinks, const float* queries, float* out,
                               const int32_t* mask, int mask_width) {
  const Attention attention{*cache, *batch, queries, out, heads, window, scale, softcap, sinks, mask, mask_width};
  return guarded([&] {
    with_cache_type(cache->dtype,
                    [&](auto type) { program->add<PagedAttention<decltype(type)>>(program->pool, attention); });
  });
}

}  // namespace tp
