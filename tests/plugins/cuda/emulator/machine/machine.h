// A PTX interpreter. An instruction is dispatched once for a warp, and works on all its active lanes.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "shared_memory.h"

constexpr int kLanes = 32, kMostOperands = 14;
constexpr u32 kAllLanes = 0xffffffff;
constexpr u64 kParameterWindow = u64{1} << 60;  // Where parameters are among generic addresses.

// Every PTX register has 64 bits a lane here. An instruction reads as many of the low ones as its type has.
struct alignas(64) Register : std::array<u64, kLanes> {};

struct Warp;
struct Instruction;

enum class Flow {
  kPlain,
  kWholeWarp,  // All 32 lanes must reach it together.
  kBranch,
  kBarrier,  // As kWholeWarp, and the other warps then have their turn. It may block this one.
  kExit,
};

struct Opcode {
  void (*run)(Warp&, const Instruction&, u32 lanes) = nullptr;
  Flow flow = Flow::kPlain;
  int count = 1;  // Of elements in a vector, of a tensor's dimensions, or of a wgmma's columns.
};

using Opcodes = std::map<std::string, Opcode>;
void add_arithmetic(Opcodes&);
void add_loads_and_stores(Opcodes&);
void add_warp_operations(Opcodes&);
void add_async_copies(Opcodes&);
void add_barriers(Opcodes&);
void add_warpgroup_operations(Opcodes&);

// As ptx.py writes it. Operands are register numbers in the order of the text, with vectors flattened. A literal is a
// register that never changes, an address is a base and an offset, and a label is the number of an instruction.
// The accumulators of a wgmma are too many, so its first operand is where they start in the kernel's register lists.
struct Instruction {
  const Opcode* opcode;
  int guard;  // -1 for none.
  int guard_is_negated;
  int operands[kMostOperands];
};

struct Allocation {
  u64 begin = 0, end = 0;
  bool written_by_kernel = false;
};

// The allocation that holds all those bytes, or a fault.
Allocation& find_allocation(u64 address, u64 size);
std::map<u64, Allocation>& allocations();

// An mbarrier.
struct TransferBarrier {
  uint8_t number = 0;  // In its block.
  u32 arrivals = 0, pending = 0;
  int64_t bytes_due = 0;
  u32 phase = 0;
  bool fenced = false;                     // Its initialisation is visible to the copy engine.
  u32 phases_needed = 0;                   // For its last bulk copy to have arrived.
  Knowledge arriving = {}, released = {};  // By the arrivals so far, and by those of the phases that have ended.
};

struct NamedBarrier {
  u32 threads = 0;
  u32 arrived = 0, waiting = 0;  // These two are sets of warps.
  u32 votes = 0;
  Knowledge known;
};

struct Block {
  SharedMemory shared;
  const uint8_t* parameters = nullptr;
  u64 parameter_bytes = 0;
  bool overlaps = false;  // It may start before the previous kernel has ended.
  std::map<u32, TransferBarrier> barriers;
  std::array<NamedBarrier, 16> named_barriers;
  std::vector<Warp> warps;
  const int* register_lists = nullptr;
  int spare_registers = 0;  // For each lane, that setmaxnreg has given up.
};

// A cp.async that its thread has not yet waited for.
struct PendingCopy {
  u32 address, group;
};

// The last use of a register that a wgmma may use.
struct RegisterUse {
  u32 fences_before = 0;  // How many wgmma.fence came before its last use by another instruction.
  u32 product = 0;        // The wgmma that has it, counted from 1.
  int columns = 0;
};

struct Warp {
  // Lanes that are at one instruction.
  struct Path {
    int next;
    u32 lanes;
    bool parked = false;
  };

  Block* block = nullptr;
  Register* registers = nullptr;
  Observer view;
  std::vector<Path> paths;
  bool is_blocked = false;          // It waits for other warps, at a barrier or in its warpgroup.
  Register* votes = nullptr;        // Where bar.red leaves its count.
  bool stalled = false;             // Set by an instruction that must be tried again.
  bool suspended = false;           // It waits in mbarrier.try_wait.
  bool timed_out = false;           // That wait now gives up.
  u32 awaited_previous_kernel = 0;  // These two are sets of lanes.
  u32 unfenced_stores = 0;
  std::array<std::vector<PendingCopy>, kLanes> copies;
  std::array<u32, kLanes> copy_groups = {};

  const Instruction* joined_at = nullptr;  // Where it waits for the rest of its warpgroup.
  u32 products_issued = 0, product_fences = 0;
  std::vector<u32> product_groups;  // For each that is committed and not yet awaited, its last wgmma.
  std::vector<RegisterUse> register_uses;
  int extra_registers = 0;  // By setmaxnreg.

  Register& operand(const Instruction& in, int index) { return registers[in.operands[index]]; }
  u64 address(const Instruction& in, int index, int lane) {
    return operand(in, index)[lane] + operand(in, index + 1)[lane];
  }
  void assign(const Instruction& in, int index, const Register& values, u32 lanes);
  void require_previous_kernel(u32 lanes) const {
    if (block->overlaps && (lanes & ~awaited_previous_kernel))
      throw Fault{"global memory is used before griddepcontrol.wait"};
  }
};

template <typename Visit>
void for_lanes(u32 lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
}

inline u32 lanes_where(const Register& predicate) {
  u64 lanes = 0;
  for (u64 lane = 0; lane < kLanes; ++lane) lanes |= (predicate[lane] & 1) << lane;
  return lanes;
}

inline void require_alignment(u64 address, u64 size) {
  if (address & (size - 1)) throw Fault{"misaligned address: it must be a multiple of " + std::to_string(size)};
}
