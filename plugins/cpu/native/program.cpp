// The life of pools and programs.
#include "program.h"

using namespace tp;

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

// Runs one operation, and tells `observer` of its phases.
TP_EXPORT int tp_program_observe(Program* program, int operation, Pool::Observer observer) {
  program->pool.set_observer(observer);
  const int status = guarded([&] { program->operations.at(operation)->execute(program->pool); });
  program->pool.set_observer(nullptr);
  return status;
}

TP_EXPORT int tp_program_run(Program* program) {
  return guarded([&] {
    for (auto& operation : program->operations) operation->execute(program->pool);
  });
}
