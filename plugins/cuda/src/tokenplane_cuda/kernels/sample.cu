// Sample. Its grid and macros are those of logit_row.cuh.
#include "ranking.cuh"

struct Draws {
  const Settings* settings;
  const int* top_k;
  const u64* keys;
  const int* counters;

  // This row's `u`, as a fraction of 2^64. The mixing is SplitMix64's.
  DEVICE u64 uniform() const {
    u64 bits = keys[blockIdx.x] + counters[blockIdx.x] * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return (bits ^ bits >> 31) >> 32 << 32;
  }
};

DEVICE int draw(const LogitRow<Edits>& row, Rank top, float sharpness, const Draws& draws) {
  const Settings& settings = draws.settings[blockIdx.x];
  const int top_k = draws.top_k[blockIdx.x] < row.width() ? draws.top_k[blockIdx.x] : 0;
  const float total = row.total(value_of(top), sharpness);
  Ranking ranking(row, top, settings.temperature, total, top_k);

  // The stages are a loop, so that the search's long code is there only once.
  enum Stage { kTopK, kTopP, kDraw };
  u64 kept = __float2ull_rn(total * weights.scale);
#pragma unroll 1
  for (int stage = top_k > 0 ? kTopK : kTopP;; ++stage) {
    Goal goal = {u64(top_k), true};
    if (stage == kTopP) {
      if (settings.top_p >= 1) continue;
      goal = {max(__umul64hi(kept, __float2ull_rn(settings.top_p * 0x1p64f)), 1ull), false};
    } else if (stage == kDraw) {
      if (settings.min_p > 0) kept = min(kept, ranking.mass_with_share(settings.min_p));
      goal = {__umul64hi(kept, draws.uniform()) + 1, false};
    }
    const Ranking::Place place = ranking.find(goal);
    if (stage == kDraw) return place.column;
    kept = place.mass;
  }
}

extern "C" __global__ void __launch_bounds__(kMostThreads, 1)
    sample(Logits logits, Draws draws, EditTables tables, int* out, Rows rows, Workspace workspace) {
  await_previous_kernel();
  if (blockIdx.x >= rows.live()) return;
  const Edits edits(tables, draws.settings[blockIdx.x]);
  const float temperature = draws.settings[blockIdx.x].temperature;
  const int top_k = draws.top_k[blockIdx.x];
  const bool is_greedy = temperature == 0 || top_k == 1;
  const float sharpness = is_greedy ? 0 : kLog2E / temperature;
  const LogitRow row(logits, edits);
  if (!row.summarise_segments(sharpness, workspace)) return;

  const Rank top = row.top_rank();
  int column = -1;
  if (fabsf(value_of(top)) < infinity()) {
    if (!is_greedy) {
      column = draw(row, top, sharpness, draws);
    } else if (warp_index() == 0) {
      column = row.best_column(top);
    }
  }
  if (threadIdx.x > 0) return;
  out[blockIdx.x] = column;
  if (column >= 0) edits.count_drawn(column);
}
