// Attention over one segment: a fixed run of absolute positions.
//
// A score is one chain along the head, and an output one chain along the positions. Segments are then merged in
// order. So a query's bits do not depend on the pages, on the other queries, or on who computes which segment.
#pragma once

#include <cmath>

#include "cache.h"

namespace tp {

constexpr int kSegment = 256;
constexpr int kTileQueries = 6;

// One head of one row. It sees the positions from `first` to `end`.
struct Query {
  const float* values;
  int first, end;
};

// A softmax that is not finished: the largest score, the weights' sum, and the weighted values.
struct Partial {
  float peak;
  float total;  // 0 while nothing has been seen.

  Floats* sums() { return reinterpret_cast<Floats*>(this) + 1; }
  static size_t bytes(int head_size) { return (1 + ceil_div(head_size, kLanes)) * sizeof(Floats); }
  static Partial* at(char* array, int64_t index, int head_size) {
    return reinterpret_cast<Partial*>(array + index * bytes(head_size));
  }

  void merge(Partial& next, int head_size) {
    if (next.total == 0) return;
    if (total == 0) return void(std::memcpy(static_cast<void*>(this), &next, bytes(head_size)));
    const float joint = std::max(peak, next.peak);
    const Floats own = exp(splat(peak - joint)), other = exp(splat(next.peak - joint));
    for (int i = 0; i < ceil_div(head_size, kLanes); ++i) sums()[i] = fma(sums()[i], own, next.sums()[i] * other);
    total = total * own[0] + next.total * other[0];
    peak = joint;
  }

  // A sink is one more score, whose value is zero. If it dwarfs the others, the divisor is infinite and the output 0.
  void finish(float* out, int head_size, const float* sink) {
    const float divisor = sink ? total + exp(splat(*sink - peak))[0] : total;
    for (int i = 0; i < head_size; i += kLanes) store_first(out + i, sums()[i / kLanes] / divisor, head_size - i);
  }
};

template <class T>
class Segment {
 public:
  // Finds the positions from `first` to `end` that lie in segment `index`. If the cache's blocks are not whole
  // tiles, their keys are copied to `spare`, which has room for a segment's.
  Segment(const Cache& cache, const int32_t* pages, int head, int index, int first, int end, T* spare)
      : start_(index * kSegment), head_size_(cache.head_size) {
    const T* keys = static_cast<const T*>(cache.keys);
    const T* values = static_cast<const T*>(cache.values);
    keys_to_values_ = reinterpret_cast<uintptr_t>(values) - reinterpret_cast<uintptr_t>(keys);
    const int size = cache.block_size, width = cache.tile_width();
    const int from = std::max(first, start_) - start_, stop = std::min(end - start_, kSegment);
    const int known = std::min(end - start_, 2 * kSegment);  // The next segment's are found too, to prefetch them.
    for (int i = from; i < known;) {
      const int block = std::max(0, pages[(start_ + i) / size]);
      int slot = (start_ + i) % size;
      const T* row = values + cache.value_offset(head, block, slot);
      for (; slot < size && i < known; ++slot, ++i, row += head_size_) {
        rows_[i] = row;
        if (i >= stop) continue;
        if (width != kKeyTile) {
          T* tile = spare + i / kKeyTile * kKeyTile * head_size_;
          const T* key = keys + cache.key_offset(head, block, slot);
          for (int d = 0; d < head_size_; ++d) tile[d * kKeyTile + i % kKeyTile] = key[int64_t{d} * width];
          tiles_[i / kKeyTile] = tile;
        } else if (i == from || i % kKeyTile == 0) {
          tiles_[i / kKeyTile] = keys + (row - values) - i % kKeyTile * head_size_;
        }
      }
    }
    for (int i = std::max(known, from + kSegment); i < stop + kSegment; ++i) rows_[i] = rows_[from];
  }

  // Makes `position`, which the segment covers, stand for the key and value at `source`. Its tile moves to `spare`.
  void redirect(const Cache& cache, const int32_t* pages, int head, int position, int source, T* spare) {
    const int i = position - start_, slot = source % cache.block_size;
    const int block = std::max(0, pages[source / cache.block_size]);
    rows_[i] = static_cast<const T*>(cache.values) + cache.value_offset(head, block, slot);
    T* tile = spare + i / kKeyTile * kKeyTile * head_size_;
    if (tiles_[i / kKeyTile] != tile) std::copy_n(tiles_[i / kKeyTile], kKeyTile * head_size_, tile);
    tiles_[i / kKeyTile] = tile;
    const T* key = static_cast<const T*>(cache.keys) + cache.key_offset(head, block, slot);
    for (int64_t d = 0; d < head_size_; ++d) tile[d * kKeyTile + i % kKeyTile] = key[d * cache.tile_width()];
  }

