// CPUID's leaf 7, as the environment gives it: LAST_LEAF, and SUBLEAF_0 and SUBLEAF_1 for the values of EAX.
#pragma once

#include <cstdlib>

inline int __get_cpuid_count(unsigned leaf, unsigned subleaf, unsigned* eax, unsigned* ebx, unsigned* ecx,
                             unsigned* edx) {
  if (leaf > std::strtoul(std::getenv("LAST_LEAF"), nullptr, 0)) return 0;
  if (leaf != 7 || subleaf > 1) std::abort();
  *eax = std::strtoul(std::getenv(subleaf ? "SUBLEAF_1" : "SUBLEAF_0"), nullptr, 0);
  *ebx = *ecx = *edx = ~0u;
  return 1;
}
