// Shares a step's attention out as tasks. Each reads a KV head once for all the query heads that use it.
//
// Under a mask, what a row sees of this step is taken as consecutive positions. So a node of a tree gets the bits that
// it would get as the end of a chain.
#include "segment.h"

namespace tp {
namespace {

constexpr int kTaskQueries = 8 * kTileQueries;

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
struct Task {
  int sequence, head;
  int first_query, queries;
  int first, end;    // The positions that any of them sees.
  int segment;       // The one segment to compute, or -1 for all.
  int64_t partials;  // Where that one segment's results go in the shared workspace.

  int first_segment() const { return first / kSegment; }
  int last_segment() const { return (end - 1) / kSegment; }
};

// Where a task's query starts, in the queries and in the output.
int64_t offset(const Attention& a, const Task& task, int index) {
  const int query = task.first_query + index;
  const int64_t row = a.batch.starts[task.sequence] + query / a.group();
  return (row * a.heads + task.head * a.group() + query % a.group()) * a.cache.head_size;
}

Query query_of(const Attention& a, const Task& task, int index) {
  const int end = a.seen(task.sequence, (task.first_query + index) / a.group());
  return {a.queries + offset(a, task, index), std::max(0, end - a.window), end};
}

void finish(const Attention& a, const Task& task, int index, Partial& partial) {
  const int head = task.head * a.group() + (task.first_query + index) % a.group();
  partial.finish(a.out + offset(a, task, index), a.cache.head_size, a.sinks ? a.sinks + head : nullptr);
}

// Finishes the tasks that were split by segment.
class MergePhase final : public Phase {
 public:
  MergePhase(Pool& pool, Attention attention) : pool_(pool), a_(attention) {}

  std::vector<Task> split;

  int plan() override { return !split.empty(); }

  void run(int, int) noexcept override {
    const int size = a_.cache.head_size;
    char* partials = pool_.shared().as<char>();
    for (const Task& task : split) {
      for (int q = 0; q < task.queries; ++q) {
        Partial* merged = Partial::at(partials, task.partials + q, size);
        for (int64_t later = 1; later <= task.last_segment() - task.first_segment(); ++later) {
          merged->merge(*Partial::at(partials, task.partials + later * task.queries + q, size), size);
        }
        finish(a_, task, q, *merged);
      }
    }
  }

 private:
  Pool& pool_;
  Attention a_;
};

template <class T>
class AttentionPhase final : public Phase {
 public:
  AttentionPhase(Pool& pool, Attention attention) : pool_(pool), a_(attention) {
    const size_t spare = sizeof(T) * kSegment * a_.cache.head_size;
    for (int thread = 0; thread < pool.threads(); ++thread) pool.own(thread).reserve(partial_bytes() + spare);
  }

  MergePhase* merge = nullptr;

  int plan() override {
    tasks_.clear();
    merge->split.clear();
    for (int sequence = 0; sequence < a_.batch.sequences; ++sequence) {
      const int queries = a_.batch.live_rows(sequence) * a_.group();
      for (int head = 0; head < a_.cache.kv_heads; ++head) {
        for (int first = 0; first < queries; first += kTaskQueries) {
          tasks_.push_back(make_task(sequence, head, first, std::min(kTaskQueries, queries - first)));
        }
      }
    }
    if (pool_.threads() > 1 && tasks_.size() < size_t(8) * pool_.threads()) split_by_segment();
    return tasks_.size();
  }

  void run(int index, int thread) noexcept override {
    const Task& task = tasks_[index];
    const int size = a_.cache.head_size;
    Query queries[kTaskQueries];
    for (int q = 0; q < task.queries; ++q) queries[q] = query_of(a_, task, q);
    char* merged = pool_.own(thread).as<char>();
    T* spare = reinterpret_cast<T*>(merged + partial_bytes());
    if (task.segment >= 0) {
      return attend(task, task.segment, queries, spare,
                    pool_.shared().as<char>() + task.partials * Partial::bytes(size));
    }
    char* latest = merged + partial_bytes() / 2;
    attend(task, task.first_segment(), queries, spare, merged);
    for (int segment = task.first_segment() + 1; segment <= task.last_segment(); ++segment) {
      attend(task, segment, queries, spare, latest);
      for (int q = 0; q < task.queries; ++q) Partial::at(merged, q, size)->merge(*Partial::at(latest, q, size), size);
    }
    for (int q = 0; q < task.queries; ++q) finish(a_, task, q, *Partial::at(merged, q, size));
  }

