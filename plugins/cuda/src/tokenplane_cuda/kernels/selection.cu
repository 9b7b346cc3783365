// Argmax and TopK. The grid is [rows, parts of a row], and the last block of a row to finish merges the parts.
#include "cooperation.cuh"
#include "ranks.cuh"

constexpr int kThreads = 256;

constexpr u32 kNotFinite = 0xffffffff;  // In a rank's high half. It wins, and so marks the row.

DEVICE Rank rank_of(float value, int column) {
  const bool is_finite = (__float_as_uint(value) & 0x7f800000) != 0x7f800000;
  return rank_by_value(value, column) | (is_finite ? 0 : Rank(kNotFinite) << 32);
}

DEVICE bool is_finite(Rank rank) { return rank >> 32 != kNotFinite; }

// Calls `visit(value, column, is in the row)` for this block's part of the row, in step in all its threads.
template <typename Visit>
DEVICE void scan(const Matrix& x, int width, Visit visit) {
  for (int start = blockIdx.y * 8 * kThreads; start < width; start += gridDim.y * 8 * kThreads) {
    const int column = start + 8 * threadIdx.x;
    Floats<8> values = column < width ? x.load<8>(blockIdx.x, column) : Floats<8>{};
#pragma unroll 1  // `visit` may be long. The values move up, since registers cannot be indexed.
    for (int i = 0; i < 8; ++i) {
      visit(values[0], column + i, column + i < width);
#pragma unroll
      for (int j = 0; j < 7; ++j) values[j] = values[j + 1];
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    argmax(Matrix x, int width, int* out, Rows rows, Workspace workspace) {
  await_previous_kernel();
  const int row = blockIdx.x, parts = gridDim.y;  // At most one a thread.
  if (row >= rows.live()) return;
  Rank best = 0;
  scan(x, width,
       [&](float value, int column, bool inside) { best = Largest{}(best, inside ? rank_of(value, column) : 0); });
  best = reduce_block(best, Rank(0), Largest{});
  if (parts > 1) {
    Rank* const of_parts = static_cast<Rank*>(workspace.parts) + row * parts;
    if (threadIdx.x == 0) of_parts[blockIdx.y] = best;
    if (!workspace.finishes(row, parts)) return;
    best = reduce_block(threadIdx.x < parts ? __ldcg(of_parts + threadIdx.x) : 0, Rank(0), Largest{});
  }
  if (threadIdx.x == 0) out[row] = is_finite(best) ? column_of(best) : -1;
}

constexpr int kCapacity = 2048;  // For a k of up to 1024.
__shared__ Rank listed[kCapacity];
__shared__ int next_place;

// The best k ranks that a block was offered. Once there are k, few newcomers beat the last, so sorts become rare.
struct Shortlist {
  int k;
  int count = 0;  // These two are the same in every thread.
  Rank to_beat = 0;

  DEVICE explicit Shortlist(int k) : k(k) {
    if (threadIdx.x == 0) next_place = 0;
    __syncthreads();
  }

  DEVICE void offer(Rank rank) {
    if (rank > to_beat) listed[atomicAdd(&next_place, 1)] = rank;
    count += __syncthreads_count(rank > to_beat);
    if (count >= min(max(kThreads, 2 * k), kCapacity - kThreads)) cut();
  }

  // Leaves the best k at the front, in order, with zeros if there are fewer.
  DEVICE void cut() {
    sort_ranks(listed, count, k);
    count = min(count, k);
    to_beat = count == k ? listed[k - 1] : 0;
    if (threadIdx.x == 0) next_place = count;
    __syncthreads();
  }
};

// The softmax's denominator over some values, relative to the largest of them.
struct Mass {
  float peak = kLowest, total = 0;

  DEVICE void add(float value, float sharpness) {
    const float share = fast_exp2(-fabsf(value - peak) * sharpness);
    total = value > peak ? total * share + 1 : total + share;
    peak = fmaxf(peak, value);
  }

  DEVICE Mass of_block(float sharpness) const {
    const float highest = reduce_block(peak, kLowest, Largest{});
    return {highest, reduce_block(total * fast_exp2((peak - highest) * sharpness), 0.0f, Sum{})};
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    top_k(Matrix x, int width, const float* temperatures, int k, int* out, Matrix probabilities, Rows rows,
          Workspace workspace) {
  await_previous_kernel();
  const int row = blockIdx.x, parts = gridDim.y;  // At most one a thread.
  if (row >= rows.live()) return;
  const float sharpness = kLog2E / temperatures[row];
  Shortlist list(k);
  Mass mass;
  scan(x, width, [&](float value, int column, bool inside) {
    if (inside) mass.add(value, sharpness);
    list.offer(inside ? rank_of(value, column) : 0);
  });
  list.cut();
  mass = mass.of_block(sharpness);

  if (parts > 1) {
    // A row has its parts' k ranks each, and then their masses.
    Rank* const ranks = static_cast<Rank*>(workspace.parts) + size_t(row) * parts * (k + 1);
    float2* const masses = reinterpret_cast<float2*>(ranks + parts * k);
    for (int i = threadIdx.x; i < k; i += kThreads) ranks[i * parts + blockIdx.y] = listed[i];
    if (threadIdx.x == 0) masses[blockIdx.y] = {mass.peak, mass.total};
    if (!workspace.finishes(row, parts)) return;

    // Every part's best comes first, so the rest are mostly turned away.
    Shortlist merged(k);
    for (int i = threadIdx.x; i - threadIdx.x < parts * k; i += kThreads)
      merged.offer(i < parts * k ? __ldcg(ranks + i) : 0);
    merged.cut();
    const float2 part = threadIdx.x < parts ? __ldcg(masses + threadIdx.x) : float2{kLowest, 0};
    mass = Mass{part.x, part.y}.of_block(sharpness);
  }
  for (int i = threadIdx.x; i < k; i += kThreads) {
    out[size_t(row) * k + i] = is_finite(listed[0]) ? column_of(listed[i]) : -1;
    probabilities.set(row, i, fast_exp2((value_of(listed[i]) - mass.peak) * sharpness) / mass.total);
  }
}
