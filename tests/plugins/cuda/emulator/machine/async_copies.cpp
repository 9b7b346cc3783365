// cp.async, mbarriers and bulk tensor copies. Data moves at once, but may not be used until it has been waited for.
#include <cstring>
#include <utility>

#include "machine.h"

namespace {

// cp.async [to], [from], 16, bytes that are read
void start_copy(Warp& warp, const Instruction& in, u32 lanes) {
  warp.require_previous_kernel(lanes);
  for_lanes(lanes, [&](int lane) {
    const u32 to = warp.address(in, 0, lane), bytes = warp.operand(in, 5)[lane];
    const u64 from = warp.address(in, 2, lane);
    if (bytes > 16) throw Fault{"cp.async reads more than it writes"};
    require_alignment(to | from, 16);
    find_allocation(from, bytes);
    uint8_t* target = warp.block->shared.start_copy(to, 16, warp.view, lane);
    std::memset(target, 0, 16);
    std::memcpy(target, reinterpret_cast<const void*>(from), bytes);
    warp.copies[lane].push_back({to, warp.copy_groups[lane]});
  });
}

void commit_copies(Warp& warp, const Instruction&, u32 lanes) {
  for_lanes(lanes, [&](int lane) { ++warp.copy_groups[lane]; });
}

void await_copies(Warp& warp, const Instruction& in, u32 lanes) {
  for_lanes(lanes, [&](int lane) {
    std::erase_if(warp.copies[lane], [&](const PendingCopy& copy) {
      const bool is_due = copy.group + warp.operand(in, 0)[lane] < warp.copy_groups[lane];
      if (is_due) warp.block->shared.finish_copy(copy.address, 16, warp.view, lane);
      return is_due;
    });
  });
}

// Using a barrier counts as reading it, so that its initialisation must come first, by the usual rules.
TransferBarrier& barrier_at(Warp& warp, u32 address, int lane) {
  warp.block->shared.read(address, 8, warp.view, lane);
  const auto found = warp.block->barriers.find(address);
  if (found == warp.block->barriers.end()) throw Fault{"an mbarrier is used before mbarrier.init"};
  return found->second;
}

void end_phase_if_complete(TransferBarrier& barrier) {
  if (barrier.pending || barrier.bytes_due) return;
  barrier.pending = barrier.arrivals;
  barrier.released = barrier.arriving;
  barrier.released.phases[barrier.number] = ++barrier.phase;
}

void initialize_barrier(Warp& warp, const Instruction& in, u32 lanes) {
  for_lanes(lanes, [&](int lane) {
    const u32 address = warp.address(in, 0, lane), arrivals = warp.operand(in, 2)[lane];
    require_alignment(address, 8);
    warp.block->shared.write(address, 8, warp.view, lane);
    auto& barriers = warp.block->barriers;
    if (barriers.contains(address)) throw Fault{"an mbarrier is initialised twice"};
    if (barriers.size() == kMostTransferBarriers) throw Fault{"only 64 mbarriers in a block are emulated"};
    barriers.insert({address, {.number = uint8_t(barriers.size()), .arrivals = arrivals, .pending = arrivals}});
  });
}

void fence_proxy(Warp& warp, const Instruction&, u32 lanes) {
  for (auto& [address, barrier] : warp.block->barriers) barrier.fenced = true;
  warp.view.fence_proxy(lanes == kAllLanes);
}

void arrive_at(Warp& warp, u32 address, int lane, u32 bytes) {
  TransferBarrier& barrier = barrier_at(warp, address, lane);
  if (!barrier.pending--) throw Fault{"an mbarrier has more arrivals than it was made for"};
  barrier.bytes_due += bytes;
  warp.view.release_to(barrier.arriving);
  end_phase_if_complete(barrier);
}

// mbarrier.arrive _, [barrier], and with .expect_tx also the bytes
template <bool kExpects>
void arrive_and_expect(Warp& warp, const Instruction& in, u32 lanes) {
  for_lanes(lanes, [&](int lane) {
    arrive_at(warp, warp.address(in, 1, lane), lane, kExpects ? warp.operand(in, 3)[lane] : 0);
  });
}

// cp.async.mbarrier.arrive.noinc [barrier]. The thread arrives once its earlier cp.async have.
void arrive_after_copies(Warp& warp, const Instruction& in, u32 lanes) {
  for_lanes(lanes, [&](int lane) {
    for (const PendingCopy& copy : warp.copies[lane])
      warp.block->shared.finish_copy(copy.address, 16, warp.view, SharedMemory::kSeveralLanes);
    warp.copies[lane].clear();
    arrive_at(warp, warp.address(in, 0, lane), lane, 0);
  });
}

// mbarrier.try_wait.parity done, [barrier], parity. It suspends the lanes until the phase ends or their time is up.
void await_phase(Warp& warp, const Instruction& in, u32 lanes) {
  const bool timed_out = std::exchange(warp.timed_out, false);
  u64 last_wait = ~u64{0};
  bool has_ended = false;
  for_lanes(lanes, [&](int lane) {
    const u32 address = warp.address(in, 1, lane), parity = warp.operand(in, 3)[lane];
    if (const u64 wait = u64{address} << 32 | parity; wait != last_wait) {  // Mostly all lanes wait for the same.
      last_wait = wait;
      const TransferBarrier& barrier = barrier_at(warp, address, lane);
      has_ended = barrier.phase % 2 != parity;
      if (has_ended) warp.view.known.learn(barrier.released);
    }
    warp.operand(in, 0)[lane] = has_ended;
    if (!has_ended && !timed_out) warp.stalled = warp.suspended = true;
  });
}

// As tensor_maps.py writes it.
struct TensorMap {
  char magic[8];
  u64 flags, address, sizes[5], strides[4];
  u16 box[5];  // For im2col: channels, then pixels.
  int16_t lower_corner[3], upper_corner[3];
  uint8_t steps[5], rank, element_bytes, swizzle_bytes, is_im2col, fills_nan;
};

using Point = std::array<int64_t, 5>;

// Where each row of a tiled box starts. Dimension 1 is the fastest.
std::vector<Point> tiled_rows(const TensorMap& map, const Point& corner) {
  std::vector<Point> rows = {corner};
  for (int axis = 1; axis < map.rank; ++axis) {
    const size_t inner_rows = rows.size();
    for (int offset = map.steps[axis]; offset < map.box[axis]; offset += map.steps[axis]) {
      for (size_t i = 0; i < inner_rows; ++i) {
        rows.push_back(rows[i]);
        rows.back()[axis] += offset;
      }
    }
  }
  return rows;
}

// The filter's base walks through the box between the corners, image after image. Each pixel is that base plus the tap.
std::vector<Point> im2col_rows(const TensorMap& map, Point base, const Point& tap) {
  const auto end = [&](int axis) { return int64_t(map.sizes[axis]) + map.upper_corner[axis - 1]; };
  const int image_axis = map.rank - 1;
  std::vector<Point> rows;
  while (rows.size() < map.box[1]) {
    rows.push_back(base);
    for (int axis = 1; axis < image_axis; ++axis) {
      if (base[axis] < map.lower_corner[axis - 1] || base[axis] >= end(axis))
        throw Fault{"the im2col base is outside its box"};
      rows.back()[axis] += tap[axis];
    }
    int axis = 1;
    for (; axis < image_axis && (base[axis] += map.steps[axis]) >= end(axis); ++axis)
      base[axis] = map.lower_corner[axis - 1];
    if (axis == image_axis) ++base[axis];
  }
  return rows;
}

void fetch_row(const TensorMap& map, const Point& start, std::vector<uint8_t>& row) {
  std::fill(row.begin(), row.end(), map.fills_nan ? 0xff : 0);
  u64 address = map.address;
  for (int axis = 1; axis < map.rank; ++axis) {
    if (u64(start[axis]) >= map.sizes[axis]) return;
    address += start[axis] * map.strides[axis - 1];
  }
  const int64_t first = std::max<int64_t>(start[0], 0), end = std::min<int64_t>(start[0] + map.box[0], map.sizes[0]);
  if (first >= end) return;
  address += first * map.element_bytes;
  find_allocation(address, (end - first) * map.element_bytes);
  std::memcpy(&row[(first - start[0]) * map.element_bytes], reinterpret_cast<void*>(address),
              (end - first) * map.element_bytes);
}

// On a card this fault comes only now and then. Here it always does.
void require_room_for_bit_85(const TensorMap& map) {
  u64 span = map.sizes[0] * map.element_bytes;
  for (int axis = 1; axis < map.rank; ++axis) span += (map.sizes[axis] - 1) * map.strides[axis - 1];
  const bool has_bit_85 = map.flags >> (85 - 64) & 1;
  if (has_bit_85 && span < 128 * 1024) throw Fault{"illegal address: bit 85 is set for a tensor of under 128 KiB"};
}

TensorMap read_map(const Block& block, u64 address) {
  require_alignment(address, 64);
  const u64 offset = address - kParameterWindow;
  if (offset >= block.parameter_bytes) find_allocation(address, 128);
  TensorMap map;
  std::memcpy(&map, offset < block.parameter_bytes ? block.parameters + offset : reinterpret_cast<uint8_t*>(address),
              sizeof map);
  if (std::memcmp(map.magic, "TENSMAP", 8)) throw Fault{"not a tensor map, or one of a kind that is not emulated"};
  require_room_for_bit_85(map);
  return map;
}

// cp.async.bulk.tensor [to], [map, {coordinates}], [barrier], {im2col offsets}
template <bool kIm2col>
void copy_box(Warp& warp, const Instruction& in, u32 lanes) {
  warp.require_previous_kernel(lanes);
  const int rank = in.opcode->count;
  for_lanes(lanes, [&](int lane) {
    const TensorMap map = read_map(*warp.block, warp.address(in, 2, lane));
    if (map.rank != rank || map.is_im2col != kIm2col) throw Fault{"the tensor map is of another rank or mode"};
    u32 to = warp.address(in, 0, lane);
    const u32 barrier_address = warp.address(in, 4 + rank, lane);
    TransferBarrier& barrier = barrier_at(warp, barrier_address, lane);
    if (!barrier.fenced) throw Fault{"a bulk copy uses an mbarrier with no fence.proxy.async after its init"};
    Point corner = {}, tap = {};
    for (int axis = 0; axis < rank; ++axis) corner[axis] = int32_t(warp.operand(in, 4 + axis)[lane]);
    for (int axis = 1; kIm2col && axis < rank - 1; ++axis) tap[axis] = u16(warp.operand(in, 5 + rank + axis)[lane]);
    require_alignment(to, 128);
    require_alignment(corner[0] * map.element_bytes, 16);

    std::vector<uint8_t> row(map.box[0] * map.element_bytes);
    // A swizzle of 16 << n bytes XORs the n address bits from bit 7 into those from bit 4.
    const u32 swizzled_bits = map.swizzle_bytes ? map.swizzle_bytes - 16 : 0;
    for (const Point& start : kIm2col ? im2col_rows(map, corner, tap) : tiled_rows(map, corner)) {
      fetch_row(map, start, row);
      for (size_t at = 0; at < row.size(); at += 16, to += 16) {
        const u32 place = to ^ (to >> 3 & swizzled_bits);
        uint8_t* target = warp.block->shared.start_bulk_copy(place, 16, warp.view, barrier.number, barrier.phase);
        std::memcpy(target, &row[at], 16);
      }
      barrier.bytes_due -= row.size();
    }
    barrier.phases_needed = barrier.phase + 1;
    end_phase_if_complete(barrier);
  });
}

}  // namespace

