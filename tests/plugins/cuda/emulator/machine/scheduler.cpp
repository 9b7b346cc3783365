// Runs a grid: its blocks one at a time, and each warp until it has to wait. Also the interface that library.py
// declares.
#include <algorithm>
#include <climits>

#include "machine.h"

void Warp::assign(const Instruction& in, int index, const Register& values, u32 lanes) {
  Register& target = operand(in, index);
  if (lanes == kAllLanes) {
    target = values;
  } else {
    for (u64 lane = 0; lane < kLanes; ++lane) target[lane] = u64{lanes} >> lane & 1 ? values[lane] : target[lane];
  }
}

namespace {

// The first registers, in the order of SPECIAL_REGISTERS in ptx.py. The literals follow them.
enum Special { kThread = 0, kThreads = 1, kBlock = 2, kBlocks = 5, kTimer = 8, kLane = 9, kSpecials = 10 };

constexpr u64 kSecond = 1'000'000'000;  // The timer counts nanoseconds.
constexpr u64 kLongestStandstill = 60 * kSecond;

struct Program {
  std::vector<Instruction> code;
  std::vector<u64> literals;
  int register_count;
  std::vector<int> register_lists;
  std::vector<SharedMemory::Range> shared;       // The last is the dynamic part.
  std::vector<std::vector<Register>> registers;  // For each warp. They are kept, since filling in literals is slow.
};

struct Position {
  u32 block[3];
  int warp, instruction;
} position;

// Joins paths that have met. Returns the one to run, which is the furthest behind, and where it meets another.
Warp::Path* choose_path(Warp& warp, int& meeting) {
  auto& paths = warp.paths;
  std::erase_if(paths, [](const Warp::Path& path) { return !path.lanes; });
  std::sort(paths.begin(), paths.end(), [](const auto& a, const auto& b) { return a.next < b.next; });
  for (size_t i = paths.size(); i-- > 1;) {
    if (paths[i].next != paths[i - 1].next) continue;
    paths[i - 1] = {paths[i].next, paths[i].lanes | paths[i - 1].lanes};
    paths.erase(paths.begin() + i);
  }
  const auto chosen = std::find_if(paths.begin(), paths.end(), [](const auto& path) { return !path.parked; });
  if (chosen == paths.end()) return nullptr;
  meeting = chosen + 1 == paths.end() ? INT_MAX : chosen[1].next;
  return &*chosen;
}

// Runs up to a branch, a wait or the meeting. Returns whether any instruction ran. Sets `yields` at a barrier.
bool run_path(Warp& warp, Warp::Path& path, int meeting, const std::vector<Instruction>& code, bool& yields) {
  for (const int first = path.next; path.next != meeting; ++path.next) {
    const Instruction& in = code[position.instruction = path.next];
    u32 lanes = path.lanes;
    if (in.guard >= 0) lanes &= lanes_where(warp.registers[in.guard]) ^ (in.guard_is_negated ? kAllLanes : 0);
    if (!lanes) continue;
    const Flow flow = in.opcode->flow;
    if (flow == Flow::kBranch || flow == Flow::kExit) {
      if (flow == Flow::kExit && warp.block->overlaps && (lanes & ~warp.awaited_previous_kernel)) {
        throw Fault{"a thread returns before griddepcontrol.wait, so the next kernel may overtake the previous one"};
      }
      path = {path.next + 1, path.lanes & ~lanes};
      if (flow == Flow::kBranch) warp.paths.push_back({in.operands[0], lanes});
      return true;
    }
    if (flow != Flow::kPlain && lanes != kAllLanes) {
      warp.stalled = true;
    } else if (flow == Flow::kBarrier) {
      in.opcode->run(warp, in, lanes);
      ++path.next;
      yields = true;
      return true;
    } else {
      in.opcode->run(warp, in, lanes);
    }
    if (warp.stalled) {
      warp.stalled = false;
      path.parked = true;
      return path.next != first;
    }
  }
  return true;
}

bool run_warp(Warp& warp, const std::vector<Instruction>& code) {
  bool progressed = false, yields = warp.is_blocked;
  warp.suspended = false;
  for (Warp::Path& path : warp.paths) path.parked = false;
  int meeting;
  while (Warp::Path* path = yields ? nullptr : choose_path(warp, meeting)) {
    progressed |= run_path(warp, *path, meeting, code, yields);
  }
  return progressed;
}

void require_work_finished(const Block& block) {
  Knowledge known;
  for (const Warp& warp : block.warps) {
    known.learn(warp.view.known);
    if (known.products[warp.view.warp] < warp.products_issued) throw Fault{"a block ends with a wgmma in flight"};
  }
  for (const auto& [address, barrier] : block.barriers) {
    if (known.phases[barrier.number] < barrier.phases_needed) throw Fault{"a block ends with a bulk copy in flight"};
  }
}

// Time passes only when no warp can go on. Each mbarrier.try_wait then reaches its time limit, and answers "not yet".
void let_waits_time_out(Block& block, u64 now) {
  if (std::ranges::none_of(block.warps, &Warp::suspended)) {
    throw Fault{"deadlock: some threads never get past a barrier, a warp-wide instruction or setmaxnreg"};
  }
  if (now > kLongestStandstill) throw Fault{"the kernel would spin for ever on an mbarrier that never completes"};
  for (Warp& warp : block.warps) {
    warp.timed_out = warp.suspended;
    warp.registers[kTimer].fill(now);
  }
}

void run_block(Block& block, const Program& program) {
  u64 now = 0;
  while (true) {
    bool progressed = false;
    size_t finished = 0;
    for (Warp& warp : block.warps) {
      position.warp = warp.view.warp;
      progressed |= run_warp(warp, program.code);
      finished += warp.paths.empty();
    }
    if (finished == block.warps.size()) return require_work_finished(block);
    if (!progressed) {
      now += kSecond;
      let_waits_time_out(block, now);
    }
  }
}

void start_block(Block& block, Program& program, const u32* grid, u32 threads) {
  block.shared.begin_block(program.shared, threads / kLanes);
  block.register_lists = program.register_lists.data();
  block.spare_registers = 0;
  block.barriers.clear();
  for (NamedBarrier& barrier : block.named_barriers) {
    if (barrier.arrived) barrier = {};
  }
  block.warps.clear();
  block.warps.resize(threads / kLanes);
  for (size_t index = 0; index < block.warps.size(); ++index) {
    if (index == program.registers.size()) {
      auto& added = program.registers.emplace_back(program.register_count);
      for (int lane = 0; lane < kLanes; ++lane) added[kThread][lane] = index * kLanes + lane;
      for (int lane = 0; lane < kLanes; ++lane) added[kLane][lane] = lane;
      for (size_t i = 0; i < program.literals.size(); ++i) added[kSpecials + i].fill(program.literals[i]);
    }
    Warp& warp = block.warps[index];
    warp.block = &block;
    warp.registers = program.registers[index].data();
    warp.view.warp = index;
    if (!program.register_lists.empty()) warp.register_uses.resize(program.register_count);
    warp.paths = {{0, kAllLanes}};
    warp.registers[kThreads].fill(threads);
    warp.registers[kTimer].fill(0);
    for (int axis = 0; axis < 3; ++axis) {
      warp.registers[kBlock + axis].fill(position.block[axis]);
      warp.registers[kBlocks + axis].fill(grid[axis]);
    }
  }
}

Opcodes all_opcodes() {
  Opcodes table;
  for (const auto add : {add_arithmetic, add_loads_and_stores, add_warp_operations, add_async_copies, add_barriers,
                         add_warpgroup_operations}) {
    add(table);
  }
  table["bra"] = table["bra.uni"] = {.flow = Flow::kBranch};
  table["ret"] = {.flow = Flow::kExit};
  table["trap"] = {[](Warp&, const Instruction&, u32) { throw Fault{"the kernel trapped"}; }};
  return table;
}

}  // namespace

