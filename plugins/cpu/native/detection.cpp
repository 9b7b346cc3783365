// Finds out which instruction sets this processor and its operating system can run.
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace {

#if defined(__x86_64__)
// Every processor with AVX2 and FMA has F16C too, which not every compiler can ask about.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

// AVX-VNNI is bit 4 of EAX in subleaf 1 of CPUID's leaf 7. AVX-512 VNNI does not imply it.
bool has_avx_vnni() {
  unsigned last_subleaf, eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &last_subleaf, &ebx, &ecx, &edx) || last_subleaf < 1) return false;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
}
#elif defined(__aarch64__) && defined(__APPLE__)
bool has_feature(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
}

bool has_dotprod() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
bool has_i8mm() { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#elif defined(__aarch64__) && defined(__linux__)
// The bits are the kernel's HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack.
bool has_dotprod() { return getauxval(AT_HWCAP) & 1 << 20; }
bool has_i8mm() { return getauxval(AT_HWCAP2) & 1 << 13; }
#elif defined(__aarch64__)
bool has_dotprod() { return false; }
bool has_i8mm() { return false; }
#endif

}  // namespace

// Whether the library of that name can run here. Asked of the portable one.
extern "C" __attribute__((visibility("default"))) int tp_can_run(const char* isa) {
  const auto is = [isa](const char* name) { return std::strcmp(isa, name) == 0; };
#if defined(__x86_64__)
  if (is("avx2")) return has_avx2();
  if (is("avx2_vnni")) return has_avx2() && has_avx_vnni();
  if (is("avx512")) return has_avx512();
  if (is("avx512_vnni")) return has_avx512() && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__)
  if (is("neon")) return true;
  if (is("neon_dotprod")) return has_dotprod();
  if (is("neon_i8mm")) return has_dotprod() && has_i8mm();
#endif
  return is("portable");
}
