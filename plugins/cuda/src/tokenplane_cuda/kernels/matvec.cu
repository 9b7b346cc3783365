// Linear for up to 16 rows. A block takes one pair of runs of 4 outputs, and loads its first weights while the previous
// kernel finishes.
#include "epilogue.cuh"
#include "thin_product.cuh"

constexpr int kRunOutputs = 4, kMostRows = 16;

// What the epilogue needs of a folded norm. It is found before the product, while the first weights are on their way.
struct NormTerms {
  float factors[kMostRows], divisor;

  DEVICE void find(const FoldedNorm& norm, int rows) {
    if (warp_index() == 0) {
      const float found = norm.weight_divisor<Half>();
      if (lane_index() == 0) divisor = found;
    }
#pragma unroll 1
    for (int row = warp_index(); row < rows; row += blockDim.x / 32) {
      const float found = norm.row_factor<32>(row);
      if (lane_index() == 0) factors[row] = found;
    }
  }
};

// Of the four lanes that hold rows g and g + 8 of a tensor-core result, the first two have the low run and the others
// the high run. They trade, so that the first two have both runs of row g, and the others both of row g + 8.
DEVICE PairedSums<2> trade_rows(const Floats<4>& sums, bool has_high_run) {
  PairedSums<2> paired;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float traded = __shfl_xor_sync(kWholeWarp, has_high_run ? sums[i] : sums[2 + i], 2);
    paired.low[i] = has_high_run ? traded : sums[i];
    paired.high[i] = has_high_run ? sums[2 + i] : traded;
  }
  return paired;
}

struct Place {
  int owner, pair;
};

// The block's number is read anew each time. A place that was kept through the product would spill.
DEVICE Place place_of_block(const Projections& all) {
  int block;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
  const int owner = all.owner(block);
  return {owner, block - all.first_tiles[owner]};
}

extern "C" __global__ void __launch_bounds__(32 * kMaxWarps, kBlocksPerMultiprocessor)
    matvec(const __grid_constant__ Projections all, Matrix x, int inputs, Rows rows) {
  const int warps = blockDim.x / 32, group = lane_index() / 4;
  const Place place = place_of_block(all);
  const Run loaded = all.run<kRunOutputs>(place.owner, place.pair, group >= kRunOutputs);
  ThinProduct<> product(all.parts[loaded.part].weights, loaded.first_output + group % kRunOutputs, warp_index(), warps);
  await_previous_kernel();

  // Padding rows are computed too, since that is free and the live count is then not waited for.
  __shared__ NormTerms terms;
  terms.find(all.norm, rows.count);
  const auto input_row = [&](int row) {
    return InputRow{static_cast<const u16*>(x.data) + size_t(row) * x.pitch, row < rows.count ? inputs : 0};
  };
  __shared__ Floats<4> of_thread[32 * kMaxWarps];
  of_thread[threadIdx.x] = product.multiply(input_row(group), input_row(group + 8));
  __syncthreads();
  if (warp_index() > 0) return;

  const auto [owner, pair] = place_of_block(all);
  const bool has_high_run = lane_index() % 4 >= 2;
  const Run held = all.run<kRunOutputs>(owner, pair, has_high_run);
  Floats<4> sums = sum_of_warps(of_thread, warps);
  Piece::finish(all.parts[held.part].weights, held.first_output + lane_index() % 2 * 2, sums);
  const int row = group + 8 * has_high_run;
  const Share share = {owner, pair, row, row < rows.count};
  finish_pair<2>(all, share, trade_rows(sums, has_high_run), terms.factors[min(row, rows.count - 1)], terms.divisor);
}
