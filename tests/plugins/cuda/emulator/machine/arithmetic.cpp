// The instructions whose result in each lane is a function of that lane's operands.
#include <limits>
#include <type_traits>
#include <utility>

#include "halves.h"
#include "machine.h"

namespace {

template <typename T>
T from_bits(u64 bits) {
  if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(u32(bits));
  if constexpr (std::is_same_v<T, bool>) return bits & 1;
  return T(bits);
}

template <typename T>
u64 to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) return std::bit_cast<u32>(value);
  return u64(value);
}

// Idle lanes are computed too, and then dropped. So no function may trap.
template <typename Function, typename Result, typename... Operands, size_t... kIndices>
Opcode lanewise(Result (Function::*)(Operands...) const, std::index_sequence<kIndices...>) {
  return {[](Warp& warp, const Instruction& in, u32 lanes) {
    const Register* operands[] = {&warp.operand(in, 1 + kIndices)...};
    Register results;
    for (int lane = 0; lane < kLanes; ++lane) {
      results[lane] = to_bits(Function{}(from_bits<Operands>((*operands[kIndices])[lane])...));
    }
    warp.assign(in, 0, results, lanes);
  }};
}

template <typename Function, typename Result, typename... Operands>
Opcode lanewise(Result (Function::*call)(Operands...) const) {
  return lanewise(call, std::index_sequence_for<Operands...>{});
}

// The opcode that applies a lambda, whose parameters have the operands' types.
template <typename Function>
Opcode of(Function) {
  return lanewise(&Function::operator());
}

template <typename T>
void add_comparisons(Opcodes& table, const std::string& type) {
  table["setp.eq." + type] = of([](T a, T b) { return a == b; });
  table["setp.ne." + type] = of([](T a, T b) { return a < b || a > b; });
  table["setp.lt." + type] = of([](T a, T b) { return a < b; });
  table["setp.le." + type] = of([](T a, T b) { return a <= b; });
  table["setp.gt." + type] = of([](T a, T b) { return a > b; });
  table["setp.ge." + type] = of([](T a, T b) { return a >= b; });
}

// What depends on whether T is signed.
template <typename T>
void add_integers(Opcodes& table, const std::string& type) {
  using Wide = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
  using Long = std::conditional_t<std::is_signed_v<T>, int64_t, u64>;
  constexpr u32 kBits = 8 * sizeof(T);
  add_comparisons<T>(table, type);
  table["min." + type] = of([](T a, T b) { return std::min(a, b); });
  table["max." + type] = of([](T a, T b) { return std::max(a, b); });
  table["div." + type] = of([](T a, T b) { return T(!b ? -1 : b == T(-1) ? Wide(a) / b : a / b); });
  table["rem." + type] = of([](T a, T b) { return T(!b ? -1 : b == T(-1) ? Wide(a) % b : a % b); });
  table["mul.hi." + type] = of([](T a, T b) { return T(Wide(a) * b >> kBits); });
  table["shr." + type] = of([](T a, u32 by) { return T(by < kBits ? a >> by : a >> (kBits - 1) >> 1); });
  if constexpr (kBits < 64) {
    table["mul.wide." + type] = of([](T a, T b) { return Long(a) * Long(b); });
    table["mad.wide." + type] = of([](T a, T b, u64 c) { return Long(a) * Long(b) + c; });
  }
  // The field ends at the operand's last bit if it would run past it, and is extended by T's sign.
  table["bfe." + type] = of([](T a, uint8_t at, uint8_t length) {
    if (!length) return T(0);
    const int unused = 128 - std::min(u32{length}, u32{kBits});
    return T(Wide(static_cast<unsigned __int128>(Wide(a) >> std::min(u32{at}, u32{kBits})) << unused) >> unused);
  });
  table["abs." + type] = of([](T a) { return a < 0 ? -u64(a) : u64(a); });
  table["cvt.rn.f32." + type] = of([](T a) { return float(a); });
  // A result is extended to 64 bits by its source's sign, and whoever reads it takes as many bits as it needs.
  for (const char* to : {"u16", "s16", "u32", "s32", "u64", "s64"}) {
    table["cvt." + std::string(to) + "." + type] = of([](T a) { return a; });
  }
}

