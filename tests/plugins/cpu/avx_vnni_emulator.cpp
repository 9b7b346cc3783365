// Carries out AVX-VNNI's vpdpbusd whenever the processor refuses it, so that the real library runs on any with AVX2.
//
// It knows only the VEX encoding with three 256-bit registers. Any other illegal instruction still ends the process.
#include <signal.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>

namespace {

// The registers that a signal saves, in the standard layout of XSAVE.
class SavedVectors {
 public:
  // A part that is marked as unused holds zeros, whatever is in its place.
  explicit SavedVectors(void* area) : area_(static_cast<uint8_t*>(area)) {
    if (!(area_[kUsedParts] & 2)) std::memset(area_ + kLowHalves, 0, 256);
    if (!(area_[kUsedParts] & 4)) std::memset(area_ + kHighHalves, 0, 256);
    area_[kUsedParts] |= 6;
  }

  uint8_t* lane(int vector, int lane) const {
    return area_ + (lane < 4 ? kLowHalves : kHighHalves) + vector * 16 + lane % 4 * 4;
  }

 private:
  static constexpr int kLowHalves = 160, kUsedParts = 512, kHighHalves = 576;
  uint8_t* area_;
};

constexpr int kInstructionBytes = 5;

// VEX.256.66.0F38.W0 50 /r, with no operand in memory.
bool is_vpdpbusd(const uint8_t* code) {
  return code[0] == 0xc4 && (code[1] & 0x1f) == 2 && (code[2] & 0x87) == 5 && code[3] == 0x50 && code[4] >> 6 == 3;
}

void carry_out(const uint8_t* code, SavedVectors vectors) {
  const int sums = (code[4] >> 3 & 7) + (code[1] & 0x80 ? 0 : 8);
  const int unsigned_bytes = ~code[2] >> 3 & 15;
  const int signed_bytes = (code[4] & 7) + (code[1] & 0x20 ? 0 : 8);
  for (int lane = 0; lane < 8; ++lane) {
    uint32_t sum;
    std::memcpy(&sum, vectors.lane(sums, lane), sizeof sum);
    for (int i = 0; i < 4; ++i) {
      sum += vectors.lane(unsigned_bytes, lane)[i] * int8_t(vectors.lane(signed_bytes, lane)[i]);
    }
    std::memcpy(vectors.lane(sums, lane), &sum, sizeof sum);
  }
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  const uint8_t* code = reinterpret_cast<const uint8_t*>(machine.gregs[REG_RIP]);
  if (!is_vpdpbusd(code)) signal(SIGILL, SIG_DFL);
  for (; is_vpdpbusd(code); code += kInstructionBytes) carry_out(code, SavedVectors(machine.fpregs));
  machine.gregs[REG_RIP] = reinterpret_cast<greg_t>(code);
}

}  // namespace

extern "C" void install() {
  struct sigaction action = {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}
