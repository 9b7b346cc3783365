// One block's shared memory, with a record for each word of who last wrote and read it.
//
// An epoch is the time between two barriers. Two threads race if they use one word in one epoch and either writes it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "proxy_fences.h"

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

struct Fault {
  std::string what;
};

// For the address of each mbarrier, how many of its phases a warp knows to have ended.
using Phases = std::map<u32, u32>;

class SharedMemory {
 public:
  struct Range {
    u32 begin, end;
  };

  // Whatever the block before left counts as never written.
  void begin_block(const std::vector<Range>& ranges) {
    ranges_ = ranges;
    if (bytes_.size() < ranges.back().end + 4) {
      bytes_.resize(ranges.back().end + 4);
      words_.resize(bytes_.size() / 4 + 1);
    }
    first_epoch_ = ++epoch_;
    fences_.begin_block(words_.size());
  }

  // The accesses that follow are this warp's.
  void switch_to_warp(int warp) { warp_ = warp; }

  // A fence.proxy.async in every lane of the warp covers what the warp has used.
  void fence_warp() { fences_.fence(warp_); }

  // One in a single thread covers, for that thread's bulk copies, what any thread used before the last barrier.
  void fence_thread(u16 thread) { fence_epochs_[thread] = epoch_; }

  void pass_barrier() { ++epoch_; }

  const uint8_t* read(u32 address, u32 size, u16 thread, const Phases& phases) {
    for_words(address, size, [&](Word& word) {
      if (word.written < first_epoch_) throw Fault{"shared memory is read before it is written"};
      if (word.writer == kCopying) throw Fault{"shared memory is read before cp.async.wait_group"};
      if (word.writer == kCopyEngine) {
        require_arrival(word, phases);
      } else if (word.written == epoch_ && word.writer != thread) {
        throw Fault{"race: shared memory is read with no barrier after another thread's write"};
      }
      word.reader = word.read == epoch_ && word.reader != thread ? kSeveral : thread;
      word.read = epoch_;
      fences_.note_use(index_of(word), warp_);
    });
    return &bytes_[address];
  }

  uint8_t* write(u32 address, u32 size, u16 thread, const Phases& phases) {
    return claim(address, size, thread, phases, {.writer = thread});
  }

  // Atomics race with plain accesses, but not with each other.
  uint8_t* update(u32 address, u32 size, const Phases& phases) {
    read(address, size, kAtomics, phases);
    return write(address, size, kAtomics, phases);
  }

  uint8_t* start_copy(u32 address, u32 size, u16 thread, const Phases& phases) {
    return claim(address, size, thread, phases, {.writer = kCopying});
  }

  // From here on the copy is a write by its thread.
  void finish_copy(u32 address, u32 size, u16 thread) {
    for_words(address, size, [&](Word& word) { word = {.written = epoch_, .writer = thread}; });
  }

  uint8_t* start_bulk_copy(u32 address, u32 size, u16 thread, const Phases& phases, u32 barrier, u32 phase) {
    bool is_fenced = true;
    for_words(address, size, [&](Word& word) {
      is_fenced &= fences_.is_fenced(index_of(word)) || fence_epochs_[thread] > std::max(word.read, word.written);
    });
    // A race is reported first, since a fence would not mend it.
    uint8_t* target =
        claim(address, size, kCopyEngine, phases, {.writer = kCopyEngine, .barrier = barrier, .phase = phase});
    if (!is_fenced) throw Fault{"a bulk copy refills shared memory with no fence.proxy.async after its last use"};
    return target;
  }

 private:
  enum : u16 { kSeveral = 2000, kAtomics, kCopying, kCopyEngine };  // Beside thread numbers.

  struct Word {
    u64 written = 0, read = 0;  // Epochs.
    u16 writer = 0, reader = 0;
    u32 barrier = 0, phase = 0;  // Of a bulk copy.
  };

  u32 index_of(const Word& word) const { return &word - words_.data(); }

  template <typename Visit>
  void for_words(u32 address, u32 size, Visit visit) {
    for (const Range& range : ranges_) {
      if (address < range.begin || u64{address} + size > range.end) continue;
      for (u32 word = address / 4; word <= (address + size - 1) / 4; ++word) visit(words_[word]);
      return;
    }
    throw Fault{"shared address " + std::to_string(address) + " is out of bounds"};
  }

  uint8_t* claim(u32 address, u32 size, u16 thread, const Phases& phases, Word after) {
    after.written = epoch_;
    for_words(address, size, [&](Word& word) {
      if (word.read == epoch_ && word.reader != thread) {
        throw Fault{"race: shared memory is written with no barrier after another thread's read"};
      }
      if (word.written >= first_epoch_) {
        if (word.writer == kCopying) throw Fault{"shared memory is written under a cp.async in flight"};
        if (word.writer == kCopyEngine) {
          require_arrival(word, phases);
        } else if (word.written == epoch_ && word.writer != thread) {
          throw Fault{"race: two threads write one word of shared memory"};
        }
      }
      word = after;
      if (thread != kCopyEngine) fences_.note_use(index_of(word), warp_);
    });
    return &bytes_[address];
  }

  static void require_arrival(const Word& word, const Phases& phases) {
    const auto seen = phases.find(word.barrier);
    if (seen == phases.end() || seen->second <= word.phase) {
      throw Fault{"shared memory is used before the mbarrier of its bulk copy was waited for"};
    }
  }

  std::vector<Range> ranges_;
  std::vector<uint8_t> bytes_;
  std::vector<Word> words_;
  u64 epoch_ = 0, first_epoch_ = 0;
  int warp_ = 0;
  ProxyFences fences_;
  std::array<u64, 1024> fence_epochs_ = {};  // Of each thread's last fence.proxy.async.
};
