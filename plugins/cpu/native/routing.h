// How a row chooses its experts, as `kernels.Routing` defines it.
#pragma once

#include "program.h"

namespace tp {

struct Choice {
  int32_t expert;
  float weight;
};

struct Routing {
  const float* logits;
  const float* choice_bias;
  const float* scales;
  int32_t experts, top_k, groups, top_groups;
  int32_t sigmoid;  // If not, softmax.
  int32_t normalize;

  size_t scratch_bytes() const { return (experts + groups) * sizeof(uint64_t) + experts * sizeof(float); }

  // Writes `top_k` choices. They are distinct experts even if the logits are not finite.
  void choose(int64_t row, Choice* choices, void* scratch) const;
};

}  // namespace tp
