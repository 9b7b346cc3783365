// Fetches the keys and values of later segments, a few lines at a time, while attention computes this one.
//
// A core reads memory fastest from several long streams at once. So there are four: the keys and the values of two
// runs of tiles. Attention has about as much arithmetic as memory has time for, so they advance at the same pace.
#pragma once

#include "simd/vector.h"

namespace tp {

class Prefetcher {
 public:
  static constexpr int kRuns = 2;

  // The addresses of one tile of keys from each run.
  struct Tiles {
    uintptr_t of[kRuns];
  };

  Prefetcher() = default;
  Prefetcher(const Tiles* tiles, int count, int64_t tile_bytes, uintptr_t keys_to_values)
      : next_(tiles), end_(tiles + count), tile_bytes_(tile_bytes), keys_to_values_(keys_to_values) {}

  // Fetches the next kBytes of each stream.
  template <int kBytes>
  TP_INLINE void advance() {
    if (__builtin_expect(left_ <= 0, false)) {
      if (next_ == end_) return;
      at_ = *next_++;
      left_ = tile_bytes_;
    }
    TP_UNROLL for (int run = 0; run < kRuns; ++run) {
      TP_UNROLL for (int line = 0; line < kBytes; line += 64) {
        prefetch_near(at_.of[run], line);
        prefetch_near(at_.of[run], line + keys_to_values_);
      }
      at_.of[run] += kBytes;
    }
    left_ -= kBytes;
  }

 private:
  const Tiles *next_ = nullptr, *end_ = nullptr;
  int64_t tile_bytes_ = 0;
  uintptr_t keys_to_values_ = 0;
  Tiles at_{};
  int64_t left_ = 0;  // Of the tiles that are being fetched.
};

}  // namespace tp
