// The block's 16 named barriers, of which __syncthreads uses the first.
#include <bit>
#include <utility>

#include "machine.h"

namespace {

// Once all have arrived, those that wait go on, and each knows what any of them knew.
void arrive(Warp& warp, u32 name, u32 threads, bool waits) {
  Block& block = *warp.block;
  if (name >= block.named_barriers.size()) throw Fault{"a block has only 16 named barriers"};
  if (!threads || threads % kLanes) throw Fault{"a barrier's count of threads must be a multiple of 32"};
  NamedBarrier& barrier = block.named_barriers[name];
  if (barrier.arrived && barrier.threads != threads) throw Fault{"warps disagree on a barrier's count of threads"};
  if (barrier.arrived >> warp.view.warp & 1) throw Fault{"a warp arrives twice at a barrier before it opens"};
  barrier.threads = threads;
  barrier.arrived |= 1u << warp.view.warp;
  barrier.waiting |= u32{waits} << warp.view.warp;
  warp.is_blocked = waits;
  warp.view.release_to(barrier.known);
  if (u32(std::popcount(barrier.arrived)) * kLanes < threads) return;
  for_lanes(barrier.waiting, [&](int index) {
    Warp& waiting = block.warps[index];
    waiting.view.known.learn(barrier.known);
    waiting.is_blocked = false;
    if (waiting.votes) std::exchange(waiting.votes, nullptr)->fill(barrier.votes);
  });
  barrier = {};
}

u32 all_threads(const Warp& warp) { return warp.block->warps.size() * kLanes; }

// bar.sync name
void await_block(Warp& warp, const Instruction& in, u32) {
  arrive(warp, warp.operand(in, 0)[0], all_threads(warp), true);
}

// bar.sync name, threads, and bar.arrive likewise
template <bool kWaits>
void arrive_among(Warp& warp, const Instruction& in, u32) {
  arrive(warp, warp.operand(in, 0)[0], warp.operand(in, 1)[0], kWaits);
}

// bar.red.popc count, name, predicate. A count of threads may come before the predicate.
template <bool kAmong>
void count_votes(Warp& warp, const Instruction& in, u32) {
  const u32 name = warp.operand(in, 1)[0];
  warp.block->named_barriers[name % 16].votes += std::popcount(lanes_where(warp.operand(in, kAmong ? 3 : 2)));
  warp.votes = &warp.operand(in, 0);
  arrive(warp, name, kAmong ? warp.operand(in, 2)[0] : all_threads(warp), true);
}

// bar.warp.sync members
void join_lanes(Warp& warp, const Instruction& in, u32) {
  if (u32(warp.operand(in, 0)[0]) != kAllLanes) throw Fault{"only __syncwarp over a whole warp is emulated"};
  warp.view.join_lanes();
}

}  // namespace

// ptx.py adds ".among" to a barrier that is given a count of threads.
void add_barriers(Opcodes& table) {
  table["bar.sync"] = {await_block, Flow::kBarrier};
  table["bar.sync.among"] = {arrive_among<true>, Flow::kBarrier};
  table["bar.arrive.among"] = {arrive_among<false>, Flow::kBarrier};
  table["bar.red.popc.u32"] = {count_votes<false>, Flow::kBarrier};
  table["bar.red.popc.u32.among"] = {count_votes<true>, Flow::kBarrier};
  table["bar.warp.sync"] = {join_lanes, Flow::kWholeWarp};
}
