// Attention over one segment: a fixed run of absolute positions.
//
// A score is one chain along the head, and an output one chain along the positions. Segments are then merged in
// order. So a query's bits do not depend on the pages, on the other queries, or on who computes which segment.
#pragma once

#include <cmath>

#include "attention_plan.h"
#include "outer_product.h"
#include "partial.h"
#include "prefetcher.h"

namespace tp {

// One head of one row. It sees the positions from `first` to `end`.
struct Query {
  const float* values;
  int first, end;
};

template <class T>
class Segment {
 public:
  static constexpr int kTiles = kSegment / kTilePositions;

  // Room for a copy of a segment, and for a vector that is read from its last element.
  static size_t spare_bytes(int head_size) {
    return 2 * sizeof(T) * CacheTile<T>::size(kSegment, head_size) + sizeof(Floats);
  }

  // Finds the positions from `first` to `end` that lie in segment `index`. If the cache's blocks are not whole
  // tiles, they are copied to `spare`.
  Segment(const Context<T>& context, int index, int first, int end, T* spare)
      : start_(index * kSegment), head_size_(context.cache.head_size), spare_(spare) {
    first = std::max(first, start_);
    end = start_ + std::min(end - start_, kSegment);
    if (context.cache.has_whole_tiles()) {
      context.for_each_tile(first, end,
                            [this](const CacheTile<T>& tile, int start) { set_tile(start - start_, tile); });
      return;
    }
    context.for_each_tile(first, end, [&](const CacheTile<T>& tile, int start) {
      for (int position = std::max(start, first); position < std::min(start + tile.width, end); ++position) {
        const int i = position - start_;
        set_tile(i, spare_tile(i));
        spare_tile(i).copy_slot(i % kTilePositions, tile, position - start);
      }
    });
  }

  // Makes `position`, which the segment covers, stand for the key and value at `source`. Its tile moves to `spare`.
  void redirect(const Context<T>& context, int position, int source) {
    const int i = position - start_;
    const CacheTile<T> current = tile_of(i), copy = spare_tile(i);
    if (current.keys != copy.keys) {
      std::copy_n(current.keys, tile_size(), copy.keys);
      std::copy_n(current.values, tile_size(), copy.values);
      set_tile(i, copy);
    }
    context.for_each_tile(source, source + 1, [&](const CacheTile<T>& tile, int start) {
      copy.copy_slot(i % kTilePositions, tile, source - start);
    });
  }

  // Fills one `Partial` of `out` for each query. A softcap of 0 is none.
  template <int kQueries>
  void attend(const Query* queries, float scale, float softcap, char* out, Prefetcher& prefetcher) const {
    int from = kSegment, stop = 0;
    Partial* partials[kQueries];
    for (int q = 0; q < kQueries; ++q) {
      from = std::min(from, std::max(0, queries[q].first - start_));
      stop = std::max(stop, std::min(kSegment, queries[q].end - start_));
      partials[q] = Partial::at(out, q, head_size_);
      partials[q]->total = 0;
    }
    if (from >= stop) return;

    constexpr int kWide = kQueries <= 3 || kLanes == 16 ? 4 : 2;  // Vectors a query, to fill the registers.
    alignas(64) float weights[kQueries][kSegment];
    const int at = score<kQueries, kWide>(queries, scale, from / kLanes * kLanes, stop, weights, prefetcher);
    if (at < stop) score<kQueries, 1>(queries, scale, at, stop, weights, prefetcher);
    for (int q = 0; q < kQueries; ++q) {
      if (softcap > 0) cap(softcap, from, stop, weights[q]);
      soften(queries[q], from, stop, weights[q], *partials[q]);
    }
    const int vectors = ceil_div(head_size_, kLanes);
    int vector = 0;
    for (; vector + kWide <= vectors; vector += kWide) {
      weigh<kQueries, kWide>(weights, from, stop, vector, partials, prefetcher);
    }
    for (; vector < vectors; ++vector) weigh<kQueries, 1>(weights, from, stop, vector, partials, prefetcher);
  }

 private:
  // The prefetcher has four streams. So in this many steps of a loop, each advances by what one step reads.
  static constexpr int kSteps = 2 * Prefetcher::kRuns;

  // What a step reads, with an allowance for the scales.
  static constexpr int step_bytes(int vectors) {
    const int bytes = vectors * kLanes * sizeof(T);
    return kScaled<T> ? bytes + bytes / 8 : bytes;
  }

  // These take a position that counts from the segment's start.
  CacheTile<T> tile_of(unsigned i) const {
    return {keys_[i / kTilePositions], values_[i / kTilePositions], kTilePositions, head_size_};
  }

  void set_tile(unsigned i, const CacheTile<T>& tile) {
    keys_[i / kTilePositions] = tile.keys;
    values_[i / kTilePositions] = tile.values;
  }

  CacheTile<T> spare_tile(unsigned i) const {
    T* keys = spare_ + i / kTilePositions * 2 * tile_size();
    return {keys, keys + tile_size(), kTilePositions, head_size_};
  }

  int64_t tile_size() const { return CacheTile<T>::size(kTilePositions, head_size_); }

  static TP_INLINE Floats load_elements(const T* from) {
    if constexpr (kScaled<T>) {
      return __builtin_convertvector(load_bytes(from), Floats);
    } else {
      return load(from);
    }
  }

