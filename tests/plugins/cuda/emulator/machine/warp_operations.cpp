// The instructions in which the lanes of a warp exchange data. Layouts follow the element tables of the PTX manual.
#include <cstring>

#include "halves.h"
#include "machine.h"

namespace {

void require_whole_warp(u32 members) {
  if (members != kAllLanes) throw Fault{"only shuffles and votes over a whole warp are emulated"};
}

enum class Shuffle { kUp, kDown, kButterfly, kIndex };

// shfl.sync d|p, value, b, segment mask << 8 | clamp, members. A lane whose source is out of range keeps its value.
template <Shuffle kMode>
void shuffle(Warp& warp, const Instruction& in, u32 lanes) {
  Register values, in_range;
  for (int lane = 0; lane < kLanes; ++lane) {
    require_whole_warp(warp.operand(in, 5)[lane]);
    const int b = warp.operand(in, 3)[lane] & 31, c = warp.operand(in, 4)[lane], segment = c >> 8 & 31;
    const int first = lane & segment, bound = first | (c & 31 & ~segment);
    int source = first | (b & ~segment);
    if (kMode == Shuffle::kUp) source = lane - b;
    if (kMode == Shuffle::kDown) source = lane + b;
    if (kMode == Shuffle::kButterfly) source = lane ^ b;
    in_range[lane] = kMode == Shuffle::kUp ? source >= bound : source <= bound;
    values[lane] = warp.operand(in, 2)[in_range[lane] ? source : lane];
  }
  warp.assign(in, 0, values, lanes);
  warp.assign(in, 1, in_range, lanes);
}

// vote.sync d, predicate, members
template <typename Count>
Opcode vote(Count) {
  const auto run = [](Warp& warp, const Instruction& in, u32) {
    require_whole_warp(warp.operand(in, 2)[0]);
    warp.operand(in, 0).fill(Count{}(lanes_where(warp.operand(in, 1))));
  };
  return {run, Flow::kWholeWarp};
}

// elect.sync leader|is_leader, members. The manual does not say which lane leads, so it is not the first.
void elect(Warp& warp, const Instruction& in, u32) {
  constexpr int kLeader = 5;
  require_whole_warp(warp.operand(in, 2)[0]);
  warp.operand(in, 0).fill(kLeader);
  for (int lane = 0; lane < kLanes; ++lane) warp.operand(in, 1)[lane] = lane == kLeader;
}

// Lanes 8m to 8m + 7 give the addresses of the rows of matrix m. Of each matrix, a lane gets elements 2 * lane and the
// next, counted along the rows, or down the columns if it is transposed.
template <bool kTransposed>
void load_matrices(Warp& warp, const Instruction& in, u32) {
  u16 matrices[4][8][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const u32 address = warp.address(in, 4, lane);
    require_alignment(address, 16);
    // A row goes to other lanes, so it is read in the name of no one thread.
    std::memcpy(matrices[lane / 8][lane % 8],
                warp.block->shared.read(address, 16, warp.view, SharedMemory::kSeveralLanes), 16);
  }
  for (int m = 0; m < 4; ++m) {
    const auto element = [&](int i) -> u32 {
      return kTransposed ? matrices[m][i % 8][i / 8] : matrices[m][i / 8][i % 8];
    };
    for (int lane = 0; lane < kLanes; ++lane)
      warp.operand(in, m)[lane] = element(2 * lane + 1) << 16 | element(2 * lane);
  }
}

// stmatrix [address], {four registers}. It is the inverse of ldmatrix.
void store_matrices(Warp& warp, const Instruction& in, u32) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const u32 address = warp.address(in, 0, lane);
    require_alignment(address, 16);
    u32 row[4];
    for (int i = 0; i < 4; ++i) row[i] = warp.operand(in, 2 + lane / 8)[lane % 8 * 4 + i];
    std::memcpy(warp.block->shared.write(address, 16, warp.view, SharedMemory::kSeveralLanes), row, 16);
  }
}

// mma.m16n8k16 d[4], a[4], b[2], c[4]. Element i of a lane's fragment is in half i % 2 of its register i / 2.
template <typename H>
void multiply_matrices(Warp& warp, const Instruction& in, u32) {
  float a[16][16], b[16][8], sums[16][8];
  const auto element = [&](int first_operand, int i, int lane) {
    return H::widen(warp.operand(in, first_operand + i / 2)[lane] >> i % 2 * 16);
  };
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane >> 2, place = lane % 4;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
      a[row][place * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = element(4, i, lane);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      b[place * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = element(8, i, lane);
      sums[i < 2 ? group : group + 8][place * 2 + (i & 1)] = std::bit_cast<float>(u32(warp.operand(in, 10 + i)[lane]));
    }
  }
  using Row = float __attribute__((vector_size(32), aligned(4), may_alias));
  for (int row = 0; row < 16; ++row) {
    Row products = {};
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) products += a[row][k] * *reinterpret_cast<Row*>(b[k]);
    *reinterpret_cast<Row*>(sums[row]) += products;
  }
  for (int i = 0; i < 4; ++i) {
    for (int lane = 0; lane < kLanes; ++lane) {
      warp.operand(in, i)[lane] = std::bit_cast<u32>(sums[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)]);
    }
  }
}

}  // namespace

void add_warp_operations(Opcodes& table) {
  table["shfl.sync.up.b32"] = {shuffle<Shuffle::kUp>, Flow::kWholeWarp};
  table["shfl.sync.down.b32"] = {shuffle<Shuffle::kDown>, Flow::kWholeWarp};
  table["shfl.sync.bfly.b32"] = {shuffle<Shuffle::kButterfly>, Flow::kWholeWarp};
  table["shfl.sync.idx.b32"] = {shuffle<Shuffle::kIndex>, Flow::kWholeWarp};
  table["vote.sync.ballot.b32"] = vote([](u32 ayes) { return ayes; });
  table["vote.sync.any.pred"] = vote([](u32 ayes) { return ayes != 0; });
  table["vote.sync.all.pred"] = vote([](u32 ayes) { return ayes == kAllLanes; });
  table["elect.sync"] = {elect, Flow::kWholeWarp};
  table["stmatrix.sync.aligned.m8n8.x4.shared.b16"] = {store_matrices, Flow::kWholeWarp};
  table["ldmatrix.sync.aligned.m8n8.x4.shared.b16"] = {load_matrices<false>, Flow::kWholeWarp};
  table["ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"] = {load_matrices<true>, Flow::kWholeWarp};
  table["mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"] = {multiply_matrices<Float16>, Flow::kWholeWarp};
  table["mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"] = {multiply_matrices<Bfloat16>, Flow::kWholeWarp};
}