extern "C" {

const Opcode* machine_opcode(const char* name) {
  static const Opcodes table = all_opcodes();
  const auto found = table.find(name);
  return found == table.end() ? nullptr : &found->second;
}

void machine_map(u64 address, u64 size) { allocations()[address + size] = {address, address + size}; }
void machine_unmap(u64 address, u64 size) { allocations().erase(address + size); }

Program* machine_load(const Instruction* code, int length, const u64* literals, int literal_count, int registers,
                      const int* lists, int list_length, const SharedMemory::Range* shared, int ranges) {
  return new Program{{code, code + length},
                     {literals, literals + literal_count},
                     registers,
                     {lists, lists + list_length},
                     {shared, shared + ranges},
                     {}};
}

void machine_unload(Program* program) { delete program; }

// Runs the blocks from `first_block` on, numbered with x the fastest.
// Returns null, or what went wrong, with the block's three indices, the warp and the instruction in `where`.
const char* machine_run(Program* program, const u32* grid, u64 first_block, u32 threads, u32 dynamic_bytes,
                        const uint8_t* parameters, u64 parameter_bytes, int overlaps, Position* where) {
  static Block block;
  static std::string fault;
  block.parameters = parameters;
  block.parameter_bytes = parameter_bytes;
  block.overlaps = overlaps;
  program->shared.back().end = program->shared.back().begin + dynamic_bytes;
  try {
    // Backwards, since a kernel that depends on the order most likely expects the other one.
    for (u64 index = u64{grid[0]} * grid[1] * grid[2]; index-- > first_block;) {
      position = {{u32(index % grid[0]), u32(index / grid[0] % grid[1]), u32(index / grid[0] / grid[1])}, 0, 0};
      start_block(block, *program, grid, threads);
      run_block(block, *program);
    }
    return nullptr;
  } catch (const Fault& error) {
    *where = position;
    return (fault = error.what).c_str();
  }
}
}
