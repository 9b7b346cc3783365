// LogProbabilities. Its grid and macros are those of logit_row.cuh.
#include "logit_row.cuh"

// `columns` has `size` entries for each row.
extern "C" __global__ void __launch_bounds__(kMostThreads, 1)
    log_probabilities(Logits logits, const int* tokens, const int* wanted, Matrix out, int* columns, int size,
                      Rows rows, Workspace workspace) {
  await_previous_kernel();
  const size_t index = blockIdx.x;
  if (index >= rows.live() || wanted[index] < 0) return;
  const int token = tokens[index], count = wanted[index];
  const NoEdits no_edits;
  const LogitRow row(logits, no_edits);
  if (!row.summarise_segments(kLog2E, workspace)) return;

  const Rank top = row.top_rank();
  const float peak = value_of(top);
  if (peak == infinity() || u32(token) >= logits.width) {
    if (threadIdx.x == 0) columns[index * size] = -1;
    return;
  }
  const float log_total = logf(row.total(peak, kLog2E));
  if (count > 0) {
    row.rank_segments();
    row.list_best({row.floor_of_best(count), top}, count);
  }
#pragma unroll 1
  for (int i = threadIdx.x; i <= count; i += blockDim.x) {
    const float value = i == 0 ? logits.x.get(index, token) : value_of(listed[i - 1]);
    columns[index * size + i] = i == 0 ? token : column_of(listed[i - 1]);
    out.set(index, i, value - peak - log_total);
  }
}