 private:
  size_t partial_bytes() const { return 2 * kTaskQueries * Partial::bytes(a_.cache.head_size); }

  Task make_task(int sequence, int head, int first_query, int queries) const {
    Task task{sequence, head, first_query, queries, INT32_MAX, 0, -1, 0};
    for (int row = first_query / a_.group(); row * a_.group() < first_query + queries; ++row) {
      const int end = a_.seen(sequence, row);
      task.first = std::min(task.first, std::max(0, end - a_.window));
      task.end = std::max(task.end, end);
    }
    return task;
  }

  // With few tasks, as in a long decode of one stream, each segment becomes a task of its own.
  void split_by_segment() {
    whole_.swap(tasks_);
    tasks_.clear();
    int64_t partials = 0;
    for (Task task : whole_) {
      if (task.first_segment() == task.last_segment()) {
        tasks_.push_back(task);
        continue;
      }
      task.partials = partials;
      merge->split.push_back(task);
      for (task.segment = task.first_segment(); task.segment <= task.last_segment(); ++task.segment) {
        tasks_.push_back(task);
        task.partials = partials += task.queries;
      }
    }
    pool_.shared().reserve(partials * Partial::bytes(a_.cache.head_size));
  }

  void attend(const Task& task, int index, const Query* queries, T* spare, char* out) const {
    const int32_t* pages = a_.batch.pages(task.sequence);
    const int step_start = a_.position(task.sequence, 0);
    if (!a_.mask || (index + 1) * kSegment <= step_start) {
      const Segment<T> segment(a_.cache, pages, task.head, index, task.first, task.end, spare);
      return attend_tiles(segment, queries, task.queries, out);
    }
    // The segment holds rows of this step, and each row sees its own choice of them.
    for (int q = 0, count; q < task.queries; q += count) {
      const int row = (task.first_query + q) / a_.group(), end = queries[q].end;
      count = std::min((row + 1) * a_.group() - task.first_query, task.queries) - q;
      Segment<T> segment(a_.cache, pages, task.head, index, task.first, task.end, spare);
      for (int earlier = 0, position = step_start; earlier <= row && position < end; ++earlier) {
        if (a_.hides(task.sequence, row, earlier)) continue;
        const int source = a_.position(task.sequence, earlier);
        if (position != source && position >= task.first && position / kSegment == index) {
          segment.redirect(a_.cache, pages, task.head, position, source, spare);
        }
        ++position;
      }
      attend_tiles(segment, queries + q, count, out + q * Partial::bytes(a_.cache.head_size));
    }
  }

  void attend_tiles(const Segment<T>& segment, const Query* queries, int total, char* out) const {
    const int tiles = ceil_div(total, kTileQueries);
    for (int tile = 0; tile < tiles; ++tile) {
      const int first = total * tile / tiles, count = total * (tile + 1) / tiles - first;
      with_constant<kTileQueries>(count, [&](auto constant) {
        char* partials = out + first * Partial::bytes(a_.cache.head_size);
        segment.template attend<decltype(constant)::value>(queries + first, a_.scale, a_.softcap, partials);
      });
    }
  }

  Pool& pool_;
  Attention a_;
  std::vector<Task> tasks_, whole_;
};

}  // namespace

TP_EXPORT int tp_add_attention(Program* program, const Cache* cache, const Batch* batch, int heads, int window,
                               float scale, float softcap, const float* sinks, const float* queries, float* out,
                               const int32_t* mask, int mask_width) {
  const Attention attention{*cache, *batch, queries, out, heads, window, scale, softcap, sinks, mask, mask_width};
  return guarded([&] {
    with_float_type(cache->dtype, [&](auto type) {
      auto& phase = program->add<AttentionPhase<decltype(type)>>(program->pool, attention);
      phase.merge = &program->add<MergePhase>(program->pool, attention);
    });
  });
}

}  // namespace tp