  static TP_INLINE Floats load_scales(const void* from) {
    BFloat scales[kLanes];
    std::memcpy(scales, from, sizeof scales);
    return load(scales);
  }

  // Scores kVectors vectors of positions at a time, from `at`, while each has one before `stop`. Returns where it ends.
  // `scale` is a reference, so that it takes no register from the sums.
  template <int kQueries, int kVectors>
  __attribute__((noinline)) int score(const Query* queries, const float& scale, unsigned at, unsigned stop,
                                      float (*scores)[kSegment], Prefetcher& prefetcher) const {
    Prefetcher ahead = prefetcher;  // A copy, which can live in registers.
    for (; at + (kVectors - 1) * kLanes < stop; at += kVectors * kLanes) {
      const T* keys[kVectors];
      TP_UNROLL for (int v = 0; v < kVectors; ++v) {
        keys[v] = tile_of(at + v * kLanes).key((at + v * kLanes) % kTilePositions);
      }
      Floats sums[kQueries][kVectors];
      clear(sums);
      const auto step = [&](int64_t d) TP_INLINE_LAMBDA {
        add_outer_product(
            sums, [&](int q) { return splat(queries[q].values[d]); },
            [&](int v) { return load_elements(keys[v] + d * kTilePositions); });
      };
      for_each_step<step_bytes(kVectors)>(0, head_size_, ahead, step);
      TP_UNROLL for (int v = 0; v < kVectors; ++v) {
        const unsigned i = at + v * kLanes;
        Floats factor = splat(scale);
        if constexpr (kScaled<T>) factor *= load_scales(tile_of(i).key_scale(i % kTilePositions));
        TP_UNROLL for (int q = 0; q < kQueries; ++q) store(scores[q] + i, sums[q][v] * factor);
      }
    }
    prefetcher = ahead;
    return at;
  }

  static void cap(float softcap, int from, int stop, float* scores) {
    for (int i = from / kLanes * kLanes; i < stop; i += kLanes)
      store(scores + i, softcap * tanh(load(scores + i) / softcap));
  }

  // Turns scores into weights, which take in the values' scales. What the query does not see, which may be NaN, gets
  // exactly 0.
  void soften(const Query& query, int from, int stop, float* scores, Partial& partial) const {
    const int first = std::clamp(query.first - start_, from, stop), end = std::clamp(query.end - start_, first, stop);
    if (first < end) {
      const int low = first / kLanes * kLanes, high = ceil_div(end, kLanes) * kLanes;
      std::fill(scores + low, scores + first, -INFINITY);
      std::fill(scores + end, scores + high, -INFINITY);
      const float peak = largest(scores, low, high);
      Floats totals{};
      _Pragma("GCC unroll 4") for (int i = low; i < high; i += kLanes) {
        Floats weights = exp_of_negative(load(scores + i) - peak);
        totals += weights;
        if constexpr (kScaled<T>) weights *= load_scales(tile_of(i).value_scale(unsigned(i) % kTilePositions));
        store(scores + i, weights);
      }
      partial.peak = peak;
      partial.total = sum_lanes(totals);
    }
    std::fill(scores + from, scores + first, 0.0f);
    std::fill(scores + end, scores + stop, 0.0f);
  }

  static TP_INLINE float largest(const float* scores, int low, int high) {
    Floats even = load(scores + high - kLanes), odd = even;
    for (int i = low; i + kLanes < high; i += 2 * kLanes) {
      even = maximum(even, load(scores + i));
      odd = maximum(odd, load(scores + i + kLanes));
    }
    return max_lanes(maximum(even, odd));
  }

  // Sums kVectors vectors of the values from `vector`.
  template <int kQueries, int kVectors>
  __attribute__((noinline)) void weigh(const float (*weights)[kSegment], unsigned from, unsigned stop, int vector,
                                       Partial* const* partials, Prefetcher& prefetcher) const {
    Prefetcher ahead = prefetcher;
    Floats sums[kQueries][kVectors];
    clear(sums);
    for (unsigned end; from < stop; from = end) {
      end = std::min(stop, (from / kTilePositions + 1) * kTilePositions);
      const T* row = tile_of(from).value(from % kTilePositions) + vector * kLanes;
      const auto step = [&](int64_t i) TP_INLINE_LAMBDA {
        add_outer_product(
            sums, [&](int q) { return splat(weights[q][i]); }, [&](int v) { return load_elements(row + v * kLanes); });
        row += head_size_;
      };
      for_each_step<step_bytes(kVectors)>(from, end, ahead, step);
    }
    TP_UNROLL for (int q = 0; q < kQueries; ++q) {
      TP_UNROLL for (int v = 0; v < kVectors; ++v) partials[q]->sums()[vector + v] = sums[q][v];
    }
    prefetcher = ahead;
  }

  // Calls `step(i)` from `first` to `end`, and fetches as much as the steps read.
  template <int kStepBytes, class Step>
  static TP_INLINE void for_each_step(int64_t first, int64_t end, Prefetcher& ahead, Step step) {
    int64_t i = first;
    for (; i + kSteps <= end; i += kSteps) {
      ahead.advance<kStepBytes>();
      TP_UNROLL for (int j = 0; j < kSteps; ++j) step(i + j);
    }
    _Pragma("GCC unroll 1") for (; i < end; ++i) step(i);
  }

  int start_;
  int head_size_;
  T* spare_;
  T *keys_[kTiles], *values_[kTiles];
};

}  // namespace tp
