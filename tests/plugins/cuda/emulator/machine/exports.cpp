// What the bindings and NVRTC look for in libcuda.so.1. Every other function is found through cuGetProcAddress.

namespace {

constexpr int kSuccess = 0, kNotSupported = 801, kSymbolNotFound = 1;
void* (*find_function)(const char* name) = nullptr;

}  // namespace

extern "C" {

void set_function_finder(void* (*finder)(const char*)) { find_function = finder; }

int cuGetProcAddress_v2(const char* name, void** function, int /*version*/, unsigned long long /*flags*/, int* result) {
  *function = find_function(name);
  if (result) *result = *function ? kSuccess : kSymbolNotFound;
  return kSuccess;
}

int cuGetExportTable(const void** /*table*/, const void* /*id*/) { return kNotSupported; }
}
