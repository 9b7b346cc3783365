// One block's shared memory, with a record for each word of who last wrote it and who has read it since.
//
// Two threads race if they use one word, either writes it, and the later does not know that the earlier is done.
#pragma once

#include <bit>
#include <vector>

#include "ordering.h"

class SharedMemory {
 public:
  struct Range {
    u32 begin, end;
  };

  static constexpr uint8_t kSeveralLanes = 32;  // In place of a lane's number.

  // Whatever the block before left counts as never written.
  void begin_block(const std::vector<Range>& ranges, int warps) {
    ranges_ = ranges;
    if (bytes_.size() < ranges.back().end + 4) {
      bytes_.resize(ranges.back().end + 4);
      words_.resize(bytes_.size() / 4 + 1);
    }
    for (int warp = 0; warp < warps; ++warp) {
      reads_[warp].resize(words_.size());
      product_reads_[warp / kWarpsInGroup].resize(words_.size() / 4 + 1);
    }
    ++block_;
  }

  const uint8_t* read(u32 address, u32 size, const Observer& by, uint8_t lane) {
    for_words(address, size, [&](Word& word, u32 index) {
      require_readable(word, by, lane);
      if (word.has_atomics) require_reads_over(word, index, by, lane, Among::kAtomics);
      note_read(word, index, by, lane);
    });
    return &bytes_[address];
  }

  uint8_t* write(u32 address, u32 size, const Observer& by, uint8_t lane) {
    return claim(address, size, by, lane, written_by(by, lane));
  }

  // Atomics race with plain accesses, but not with each other. So they are recorded as reads of their own kind.
  uint8_t* update(u32 address, u32 size, const Observer& by) {
    for_words(address, size, [&](Word& word, u32 index) {
      require_readable(word, by, kAtomic);
      require_reads_over(word, index, by, kAtomic, Among::kLoads);
      word.has_atomics = true;
      word.readers |= 1u << by.warp;
      reads_[by.warp][index] = {by.time, kAtomic};
    });
    return &bytes_[address];
  }

  uint8_t* start_copy(u32 address, u32 size, const Observer& by, uint8_t lane) {
    return claim(address, size, by, lane, written_by(by, kCopying));
  }

  // From here on the copy is a write by its thread.
  void finish_copy(u32 address, u32 size, const Observer& by, uint8_t lane) {
    for_words(address, size, [&](Word& word, u32) { word = written_by(by, lane); });
  }

  uint8_t* start_bulk_copy(u32 address, u32 size, const Observer& by, uint8_t barrier, u32 phase) {
    bool is_fenced = true;
    for_words(address, size, [&](const Word& word, u32 index) {
      if (word.block != block_) return;
      is_fenced &= word.lane == kCopyEngine || word.time <= by.known.fenced_accesses[word.source];
      for_bits(word.readers,
               [&](int warp) { is_fenced &= reads_[warp][index].time <= by.known.fenced_accesses[warp]; });
    });
    // A race is reported first, since a fence would not mend it.
    const Word after = {.block = block_, .time = phase, .source = barrier, .lane = kCopyEngine};
    uint8_t* target = claim(address, size, by, kCopyEngine, after);
    if (!is_fenced) throw Fault{"a bulk copy refills shared memory with no fence.proxy.async after its last use"};
    return target;
  }

  // Sixteen bytes of an operand of a warpgroup's wgmma, which is its `product`th. `by` knows what all four warps do.
  const uint8_t* read_for_product(u32 address, const Observer& by, u32 product) {
    const int group = by.warp / kWarpsInGroup;
    for_words(address, 16, [&](Word& word, u32) {
      require_readable(word, by, kSeveralLanes);
      if (word.lane != kCopyEngine && word.time > by.known.fenced_accesses[word.source]) {
        throw Fault{"a wgmma reads shared memory with no fence.proxy.async after its write"};
      }
      word.product_groups |= 1 << group;
    });
    product_reads_[group][address / 16] = product;
    return &bytes_[address];
  }

 private:
  enum : uint8_t { kAtomic = kSeveralLanes + 1, kCopying, kCopyEngine };  // Also in place of a lane's number.
  enum class Among { kLoads, kAtomics, kAll };

  struct Word {
    u32 block = 0;
    u32 time = 0;                // Of the write: its warp's time, or the phase of a bulk copy.
    u32 readers = 0;             // A bit for each warp.
    uint8_t source = 0;          // The warp that wrote it, or the mbarrier of a bulk copy.
    uint8_t lane = 0;            // That wrote it.
    uint8_t product_groups = 0;  // A bit for each warpgroup that read it by wgmma.
    bool has_atomics = false;
  };