void add_async_copies(Opcodes& table) {
  table["cp.async.cg.shared.global"] = {start_copy};
  table["cp.async.commit_group"] = {commit_copies};
  table["cp.async.wait_group"] = {await_copies};
  table["fence.proxy.async"] = table["fence.proxy.async.shared::cta"] = {fence_proxy};
  table["mbarrier.init.shared::cta.b64"] = {initialize_barrier};
  table["mbarrier.arrive.expect_tx.shared::cta.b64"] = {arrive_and_expect<true>};
  table["mbarrier.arrive.shared::cta.b64"] = {arrive_and_expect<false>};
  table["cp.async.mbarrier.arrive.noinc.shared::cta.b64"] = {arrive_after_copies};
  table["prefetch.tensormap"] = {[](Warp& warp, const Instruction& in, u32 lanes) {
    for_lanes(lanes, [&](int lane) { read_map(*warp.block, warp.address(in, 0, lane)); });
  }};
  table["mbarrier.try_wait.parity.shared::cta.b64"] = {await_phase};
  for (int rank = 1; rank <= 5; ++rank) {
    const std::string head = "cp.async.bulk.tensor." + std::to_string(rank) + "d.shared::cta.global.";
    table[head + "tile.mbarrier::complete_tx::bytes"] = {.run = copy_box<false>, .count = rank};
    table[head + "im2col.mbarrier::complete_tx::bytes"] = {.run = copy_box<true>, .count = rank};
  }
}
