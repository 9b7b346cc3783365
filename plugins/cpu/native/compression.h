// Lossless compression of a bfloat16 panel to about three quarters. It speeds up decoding, which waits for memory.
//
// The weights of one chunk of inputs nearly always lie within 16 powers of two. Each magnitude is then the chunk's base
// plus 11 bits, so with the sign a weight takes 12 bits, and four inputs fit three vectors. A 16-bit lane holds its own
// weight's sign in bit 15 and its offset in bits 0 to 10. Bits 11 to 14 hold a third of the fourth input's weight.
//
// A panel starts with the base of each whole chunk, where 0 marks a chunk that is stored plainly. The chunks follow
// with no gaps, and then any last inputs, plainly. The panel keeps its plain size, so any weights fit.
#pragma once

#include "program.h"

namespace tp {

// With narrower vectors, expanding takes as long as the reading that it saves.
constexpr bool kCompresses = kLanes == 16;

constexpr int kChunk = 16;
constexpr int kLine = 64;
constexpr int kPlainChunkBytes = kChunk * sizeof(Words), kCompressedChunkBytes = kPlainChunkBytes / 4 * 3;

constexpr size_t bases_bytes(int inputs) { return ceil_div<size_t>(inputs / kChunk * sizeof(uint16_t), kLine) * kLine; }

constexpr uint32_t in_both_halves(uint32_t half) { return half << 16 | half; }

// Goes through a panel's inputs in order. An input's weights come as the vector that a plain panel would hold.
struct PanelReader {
  const char* bases;
  const char* at;

  static PanelReader of(const char* panel, int inputs) { return {panel, panel + bases_bytes(inputs)}; }

  // Calls `take(input within the chunk, weights)` for the next chunk.
  template <class Take>
  TP_INLINE void read_chunk(Take take) {
    const uint32_t base = in_both_halves(load_as<uint16_t>(bases));
    bases += sizeof(uint16_t);
    if (__builtin_expect(base == 0, 0)) return read_plain(kChunk, take);
    TP_UNROLL for (int k = 0; k < kChunk; k += 4) {
      const Words a = next(), b = next(), c = next();
      const Words d = (a >> 11 & in_both_halves(0x000f)) | (b >> 7 & in_both_halves(0x00f0)) |
                      (c >> 3 & in_both_halves(0x0700)) | (c << 1 & in_both_halves(0x8000));
      take(k, (a & in_both_halves(0x87ff)) + base);
      take(k + 1, (b & in_both_halves(0x87ff)) + base);
      take(k + 2, (c & in_both_halves(0x87ff)) + base);
      take(k + 3, d + base);
    }
  }

  template <class Take>
  TP_INLINE void read_plain(int count, Take take) {
    for (int k = 0; k < count; ++k) take(k, next());
  }

  // Calls `take(input, weights)` for the whole panel.
  template <class Take>
  TP_INLINE void read_all(int inputs, Take take) {
    int64_t first = 0;
    const auto take_next = [&](int k, Words weights) __attribute__((always_inline)) { take(first + k, weights); };
    for (; first + kChunk <= inputs; first += kChunk) read_chunk(take_next);
    read_plain(inputs % kChunk, take_next);
  }

  TP_INLINE Words next() {
    at += sizeof(Words);
    return load_as<Words>(at - sizeof(Words));
  }
};

// Writes the plain weights to `plain`, with no bases before them.
void expand_panel(PanelReader reader, int inputs, char* plain);

// Makes every chunk plain, so that weights can be changed.
void expand_in_place(char* panel, int inputs);

// Compresses the chunks that allow it. All must be plain.
void compress_in_place(char* panel, int inputs);

}  // namespace tp
