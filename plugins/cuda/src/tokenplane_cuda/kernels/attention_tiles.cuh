// A tile of keys or values in shared memory, as the kernels with mma.sync read it.
#pragma once

#include "attention_queries.cuh"

constexpr int kRowBytes = 2 * kHead, kTileBytes = kKeys * kRowBytes;
constexpr int kStageBytes = 2 * kTileBytes;  // Keys, then values. There is room for two stages.

DEVICE u32 offset_in_tile(int row, int chunk) { return swizzled<kRowBytes>(row, chunk); }
