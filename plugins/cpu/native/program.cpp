// The life of pools and programs.
#include "program.h"

using namespace tp;

// Whether this processor and its operating system can run the library of that name. Asked of the portable one.
TP_EXPORT int tp_can_run(const char* isa) {
  const auto is = [isa](const char* name) { return std::strcmp(isa, name) == 0; };
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too, which not every compiler can ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (is("avx2")) return avx2;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (is("avx512")) return avx512;
  if (is("avx512_vnni")) return avx512 && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__)
  if (is("neon")) return true;
#endif
  return is("portable");
}

TP_EXPORT int tp_pool_new(int threads, Pool** pool) {
  return guarded([&] { *pool = new Pool(threads); });
}

TP_EXPORT int tp_pool_free(Pool* pool) {
  return guarded([&] { delete pool; });
}

TP_EXPORT int tp_program_new(Pool* pool, Program** program) {
  return guarded([&] { *program = new Program{*pool, {}}; });
}

TP_EXPORT int tp_program_free(Program* program) {
  return guarded([&] { delete program; });
}

TP_EXPORT int tp_program_run(Program* program) {
  return guarded([&] {
    for (auto& operation : program->operations) operation->execute(program->pool);
  });
}