// What gives the same low bits at any width and sign.
void add_modular(Opcodes& table, const std::string& type) {
  table["mov." + type] = of([](u64 a) { return a; });
  table["selp." + type] = of([](u64 a, u64 b, bool first) { return first ? a : b; });
  if (type[0] == 'b') {
    table["and." + type] = of([](u64 a, u64 b) { return a & b; });
    table["or." + type] = of([](u64 a, u64 b) { return a | b; });
    table["xor." + type] = of([](u64 a, u64 b) { return a ^ b; });
    table["not." + type] = of([](u64 a) { return ~a; });
    table["shl." + type] = of([](u64 a, u32 by) { return by < 64 ? a << by : 0; });
    table["bfi." + type] = of([](u64 field, u64 into, uint8_t at, uint8_t length) {
      const u64 mask = at < 64 ? (length < 64 ? (u64{1} << length) - 1 : ~u64{0}) << at : 0;
      return (into & ~mask) | (field << at % 64 & mask);
    });
  } else if (type[0] != 'f') {
    table["add." + type] = of([](u64 a, u64 b) { return a + b; });
    table["sub." + type] = of([](u64 a, u64 b) { return a - b; });
    table["neg." + type] = of([](u64 a) { return -a; });
    table["mul.lo." + type] = of([](u64 a, u64 b) { return a * b; });
    table["mad.lo." + type] = of([](u64 a, u64 b, u64 c) { return a * b + c; });
  }
}

u32 permute(u32 low, u32 high, u32 selectors) {
  const u64 bytes = u64{high} << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const u32 byte = bytes >> (selectors & 7) * 8 & 0xff;
    result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

float flushed(float value) { return std::fabs(value) < std::numeric_limits<float>::min() ? value * 0 : value; }

// The approximate instructions are rounded rightly here, so a kernel's own error may be a few ulps more on a card.
void add_floats(Opcodes& table) {
  add_comparisons<float>(table, "f32");
  table["setp.neu.f32"] = of([](float a, float b) { return a != b; });
  table["setp.ltu.f32"] = of([](float a, float b) { return !(a >= b); });
  table["setp.leu.f32"] = of([](float a, float b) { return !(a > b); });
  table["setp.gtu.f32"] = of([](float a, float b) { return !(a <= b); });
  table["setp.geu.f32"] = of([](float a, float b) { return !(a < b); });
  table["setp.equ.f32"] = of([](float a, float b) { return !(a < b || a > b); });
  table["setp.nan.f32"] = of([](float a, float b) { return a != a || b != b; });
  table["setp.num.f32"] = of([](float a, float b) { return a == a && b == b; });
  table["add.f32"] = table["add.rn.f32"] = of([](float a, float b) { return a + b; });
  table["add.rz.f32"] = of([](float a, float b) {
    const float nearest = a + b, of_b = nearest - a, lost = (a - (nearest - of_b)) + (b - of_b);
    if (std::isinf(nearest) && std::isfinite(a) && std::isfinite(b)) return std::nextafter(nearest, 0.0f);
    return double{lost} * nearest < 0 ? std::nextafter(nearest, 0.0f) : nearest;
  });
  table["sub.f32"] = table["sub.rn.f32"] = of([](float a, float b) { return a - b; });
  table["mul.f32"] = table["mul.rn.f32"] = of([](float a, float b) { return a * b; });
  table["fma.rn.f32"] = of([](float a, float b, float c) { return std::fma(a, b, c); });
  table["fma.rm.f32"] = of([](float a, float b, float c) {
    const double product = double{a} * b, sum = product + c;  // The product is exact.
    const double of_c = sum - product, lost = (product - (sum - of_c)) + (c - of_c);
    const float nearest = sum;
    const bool rounded_up = nearest > sum || (nearest == sum && lost < 0);
    return rounded_up ? std::nextafter(nearest, -std::numeric_limits<float>::infinity()) : nearest;
  });
  table["div.rn.f32"] = of([](float a, float b) { return a / b; });
  table["div.approx.f32"] = of([](float a, float b) { return a * flushed(1 / b); });
  table["rcp.rn.f32"] = of([](float a) { return 1 / a; });
  table["rcp.approx.ftz.f32"] = of([](float a) { return flushed(1 / flushed(a)); });
  table["rsqrt.approx.f32"] = of([](float a) { return float(1 / std::sqrt(double{a})); });
  table["ex2.approx.ftz.f32"] = of([](float a) { return flushed(std::exp2(a)); });
  table["lg2.approx.f32"] = of([](float a) { return std::log2(a); });
  table["lg2.approx.ftz.f32"] = of([](float a) { return std::log2(flushed(a)); });
  table["sqrt.rn.f32"] = of([](float a) { return std::sqrt(a); });
  table["neg.f32"] = of([](float a) { return -a; });
  table["abs.f32"] = of([](float a) { return std::fabs(a); });
  table["max.f32"] = of([](float a, float b) { return a > b || b != b ? a : b; });
  table["min.f32"] = of([](float a, float b) { return a < b || b != b ? a : b; });
  table["cvt.sat.f32.f32"] = of([](float a) { return a > 0 ? std::min(a, 1.0f) : 0.0f; });
  table["copysign.f32"] = of([](float sign, float size) { return std::copysign(size, sign); });
}

template <typename H>
void add_halves(Opcodes& table, const std::string& type) {
  table["cvt.f32." + type] = of([](u32 a) { return H::widen(a); });
  table["cvt.rn." + type + "x2.f32"] = of([](float high, float low) { return H::narrow(high) << 16 | H::narrow(low); });
  table["fma.rn." + type + "x2"] = of([](u32 a, u32 b, u32 c) {
    const auto at = [&](int shift) {
      return H::narrow(double{H::widen(a >> shift)} * H::widen(b >> shift) + H::widen(c >> shift));
    };
    return at(16) << 16 | at(0);
  });
}

// cvt from a float saturates, and turns NaN into 0.
template <typename T>
T saturated(float whole) {
  using Limits = std::numeric_limits<T>;
  if (whole != whole) return 0;
  return whole <= float(Limits::min()) ? Limits::min() : whole >= float(Limits::max()) ? Limits::max() : T(whole);
}

template <typename Round>
void add_rounding(Opcodes& table, const std::string& mode, Round) {
  table["cvt." + mode + ".f32.f32"] = of([](float a) { return Round{}(a); });
  table["cvt." + mode + ".s32.f32"] = of([](float a) { return saturated<int32_t>(Round{}(a)); });
  table["cvt." + mode + ".u32.f32"] = of([](float a) { return saturated<u32>(Round{}(a)); });
  table["cvt." + mode + ".s64.f32"] = of([](float a) { return saturated<int64_t>(Round{}(a)); });
  table["cvt." + mode + ".u64.f32"] = of([](float a) { return saturated<u64>(Round{}(a)); });
}

// mov between a register and a vector of its two halves.
template <typename Part>
void add_packing(Opcodes& table, const std::string& type) {
  table["mov." + type + ".join"] = of([](Part low, Part high) { return u64{high} << 8 * sizeof(Part) | low; });
  table["mov." + type + ".split"] = {[](Warp& warp, const Instruction& in, u32 lanes) {
    Register halves = warp.operand(in, 2);
    warp.assign(in, 0, halves, lanes);
    for (u64& bits : halves) bits >>= 8 * sizeof(Part);
    warp.assign(in, 1, halves, lanes);
  }};
}

}  // namespace

