#include "compression.h"

namespace tp {
namespace {

constexpr int kLargestOffset = 0x7ff;

// The base of a plain chunk, or 0 if its magnitudes lie too far apart. A weight of zero is too far from any other.
uint16_t find_base(const char* chunk) {
  Shorts lows = Shorts{} + 0x7fff, highs{};
  TP_UNROLL for (int k = 0; k < kChunk; ++k) {
    const Shorts magnitudes = load_as<Shorts>(chunk + k * sizeof(Words)) & 0x7fff;
    lows = magnitudes < lows ? magnitudes : lows;
    highs = magnitudes > highs ? magnitudes : highs;
  }
  const auto largest = [](Shorts x) {
    const Ints even = (Ints)x & 0xffff, odd = (Ints)x >> 16;
    return max_lanes(even > odd ? even : odd);
  };
  const int low = 0x7fff - largest(0x7fff - lows);
  return largest(highs) - low <= kLargestOffset ? low : 0;
}

// `to` may overlap `from`, but not lie after it.
void compress_chunk(const char* from, uint16_t base, char* to) {
  for (int k = 0; k < kChunk; k += 4, from += 4 * sizeof(Words), to += 3 * sizeof(Words)) {
    const auto offsets = [&](int input) { return load_as<Words>(from + input * sizeof(Words)) - in_both_halves(base); };
    const Words a = offsets(0), b = offsets(1), c = offsets(2), d = offsets(3);
    store(to, a | (d & in_both_halves(0x000f)) << 11);
    store(to + sizeof(Words), b | (d & in_both_halves(0x00f0)) << 7);
    store(to + 2 * sizeof(Words), c | (d & in_both_halves(0x0700)) << 3 | (d & in_both_halves(0x8000)) >> 1);
  }
}

}  // namespace

void expand_panel(PanelReader reader, int inputs, char* plain) {
  reader.read_all(inputs, [plain](int64_t input, Words weights) { store(plain + input * sizeof(Words), weights); });
}

void expand_in_place(char* panel, int inputs) {
  size_t saved = 0;
  for (int chunk = 0; chunk < inputs / kChunk; ++chunk) {
    if (load_as<uint16_t>(panel + chunk * sizeof(uint16_t))) saved += kPlainChunkBytes - kCompressedChunkBytes;
  }
  if (saved == 0) return;
  // Once the chunks are at the panel's end, the writing cannot overtake the reading.
  char* chunks = panel + bases_bytes(inputs);
  std::memmove(chunks + saved, chunks, inputs * sizeof(Words) - saved);
  expand_panel({panel, chunks + saved}, inputs, chunks);
  std::memset(panel, 0, bases_bytes(inputs));
}

void compress_in_place(char* panel, int inputs) {
  char* to = panel + bases_bytes(inputs);
  const char* from = to;
  for (int chunk = 0; chunk < inputs / kChunk; ++chunk, from += kPlainChunkBytes) {
    const uint16_t base = find_base(from);
    store(panel + chunk * sizeof(uint16_t), base);
    if (base) {
      compress_chunk(from, base, to);
    } else {
      std::memmove(to, from, kPlainChunkBytes);
    }
    to += base ? kCompressedChunkBytes : kPlainChunkBytes;
  }
  std::memmove(to, from, inputs % kChunk * sizeof(Words));
}

}  // namespace tp