  // Fills one `Partial` of `out` for each query. A softcap of 0 is none.
  template <int kQueries>
  void attend(const Query* queries, float scale, float softcap, char* out) const {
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
    int at = from / kLanes * kLanes;
    for (; at + (kWide - 1) * kLanes < stop; at += kWide * kLanes) score<kQueries, kWide>(queries, scale, at, weights);
    for (; at < stop; at += kLanes) score<kQueries, 1>(queries, scale, at, weights);
    for (int q = 0; q < kQueries; ++q) {
      if (softcap > 0) cap(softcap, from, stop, weights[q]);
      soften(queries[q], from, stop, weights[q], *partials[q]);
    }
    const int vectors = ceil_div(head_size_, kLanes);
    int vector = 0;
    for (; vector + kWide <= vectors; vector += kWide) weigh<kQueries, kWide>(weights, from, stop, vector, partials);
    for (; vector < vectors; ++vector) weigh<kQueries, 1>(weights, from, stop, vector, partials);
  }

 private:
  // Scores kVectors vectors of positions from `at`, while their values are fetched.
  template <int kQueries, int kVectors>
  __attribute__((noinline)) void score(const Query* queries, float scale, int at, float (*scores)[kSegment]) const {
    const T* keys[kVectors];
    TP_UNROLL for (int v = 0; v < kVectors; ++v) keys[v] =
        tiles_[(at + v * kLanes) / kKeyTile] + (at + v * kLanes) % kKeyTile;
    Floats sums[kQueries][kVectors];
    clear(sums);
    _Pragma("GCC unroll 4") for (int64_t d = 0; d < head_size_; ++d) {
      TP_UNROLL for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes % kKeyTile == 0 && kQueries < kTileQueries)
          prefetch_near(keys[v] + d * kKeyTile, keys_to_values_);
      }
      add_outer_product(
          sums, [&](int q) { return splat(queries[q].values[d]); },
          [&](int v) { return load(keys[v] + d * kKeyTile); });
    }
    TP_UNROLL for (int q = 0; q < kQueries; ++q) {
      TP_UNROLL for (int v = 0; v < kVectors; ++v) store(scores[q] + at + v * kLanes, sums[q][v] * scale);
    }
  }

  static void cap(float softcap, int from, int stop, float* scores) {
    for (int i = from / kLanes * kLanes; i < stop; i += kLanes)
      store(scores + i, softcap * tanh(load(scores + i) / softcap));
  }

  // Turns scores into weights. What the query does not see, which may be NaN, gets exactly 0.
  void soften(const Query& query, int from, int stop, float* scores, Partial& partial) const {
    const int low = from / kLanes * kLanes, high = ceil_div(stop, kLanes) * kLanes;
    const int first = std::clamp(query.first - start_, from, stop), end = std::clamp(query.end - start_, first, stop);
    if (first == end) return void(std::fill(scores + low, scores + high, 0.0f));
    std::fill(scores + low, scores + first, -INFINITY);
    std::fill(scores + end, scores + high, -INFINITY);
    Floats peaks = splat(-INFINITY), totals{};
    for (int i = low; i < high; i += kLanes) peaks = maximum(peaks, load(scores + i));
    const float peak = max_lanes(peaks);
    for (int i = low; i < high; i += kLanes) {
      const Floats weights = exp(load(scores + i) - peak);
      store(scores + i, weights);
      totals += weights;
    }
    partial.peak = peak;
    partial.total = sum_lanes(totals);
  }

  // Sums kVectors vectors of the values from `vector`, while the next segment's keys are fetched.
  template <int kQueries, int kVectors>
  __attribute__((noinline)) void weigh(const float (*weights)[kSegment], int from, int stop, int vector,
                                       Partial* const* partials) const {
    Floats sums[kQueries][kVectors];
    clear(sums);
    _Pragma("GCC unroll 4") for (int64_t i = from; i < stop; ++i) {
      if (kQueries < kTileQueries) prefetch_near(rows_[i + kSegment] + vector * kLanes, -keys_to_values_);
      const T* row = rows_[i] + vector * kLanes;
      add_outer_product(
          sums, [&](int q) { return splat(weights[q][i]); }, [&](int v) { return load(row + v * kLanes); });
    }
    TP_UNROLL for (int q = 0; q < kQueries; ++q) {
      TP_UNROLL for (int v = 0; v < kVectors; ++v) partials[q]->sums()[vector + v] = sums[q][v];
    }
  }

  // sums[i][j] += a(i) * b(j). Only the shorter side is held in registers; the other is loaded as it is used.
  template <int kA, int kB, class A, class B>
  static TP_INLINE void add_outer_product(Floats (&sums)[kA][kB], A a, B b) {
    constexpr int kLonger = std::max(kA, kB), kShorter = std::min(kA, kB);
    Floats held[kShorter];
    TP_UNROLL for (int i = 0; i < kShorter; ++i) held[i] = kA < kB ? a(i) : b(i);
    TP_UNROLL for (int j = 0; j < kLonger; ++j) {
      const Floats passing = kA < kB ? b(j) : a(j);
      TP_UNROLL for (int i = 0; i < kShorter; ++i) accumulate(kA < kB ? sums[i][j] : sums[j][i], held[i], passing);
    }
  }

  int start_;
  int head_size_;
  uintptr_t keys_to_values_;
  const T* tiles_[kSegment / kKeyTile];
  const T* rows_[2 * kSegment];
};

}  // namespace tp
