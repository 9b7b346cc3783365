// Prints those of the instruction sets on its command line that detection.cpp says can run.
#include <cstdio>

extern "C" int tp_can_run(const char* isa);

int main(int count, char** names) {
  for (int i = 1; i < count; ++i) {
    if (tp_can_run(names[i])) std::puts(names[i]);
  }
}
