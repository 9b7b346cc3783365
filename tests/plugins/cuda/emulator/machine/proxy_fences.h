// Which words of shared memory a warp has used since its last fence.proxy.async.
//
// Loads and stores go through the generic proxy, and bulk copies through the async proxy. The PTX manual orders the two
// only by a proxy fence between them.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

class ProxyFences {
 public:
  void begin_block(size_t words) {
    for (size_t warp = 0; warp < unfenced_words_.size(); ++warp) fence(warp);
    if (unfenced_warps_.size() < words) unfenced_warps_.resize(words);
  }

  void note_use(uint32_t word, int warp) {
    if (unfenced_warps_[word] >> warp & 1) return;
    unfenced_warps_[word] |= 1u << warp;
    unfenced_words_[warp].push_back(word);
  }

  void fence(int warp) {
    for (const uint32_t word : unfenced_words_[warp]) unfenced_warps_[word] &= ~(1u << warp);
    unfenced_words_[warp].clear();
  }

  bool is_fenced(uint32_t word) const { return !unfenced_warps_[word]; }

 private:
  std::vector<uint32_t> unfenced_warps_;                  // For each word, a bit for each warp.
  std::array<std::vector<uint32_t>, 32> unfenced_words_;  // For each warp.
};
