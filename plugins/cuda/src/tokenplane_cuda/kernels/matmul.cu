// Linear for many rows. A block takes a TILE x TILE square of the output. TMA feeds it from sm_90, and cp.async before.
#include "projection.cuh"
#include "tiled_product.cuh"

struct Maps {  // Not read before sm_90.
  TensorMap x;
  TensorMap weights[3];
};

#if __CUDA_ARCH__ >= 900
struct TmaFeed {
  const TensorMap& x_map;
  const TensorMap& weight_map;
  int first_row, first_output;

  static DEVICE TransferBarrier& barrier(int step) {
    __shared__ TransferBarrier barriers[kStages];
    return barriers[step % kStages];
  }

  DEVICE void prepare() const {
    if (threadIdx.x < kStages) barrier(threadIdx.x).initialize();
    __syncthreads();
  }

  DEVICE void request(char* stage, int step, bool is_past_the_end) const {
    if (threadIdx.x > 0 || is_past_the_end) return;
    barrier(step).expect(kStageBytes);
    load_tile(stage, x_map, step * kDepth, first_row, barrier(step));
    if (!kIsGeneral) load_tile(stage + kInputBytes, weight_map, step * kWeightRowBytes, first_output, barrier(step));
  }

  DEVICE void await(int step) const { barrier(step).await(step / kStages); }

  // Each thread calls it after its last read of a stage, and before the barrier that lets the stage be filled again.
  DEVICE void release() const { fence_before_tma(); }
};
#endif

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul(const __grid_constant__ Maps maps, const __grid_constant__ Projections all, Matrix x, int inputs,
           Rows rows) {
  // Neighbouring blocks take the same weights, which then come from L2.
  const int tiles_down = ceil_div(rows.count, kTile), tile = blockIdx.x / tiles_down, owner = all.owner(tile);
  const Projection& part = all.parts[owner];
  const int first_row = blockIdx.x % tiles_down * kTile, first_output = (tile - all.first_tiles[owner]) * kTile;
#if __CUDA_ARCH__ >= 900
  const TmaFeed feed = {maps.x, maps.weights[owner], first_row, first_output};
  feed.prepare();
#endif
  await_previous_kernel();
  const int live_rows = rows.live();
  if (first_row >= live_rows) return;
  const auto weight_source = [&](int row) { return WeightRow{part.weights, first_output + row}; };
#if __CUDA_ARCH__ < 900
  const CopyFeed feed(
      [&](int row) { return RowSource::of(x, first_row + row, first_row + row < live_rows ? inputs : 0); },
      weight_source);
#endif

  Sums sums = {};
  multiply_tile(sums, feed, inputs, live_rows - first_row, weight_source);
  visit_sums(sums, [&](const Floats<4>& four, int row, int column) {
    part.store(four, first_row + row, first_output + column, live_rows);
  });
}
