// Hopper's instructions for a warpgroup, which is four warps from a multiple of four: wgmma and setmaxnreg.
//
// A wgmma computes at once. But until a wgmma.wait_group covers it, its registers may not be used and its operands in
// shared memory may not be written.
#include <cstring>
#include <span>

#include "halves.h"
#include "machine.h"
#include "matrix_descriptors.h"

namespace {

constexpr int kProductRows = 64, kProductDepth = 16, kMostProductColumns = 256;

using Warpgroup = std::span<Warp, kWarpsInGroup>;

// Holds each warp until all four are at this instruction, and then runs it once. That tells them nothing of each other.
template <void (*kRun)(Warpgroup, const Instruction&)>
void in_warpgroup(Warp& warp, const Instruction& in, u32) {
  const size_t first = warp.view.warp - warp.view.warp % kWarpsInGroup;
  if (first + kWarpsInGroup > warp.block->warps.size()) throw Fault{"the last warpgroup lacks some of its four warps"};
  const Warpgroup group(&warp.block->warps[first], kWarpsInGroup);
  warp.joined_at = &in;
  warp.is_blocked = true;
  if (!std::ranges::all_of(group, &Warp::joined_at)) return;
  for (Warp& member : group) {
    if (member.joined_at != &in) throw Fault{"the warps of a warpgroup are at different wgmma instructions"};
    member.joined_at = nullptr;
    member.is_blocked = false;
  }
  kRun(group, in);
}

u64 uniform_operand(Warpgroup group, const Instruction& in, int index, u64 mask = ~u64{0}) {
  const u64 first = group[0].operand(in, index)[0];
  u64 differences = 0;
  for (Warp& warp : group) {
    for (const u64 value : warp.operand(in, index)) differences |= value ^ first;
  }
  if (differences & mask) throw Fault{"the threads of a warpgroup give a wgmma different descriptors or scales"};
  return first & mask;
}

bool is_in_flight(const Warp& warp, const RegisterUse& use) {
  return use.product > warp.view.known.products[warp.view.warp];
}

// watch.use registers. It comes before any instruction, but for wgmma and mov, that uses a register of a wgmma.
void watch_use(Warp& warp, const Instruction& in, u32) {
  for (int i = 0; i < in.opcode->count; ++i) {
    RegisterUse& use = warp.register_uses[in.operands[i]];
    if (is_in_flight(warp, use)) throw Fault{"a register of a wgmma is used before wgmma.wait_group"};
    use = {.fences_before = warp.product_fences};
  }
}

// watch.move to, from. The compiler writes such moves freely, and the assembler drops them, so a copy is no use.
void watch_move(Warp& warp, const Instruction& in, u32) {
  RegisterUse &to = warp.register_uses[in.operands[0]], &from = warp.register_uses[in.operands[1]];
  if (is_in_flight(warp, to) && !is_in_flight(warp, from)) {
    throw Fault{"a register of a wgmma is overwritten before wgmma.wait_group"};
  }
  to = from;
}

// `columns` is the N of the product for an accumulator, and 0 for a fragment of A.
void take_registers(Warp& warp, std::span<const int> registers, int columns) {
  for (const int number : registers) {
    RegisterUse& use = warp.register_uses[number];
    if (use.fences_before == warp.product_fences)
      throw Fault{"no wgmma.fence lies between a register's use and a wgmma"};
    if (is_in_flight(warp, use) && use.columns != columns) {
      throw Fault{"a register passes to a wgmma of another shape, or from sums to A, before wgmma.wait_group"};
    }
    use.product = warp.products_issued;
    use.columns = columns;
  }
}

// Gives `visit(outer, k, value)` every element of an operand in shared memory.
template <typename H, typename Visit>
void read_operand(Warpgroup group, u64 descriptor_bits, int outer_size, bool is_mn_major, Visit visit) {
  const MatrixDescriptor descriptor(descriptor_bits);
  Observer all_four = group[0].view;
  for (const Warp& warp : group) all_four.known.keep_shared_with(warp.view.known);
  const auto load = [&](u32 address) {
    std::array<u16, 8> bits;
    std::memcpy(&bits, group[0].block->shared.read_for_product(address, all_four, group[0].products_issued), 16);
    std::array<float, 8> values;
    for (int i = 0; i < 8; ++i) values[i] = H::widen(bits[i]);
    return values;
  };
  for (int outer = 0; outer < outer_size; outer += is_mn_major ? 8 : 1) {
    for (int k = 0; k < kProductDepth; k += is_mn_major ? 1 : 8) {
      if (is_mn_major) {
        const auto values = load(descriptor.mn_major_address(outer, k));
        for (int i = 0; i < 8; ++i) visit(outer + i, k, values[i]);
      } else {
        const auto values = load(descriptor.k_major_address(outer, k));
        for (int i = 0; i < 8; ++i) visit(outer, k + i, values[i]);
      }
    }
  }
}

// Warp w has the rows from 16w. Element i of a lane's fragment is in half i % 2 of its register i / 2.
template <typename H>
void read_fragments(Warpgroup group, const Instruction& in, float (&a)[kProductRows][kProductDepth]) {
  for (int w = 0; w < kWarpsInGroup; ++w) {
    take_registers(group[w], {in.operands + 1, 4}, 0);
    for (int i = 0; i < 8; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = 16 * w + lane / 4 + i / 2 % 2 * 8, k = lane % 4 * 2 + i % 2 + i / 4 * 8;
        a[row][k] = H::widen(group[w].operand(in, 1 + i / 2)[lane] >> i % 2 * 16);
      }
    }
  }
}

