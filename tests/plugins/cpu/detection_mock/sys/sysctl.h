// macOS's sysctl, for integers. Each name is an environment variable, and one that is not set is unknown.
#pragma once

#include <cstdlib>

inline int sysctlbyname(const char* name, void* value, size_t* size, void*, size_t) {
  const char* text = std::getenv(name);
  if (!text || *size != sizeof(int)) return -1;
  *static_cast<int*>(value) = std::atoi(text);
  return 0;
}
