// Changes single elements of an int32 buffer.
#include "program.h"

namespace tp {

// With a `source`, each update's value is an index into it. Only values from `lowest` to `highest` are stored.
TP_EXPORT int tp_add_scatter(Program* program, int count, int size, int source_size, int lowest, int highest,
                             const int32_t* updates, const int32_t* source, int32_t* out) {
  return add_rows(program, Rows{nullptr, count}, 2, [=](int64_t update) {
    const int32_t index = updates[2 * update];
    int32_t value = updates[2 * update + 1];
    if (index < 0 || index >= size) return;
    if (source) {
      if (value < 0 || value >= source_size) return;
      value = source[value];
    }
    if (value >= lowest && value <= highest) out[index] = value;
  });
}

}  // namespace tp