// Adds to the two accumulators that hold 8 rows and 8 columns: a lane has row lane / 4, and columns from lane % 4 * 2.
void accumulate(Register& even, Register& odd, const float (*a)[kProductDepth], const float (&b)[kProductDepth][8],
                bool keeps_sums) {
  using Row = float __attribute__((vector_size(32), aligned(4), may_alias));
  Row products[8] = {};
  for (int k = 0; k < kProductDepth; ++k) {
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) products[row] += a[row][k] * *reinterpret_cast<const Row*>(b[k]);
  }
  float pairs[kLanes][2];
  std::memcpy(pairs, products, sizeof pairs);
  const u32 kept_bits = keeps_sums ? ~0u : 0;
  const auto add = [&](u64 sum, float product) {
    return std::bit_cast<u32>(std::bit_cast<float>(u32(sum) & kept_bits) + product);
  };
  for (int lane = 0; lane < kLanes; ++lane) even[lane] = add(even[lane], pairs[lane][0]);
  for (int lane = 0; lane < kLanes; ++lane) odd[lane] = add(odd[lane], pairs[lane][1]);
}

// wgmma.mma_async.m64nNk16 {d}, a, b, scale-d, scale-a, scale-b, trans-a, trans-b
// `a` is a descriptor or four registers, and with registers there is no trans-a.
template <typename H, bool kFromRegisters>
void multiply_in_group(Warpgroup group, const Instruction& in) {
  const int columns = in.opcode->count, b_index = kFromRegisters ? 5 : 2;
  const auto literal = [&](int index) { return int(group[0].operand(in, index)[0]); };
  const std::span<const int> sums(group[0].block->register_lists + in.operands[0], columns / 2);
  for (Warp& warp : group) {
    ++warp.products_issued;
    take_registers(warp, sums, columns);
  }

  alignas(32) float a[kProductRows][kProductDepth], b[kMostProductColumns / 8][kProductDepth][8];
  if constexpr (kFromRegisters) {
    read_fragments<H>(group, in, a);
  } else {
    read_operand<H>(group, uniform_operand(group, in, 1), kProductRows, literal(b_index + 4),
                    [&](int m, int k, float value) { a[m][k] = value; });
  }
  const float sign = literal(b_index + 2) * literal(b_index + 3);
  read_operand<H>(group, uniform_operand(group, in, b_index), columns, literal(b_index + (kFromRegisters ? 4 : 5)),
                  [&](u32 n, int k, float value) { b[n / 8][k][n % 8] = sign * value; });

  // Four accumulators cover 8 columns: two for a warp's upper 8 rows, and two for its lower 8.
  const bool keeps_sums = uniform_operand(group, in, b_index + 1, 1);
  for (int w = 0; w < kWarpsInGroup; ++w) {
    Register* const registers = group[w].registers;
    for (int i = 0; i < columns / 2; i += 2) {
      accumulate(registers[sums[i]], registers[sums[i + 1]], &a[16 * w + i / 2 % 2 * 8], b[i / 4], keeps_sums);
    }
  }
}

void fence_products(Warpgroup group, const Instruction&) {
  for (Warp& warp : group) ++warp.product_fences;
}

void commit_products(Warpgroup group, const Instruction&) {
  for (Warp& warp : group) warp.product_groups.push_back(warp.products_issued);
}

// wgmma.wait_group pending. It waits for all committed groups but the newest `pending`.
void await_products(Warpgroup group, const Instruction& in) {
  for (Warp& warp : group) {
    while (warp.product_groups.size() > warp.operand(in, 0)[0]) {
      warp.view.known.products[warp.view.warp] = warp.product_groups.front();
      warp.product_groups.erase(warp.product_groups.begin());
    }
  }
}

// setmaxnreg count. ptx.py adds the count that each thread starts with. An increase waits for the block to have room.
template <bool kIncreases>
void set_register_count(Warp& warp, const Instruction& in, u32) {
  const int wanted = warp.operand(in, 0)[0], change = wanted - int(warp.operand(in, 1)[0]) - warp.extra_registers;
  if (kIncreases ? change < 0 : change > 0) throw Fault{"setmaxnreg changes the count of registers the wrong way"};
  if (change > warp.block->spare_registers) {
    warp.stalled = true;
    return;
  }
  warp.block->spare_registers -= change;
  warp.extra_registers += change;
}

template <typename H>
void add_products(Opcodes& table, const std::string& type) {
  for (int columns = 8; columns <= kMostProductColumns; columns += 8) {
    const std::string name =
        "wgmma.mma_async.sync.aligned.m64n" + std::to_string(columns) + "k16.f32." + type + "." + type;
    table[name] = {in_warpgroup<multiply_in_group<H, false>>, Flow::kBarrier, columns};
    table[name + ".fragments"] = {in_warpgroup<multiply_in_group<H, true>>, Flow::kBarrier, columns};
  }
}

}  // namespace

// ptx.py adds ".fragments" to a wgmma whose A is in registers.
void add_warpgroup_operations(Opcodes& table) {
  add_products<Float16>(table, "f16");
  add_products<Bfloat16>(table, "bf16");
  table["wgmma.fence.sync.aligned"] = {in_warpgroup<fence_products>, Flow::kBarrier};
  table["wgmma.commit_group.sync.aligned"] = {in_warpgroup<commit_products>, Flow::kBarrier};
  table["wgmma.wait_group.sync.aligned"] = {in_warpgroup<await_products>, Flow::kBarrier};
  table["setmaxnreg.inc.sync.aligned.u32"] = {set_register_count<true>, Flow::kWholeWarp};
  table["setmaxnreg.dec.sync.aligned.u32"] = {set_register_count<false>, Flow::kWholeWarp};
  table["watch.move"] = {watch_move};
  for (int count = 1; count <= kMostOperands; ++count) {
    table["watch.use." + std::to_string(count)] = {.run = watch_use, .count = count};
  }
}