  // A warp's last of a word.
  struct Read {
    u32 time;
    uint8_t lane;
  };

  template <typename Visit>
  static void for_bits(u32 bits, Visit visit) {
    for (; bits; bits &= bits - 1) visit(std::countr_zero(bits));
  }

  template <typename Visit>
  void for_words(u32 address, u32 size, Visit visit) {
    for (const Range& range : ranges_) {
      if (address < range.begin || u64{address} + size > range.end) continue;
      for (u32 index = address / 4; index <= (address + size - 1) / 4; ++index) visit(words_[index], index);
      return;
    }
    throw Fault{"shared address " + std::to_string(address) + " is out of bounds"};
  }

  Word written_by(const Observer& by, uint8_t lane) const {
    return {.block = block_, .time = by.time, .source = uint8_t(by.warp), .lane = lane};
  }

  // Whether an access is known to be over, or was this same thread's.
  static bool is_over(int warp, u32 time, uint8_t its_lane, const Observer& by, uint8_t lane) {
    return time <= by.known.accesses[warp] || (warp == by.warp && its_lane == lane && lane < kSeveralLanes);
  }

  static void require_arrival(const Word& word, const Observer& by) {
    if (by.known.phases[word.source] <= word.time) {
      throw Fault{"shared memory is used before the mbarrier of its bulk copy was waited for"};
    }
  }

  [[gnu::always_inline]] void require_readable(const Word& word, const Observer& by, uint8_t lane) const {
    if (word.block != block_) throw Fault{"shared memory is read before it is written"};
    if (word.lane == kCopyEngine) return require_arrival(word, by);
    if (word.lane == kCopying) throw Fault{"shared memory is read before cp.async.wait_group"};
    if (!is_over(word.source, word.time, word.lane, by, lane)) {
      throw Fault{"race: shared memory is read with no barrier after another thread's write"};
    }
  }

  void note_read(Word& word, u32 index, const Observer& by, uint8_t lane) {
    Read& last = reads_[by.warp][index];
    const bool joins_others = word.readers >> by.warp & 1 && !is_over(by.warp, last.time, last.lane, by, lane);
    last = {by.time, joins_others ? kSeveralLanes : lane};
    word.readers |= 1u << by.warp;
  }

  void require_reads_over(const Word& word, u32 index, const Observer& by, uint8_t lane, Among among) const {
    for_bits(word.readers, [&](int warp) {
      const Read& read = reads_[warp][index];
      const bool is_atomic = read.lane == kAtomic;
      if (among == (is_atomic ? Among::kLoads : Among::kAtomics) || is_over(warp, read.time, read.lane, by, lane))
        return;
      if (is_atomic) throw Fault{"race: shared memory is used with no barrier after an atomic"};
      throw Fault{"race: shared memory is written with no barrier after another thread's read"};
    });
  }

  void require_products_over(const Word& word, u32 index, const Observer& by) const {
    for_bits(word.product_groups, [&](int group) {
      for (int warp = group * kWarpsInGroup; warp < (group + 1) * kWarpsInGroup; ++warp) {
        if (by.known.products[warp] < product_reads_[group][index / 4]) {
          throw Fault{"shared memory is written while a wgmma may still read it"};
        }
      }
    });
  }

  uint8_t* claim(u32 address, u32 size, const Observer& by, uint8_t lane, const Word& after) {
    for_words(address, size, [&](Word& word, u32 index) {
      if (word.block == block_) {
        require_reads_over(word, index, by, lane, Among::kAll);
        require_products_over(word, index, by);
        if (word.lane == kCopying) throw Fault{"shared memory is written under a cp.async in flight"};
        if (word.lane == kCopyEngine) {
          require_arrival(word, by);
        } else if (!is_over(word.source, word.time, word.lane, by, lane)) {
          throw Fault{"race: two threads write one word of shared memory"};
        }
      }
      word = after;
    });
    return &bytes_[address];
  }

  std::vector<Range> ranges_;
  std::vector<uint8_t> bytes_;
  std::vector<Word> words_;
  u32 block_ = 0;  // Counts the blocks that have run.
  std::array<std::vector<Read>, kMostWarps> reads_;
  // For each warpgroup and each 16 bytes, the last wgmma that read them.
  std::array<std::vector<u32>, kMostWarps / kWarpsInGroup> product_reads_;
};
