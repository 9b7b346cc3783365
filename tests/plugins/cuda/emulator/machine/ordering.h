// What a warp knows to have happened in its block, as a vector clock. Barriers and mbarriers pass that knowledge on.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

constexpr int kMostWarps = 32, kWarpsInGroup = 4, kMostTransferBarriers = 64;

struct Fault {
  std::string what;
};

struct Knowledge {
  // For each warp, the time up to which its loads and stores of shared memory are over.
  std::array<u32, kMostWarps> accesses = {};
  // The same, for those that a fence.proxy.async followed. Loads and stores go through the generic proxy, and bulk
  // copies and wgmma through the async proxy. The PTX manual orders the two only by that fence.
  std::array<u32, kMostWarps> fenced_accesses = {};
  // For each warp, how many wgmma it has waited for.
  std::array<u32, kMostWarps> products = {};
  // For each mbarrier, how many of its phases have ended.
  std::array<u32, kMostTransferBarriers> phases = {};

  void learn(const Knowledge& other) {
    combine(other, [](u32 a, u32 b) { return std::max(a, b); });
  }

  void keep_shared_with(const Knowledge& other) {
    combine(other, [](u32 a, u32 b) { return std::min(a, b); });
  }

 private:
  template <typename Choose>
  void combine(const Knowledge& other, Choose choose) {
    const auto each = [&](auto& own, const auto& theirs) {
      for (size_t i = 0; i < own.size(); ++i) own[i] = choose(own[i], theirs[i]);
    };
    each(accesses, other.accesses);
    each(fenced_accesses, other.fenced_accesses);
    each(products, other.products);
    each(phases, other.phases);
  }
};

// One warp's view. Its lanes share it, so one lane's arrival or wait at an mbarrier counts for them all.
struct Observer {
  int warp = 0;
  u32 time = 1;
  Knowledge known;

  // Tells a barrier all that the warp knows, and all that it has done.
  void release_to(Knowledge& barrier) {
    barrier.learn(known);
    barrier.accesses[warp] = time++;
  }

  // The warp's lanes have met, as in __syncwarp.
  void join_lanes() { known.accesses[warp] = time++; }

  // The fence covers what is known to be over. If every lane runs it, it covers the warp's own accesses too.
  void fence_proxy(bool in_every_lane) {
    for (int other = 0; other < kMostWarps; ++other) {
      known.fenced_accesses[other] = std::max(known.fenced_accesses[other], known.accesses[other]);
    }
    if (in_every_lane) known.fenced_accesses[warp] = time++;
  }
};
