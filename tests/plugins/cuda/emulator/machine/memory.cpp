// Loads, stores, atomics and fences, each checked for bounds and alignment.
#include <cstring>

#include "machine.h"

std::map<u64, Allocation>& allocations() {
  static std::map<u64, Allocation> by_end;
  return by_end;
}

Allocation& find_allocation(u64 address, u64 size) {
  const auto found = allocations().upper_bound(address);
  if (found == allocations().end() || address < found->second.begin || address + size > found->second.end) {
    throw Fault{"global address is out of bounds, or in memory that was freed"};
  }
  return found->second;
}

namespace {

// kReadOnly is global memory that is loaded as weights are. That may come before griddepcontrol.wait.
enum class Space { kParameters, kShared, kGlobal, kReadOnly };

// Checks the addresses of one instruction. Its lanes mostly share an allocation, which is then looked up once.
template <Space kSpace, bool kWrites>
class Access {
 public:
  Access(Warp& warp, u32 lanes) : warp_(warp) {
    if (kSpace == Space::kGlobal) warp.require_previous_kernel(lanes);
    if (kSpace == Space::kGlobal && kWrites) warp.unfenced_stores |= lanes;
  }

  uint8_t* at(u64 address, u32 size, int lane) {
    require_alignment(address, size);
    Block& block = *warp_.block;
    if constexpr (kSpace == Space::kParameters) {
      if (address + size > block.parameter_bytes) throw Fault{"parameter address is out of bounds"};
      return const_cast<uint8_t*>(block.parameters + address);
    } else if constexpr (kSpace == Space::kShared) {
      if (kWrites) return block.shared.write(address, size, warp_.view, lane);
      return const_cast<uint8_t*>(block.shared.read(address, size, warp_.view, lane));
    }
    if (!last_ || address < last_->begin || address + size > last_->end) last_ = &find_allocation(address, size);
    if (kSpace == Space::kReadOnly && block.overlaps && last_->written_by_kernel) {
      throw Fault{"a read-only load is of memory that kernels write, in a launch that overlaps them"};
    }
    last_->written_by_kernel |= kWrites;
    return reinterpret_cast<uint8_t*>(address);
  }

 private:
  Warp& warp_;
  Allocation* last_ = nullptr;
};

template <Space kSpace, typename T>
void load(Warp& warp, const Instruction& in, u32 lanes) {
  const int count = in.opcode->count;
  Access<kSpace, false> access(warp, lanes);
  for_lanes(lanes, [&](int lane) {
    const uint8_t* from = access.at(warp.address(in, count, lane), count * sizeof(T), lane);
    for (int i = 0; i < count; ++i) {
      T value;
      std::memcpy(&value, from + i * sizeof(T), sizeof(T));
      warp.operand(in, i)[lane] = value;
    }
  });
}

template <Space kSpace, typename T>
void store(Warp& warp, const Instruction& in, u32 lanes) {
  const int count = in.opcode->count;
  Access<kSpace, true> access(warp, lanes);
  for_lanes(lanes, [&](int lane) {
    uint8_t* to = access.at(warp.address(in, 0, lane), count * sizeof(T), lane);
    for (int i = 0; i < count; ++i) {
      const T value = warp.operand(in, 2 + i)[lane];
      std::memcpy(to + i * sizeof(T), &value, sizeof(T));
    }
  });
}

template <typename T>
void add_type(Opcodes& table, const std::string& type) {
  for (const int count : {1, 2, 4}) {
    const std::string tail = (count > 1 ? ".v" + std::to_string(count) : "") + "." + type;
    const auto add = [&](const char* head, auto run) { table[head + tail] = {.run = run, .count = count}; };
    add("ld.param", load<Space::kParameters, T>);
    add("ld.shared", load<Space::kShared, T>);
    add("st.shared", store<Space::kShared, T>);
    // The only generic addresses that these take are global ones.
    for (const char* head : {"ld", "ld.global", "ld.global.cg"}) add(head, load<Space::kGlobal, T>);
    for (const char* head : {"st", "st.global"}) add(head, store<Space::kGlobal, T>);
    for (const char* head : {"ld.global.nc", "ld.global.L1::no_allocate"}) add(head, load<Space::kReadOnly, T>);
  }
}

// A global counter is how one block tells another that its results are ready, so they must be visible by then.
void increment_global(Warp& warp, const Instruction& in, u32 lanes) {
  for (const Warp& other : warp.block->warps) {
    if (other.unfenced_stores) throw Fault{"a global atomic follows this block's stores with no fence"};
  }
  Access<Space::kGlobal, false> access(warp, lanes);
  for_lanes(lanes, [&](int lane) {
    u32& counter = *reinterpret_cast<u32*>(access.at(warp.address(in, 1, lane), 4, lane));
    const u32 before = counter;
    counter = before >= u32(warp.operand(in, 3)[lane]) ? 0 : before + 1;
    warp.operand(in, 0)[lane] = before;
  });
}

// atom.shared before, [address], value
template <typename T, typename Combine>
void update_shared(Warp& warp, const Instruction& in, u32 lanes) {
  for_lanes(lanes, [&](int lane) {
    const u32 address = warp.address(in, 1, lane);
    require_alignment(address, sizeof(T));
    T& stored = *reinterpret_cast<T*>(warp.block->shared.update(address, sizeof(T), warp.view));
    const T before = stored;
    stored = Combine{}(before, T(warp.operand(in, 3)[lane]));
    warp.operand(in, 0)[lane] = before;
  });
}

template <typename T>
void add_shared_atomics(Opcodes& table, const std::string& type) {
  const auto add = [&](const std::string& name, auto combine) {
    table["atom.shared." + name] = {update_shared<T, decltype(combine)>};
  };
  add("add." + type, [](T a, T b) { return T(u64(a) + u64(b)); });
  add("min." + type, [](T a, T b) { return std::min(a, b); });
  add("max." + type, [](T a, T b) { return std::max(a, b); });
  add("or.b" + type.substr(1), [](T a, T b) { return a | b; });
}

}  // namespace

void add_loads_and_stores(Opcodes& table) {
  for (const char* type : {"u8", "b8"}) add_type<uint8_t>(table, type);
  add_type<int8_t>(table, "s8");
  add_type<int16_t>(table, "s16");
  add_type<int32_t>(table, "s32");
  for (const char* type : {"u16", "b16"}) add_type<u16>(table, type);
  for (const char* type : {"u32", "b32", "f32"}) add_type<u32>(table, type);
  for (const char* type : {"u64", "b64"}) add_type<u64>(table, type);
  table["atom.global.inc.u32"] = {increment_global};
  add_shared_atomics<int32_t>(table, "s32");
  add_shared_atomics<u32>(table, "u32");
  add_shared_atomics<u64>(table, "u64");
  table["membar.gl"] = {[](Warp& warp, const Instruction&, u32 lanes) { warp.unfenced_stores &= ~lanes; }};
  table["griddepcontrol.wait"] = {
      [](Warp& warp, const Instruction&, u32 lanes) { warp.awaited_previous_kernel |= lanes; }};
  table["griddepcontrol.launch_dependents"] = {[](Warp&, const Instruction&, u32) {}};
}