void add_arithmetic(Opcodes& table) {
  add_integers<int16_t>(table, "s16");
  add_integers<u16>(table, "u16");
  add_integers<int32_t>(table, "s32");
  add_integers<u32>(table, "u32");
  add_integers<int64_t>(table, "s64");
  add_integers<u64>(table, "u64");
  for (const std::string bits : {"16", "32", "64"}) {
    for (const char* kind : {"b", "s", "u", "f"}) add_modular(table, kind + bits);
    for (const std::string name : {"setp.eq.", "setp.ne.", "shr."}) table[name + "b" + bits] = table[name + "u" + bits];
  }
  for (const std::string name : {"mov.", "and.", "or.", "xor.", "not."}) table[name + "pred"] = table[name + "b32"];
  table["prmt.b32"] = of([](u32 low, u32 high, u32 selectors) { return permute(low, high, selectors); });
  table["popc.b32"] = of([](u32 a) { return std::popcount(a); });
  table["popc.b64"] = of([](u64 a) { return std::popcount(a); });
  table["clz.b32"] = of([](u32 a) { return std::countl_zero(a); });
  table["clz.b64"] = of([](u64 a) { return std::countl_zero(a); });
  table["shf.l.wrap.b32"] = of([](u32 low, u32 high, u32 by) { return u32((u64{high} << 32 | low) << by % 32 >> 32); });
  table["shf.r.wrap.b32"] = of([](u32 low, u32 high, u32 by) { return u32((u64{high} << 32 | low) >> by % 32); });
  table["cvta.to.global.u64"] = table["cvta.global.u64"] = table["mov.u64"];
  table["cvta.param.u64"] = of([](u64 offset) { return kParameterWindow + offset; });
  add_floats(table);
  add_rounding(table, "rni", [](float a) { return std::nearbyint(a); });
  add_rounding(table, "rzi", [](float a) { return std::trunc(a); });
  add_rounding(table, "rmi", [](float a) { return std::floor(a); });
  add_rounding(table, "rpi", [](float a) { return std::ceil(a); });
  add_halves<Float16>(table, "f16");
  add_halves<Bfloat16>(table, "bf16");
  add_packing<u16>(table, "b32");
  add_packing<u32>(table, "b64");
}
