// A libcuda.so.1 that runs no kernel. It keeps a record of each step, and a timeline for a simulated device.
// One thread at a time may call it. driver.py builds it, and declares the functions whose names start with `bench_`.
#include <elf.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <ctime>
#include <map>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int kSuccess = 0, kInvalidValue = 1, kOutOfMemory = 2, kNotFound = 500, kNotReady = 600, kNotSupported = 801;

template <class T>
int answer(T* to, T value) {
  if (to) *to = value;
  return kSuccess;
}

// Steps and time

// As `Step` in driver.py. Times are in nanoseconds, and bytes are totals so far.
struct Step {
  int64_t wall_time, thread_time, device_start, uploaded, downloaded;
};

std::vector<Step> steps;
void (*observer)(int64_t step) = nullptr;
int64_t device_step_time = 0;  // What each step queues on the device.
int64_t device_free_at = 0;    // All streams share this timeline.
int64_t uploaded = 0, downloaded = 0, all_steps = 0;
bool is_capturing = false;

int64_t now(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

int start_step() {
  if (observer) observer(steps.size());
  const int64_t submitted = now(), start = std::max(submitted, device_free_at);
  device_free_at = start + device_step_time;
  steps.push_back({submitted, now(CLOCK_THREAD_CPUTIME_ID), start, uploaded, downloaded});
  ++all_steps;
  return kSuccess;
}

// It spins for the last stretch, since a sleep ends late.
int wait_until(int64_t time) {
  constexpr int64_t kSpin = 300'000;
  for (int64_t left; (left = time - now()) > 0;) {
    if (left > kSpin) std::this_thread::sleep_for(std::chrono::nanoseconds(left - kSpin));
  }
  return kSuccess;
}

struct Event {
  int64_t done_at = 0;
};

// Memory

// A range of addresses, handed out once each. It costs the host only the pages that are written.
struct Arena {
  static constexpr size_t kBytes = size_t{80} << 30;
  char* start = static_cast<char*>(
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  size_t used = 0;

  bool holds(const char* address) const { return uintptr_t(address) - uintptr_t(start) < kBytes; }

  int allocate(char** address, size_t size) {
    if (start == MAP_FAILED || size > kBytes - used) return kOutOfMemory;
    *address = start + used;
    used += (size + 511) / 512 * 512;
    return kSuccess;
  }
} device, pinned;

// A buffer that a kernel would write. A copy from it gives rows from a pool instead, and others after each step.
struct Results {
  size_t size, row_bytes;
  const char* pool;
  size_t pool_bytes;

  void read(char* to, size_t offset, size_t count) const {
    constexpr size_t kRowsPerStep = 257;
    size_t at = (all_steps * kRowsPerStep * row_bytes + offset) % pool_bytes;
    for (size_t piece; count; to += piece, count -= piece, at = 0) {
      piece = std::min(count, pool_bytes - at);
      std::memcpy(to, pool + at, piece);
    }
  }
};

std::map<const char*, Results, std::greater<>> results;  // By address.

// Other writes are dropped if they are larger than this. A card makes them without the host's help.
constexpr size_t kLargestWrite = 16 << 10;

int copy(char* target, const char* source, size_t size) {
  if (!device.holds(source) && device.holds(target)) uploaded += size;
  if (device.holds(source) && !device.holds(target)) downloaded += size;
  const auto found = results.lower_bound(source);
  if (found != results.end() && size_t(source - found->first) < found->second.size) {
    found->second.read(target, source - found->first, size);
  } else if (size <= kLargestWrite || !device.holds(target)) {
    std::memcpy(target, source, size);
  }
  return kSuccess;
}

int fill(char* target, unsigned char value, size_t size) {
  if (size <= kLargestWrite) std::memset(target, value, size);
  return kSuccess;
}

// Kernels

struct Function {
  std::map<size_t, std::pair<size_t, size_t>> parameters;  // The offset and the size of each.
};

using Module = std::map<std::string, Function>;

// A kernel's attributes are records of a format, a tag and 16 bits. In one format those are the size of what follows.
void read_parameters(const char* at, const char* end, Function& function) {
  constexpr uint8_t kSized = 4, kParameterTag = 0x17;
  struct Record {
    uint8_t format, tag;
    uint16_t size;
  };
  struct Parameter {
    uint32_t unused;
    uint16_t index, offset;
    uint32_t flags : 18, size : 14;
  };
  while (at < end) {
    const auto& record = *reinterpret_cast<const Record*>(at);
    at += sizeof record;
    if (record.format != kSized) continue;
    if (record.tag == kParameterTag) {
      const auto& parameter = *reinterpret_cast<const Parameter*>(at);
      function.parameters[parameter.index] = {parameter.offset, size_t{parameter.size}};
    }
    at += record.size;
  }
}

// The plugin checks its arguments against each kernel's parameters, so those are read from the cubin.
int load_module(Module** loaded, const char* cubin) {
  const std::string prefix = ".nv.info.";
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(cubin);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(cubin + header.e_shoff);
  Module& module = *(*loaded = new Module);
  for (const auto* section = sections; section < sections + header.e_shnum; ++section) {
    const std::string name = cubin + sections[header.e_shstrndx].sh_offset + section->sh_name;
    if (name.rfind(prefix, 0) != 0) continue;
    Function& function = module[name.substr(prefix.size())];
    read_parameters(cubin + section->sh_offset, cubin + section->sh_offset + section->sh_size, function);
  }
  return kSuccess;
}

int get_function(Function** function, Module* module, const char* name) {
  return module->count(name) ? answer(function, &module->at(name)) : kNotFound;
}

int get_parameter(Function* function, size_t index, size_t* offset, size_t* size) {
  if (!function->parameters.count(index)) return kInvalidValue;
  answer(offset, function->parameters[index].first);
  return answer(size, function->parameters[index].second);
}

const char* embeddings = nullptr;

// A step that is not a graph is known by its lookup, whose first argument starts with the embeddings' address.
int launch_kernel(const void* /*config*/, Function* function, const void* const* arguments) {
  if (is_capturing || !embeddings || function->parameters[0].second < sizeof embeddings) return kSuccess;
  return std::memcmp(arguments[0], &embeddings, sizeof embeddings) == 0 ? start_step() : kSuccess;
}

// The driver's functions. Each declares only the leading parameters that it uses.

// An H100's, by their numbers in cuda.h.
const std::map<int, int> kAttributes = {
    {16, 132},         // MULTIPROCESSOR_COUNT
    {38, 50 << 20},    // L2_CACHE_SIZE
    {75, 9},           // COMPUTE_CAPABILITY_MAJOR
    {76, 0},           // COMPUTE_CAPABILITY_MINOR
    {97, 227 << 10},   // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    {108, 30 << 20},   // MAX_PERSISTING_L2_CACHE_SIZE
    {109, 128 << 20},  // MAX_ACCESS_POLICY_WINDOW_SIZE
};

int get_attribute(int* value, int attribute) {
  return kAttributes.count(attribute) ? answer(value, kAttributes.at(attribute)) : kInvalidValue;
}

int get_name(char* name, int size) {
  std::strncpy(name, "Emulator of an H100 that runs no kernel", size);
  return kSuccess;
}

int get_memory(size_t* free, size_t* total) {
  answer(free, Arena::kBytes - device.used);
  return answer(total, Arena::kBytes);
}

int record_event(Event* event) { return answer(&event->done_at, device_free_at); }
int succeed() { return kSuccess; }
int give_zero(int* value) { return answer(value, 0); }

int give_handle(uintptr_t* handle) {
  static uintptr_t last = 0x1000;
  return answer(handle, last += 16);
}

int end_capture(void* /*stream*/, uintptr_t* graph) {
  is_capturing = false;
  return give_handle(graph);
}

// Any function, or a lambda with no captures.
struct Entry {
  void* address;

  template <class Callable>
  Entry(Callable callable) : address(reinterpret_cast<void*>(+callable)) {}
};

}  // namespace

extern "C" int cuGetProcAddress_v2(const char* name, void** function, int /*version*/, uint64_t /*flags*/,
                                   int* missing) {
  static const std::map<std::string, Entry> entries = {
      {"cuCtxGetDevice", give_zero},
      {"cuCtxPopCurrent", give_handle},
      {"cuCtxPushCurrent", succeed},
      {"cuDeviceGet", give_zero},
      {"cuDeviceGetAttribute", get_attribute},
      {"cuDeviceGetCount", [](int* count) { return answer(count, 1); }},
      {"cuDeviceGetName", get_name},
      {"cuDevicePrimaryCtxRelease", succeed},
      {"cuDevicePrimaryCtxRetain", give_handle},
      {"cuDriverGetVersion", [](int* version) { return answer(version, 13'000); }},
      {"cuEventCreate", [](Event** event) { return answer(event, new Event); }},
      {"cuEventDestroy", [](Event* event) { return delete event, kSuccess; }},
      {"cuEventQuery", [](Event* event) { return event->done_at > now() ? kNotReady : kSuccess; }},
      {"cuEventRecord", record_event},
      {"cuEventSynchronize", [](Event* event) { return wait_until(event->done_at); }},
      {"cuFuncGetParamInfo", get_parameter},
      {"cuFuncSetAttribute", succeed},
      {"cuGetErrorString", [] { return kInvalidValue; }},
      {"cuGetProcAddress", cuGetProcAddress_v2},
      {"cuGraphDestroy", succeed},
      {"cuGraphExecDestroy", succeed},
      {"cuGraphInstantiateWithFlags", give_handle},
      {"cuGraphLaunch", start_step},
      {"cuInit", succeed},
      {"cuLaunchKernelEx", launch_kernel},
      {"cuMemAlloc", [](char** address, size_t size) { return device.allocate(address, size); }},
      {"cuMemFree", succeed},
      {"cuMemFreeHost", succeed},
      {"cuMemGetInfo", get_memory},
      {"cuMemHostAlloc", [](char** address, size_t size) { return pinned.allocate(address, size); }},
      {"cuMemcpyAsync", copy},
      {"cuMemsetD8Async", fill},
      {"cuModuleGetFunction", get_function},
      {"cuModuleLoadData", load_module},
      {"cuModuleUnload", [](Module* module) { return delete module, kSuccess; }},
      {"cuStreamBeginCapture", [] { return answer(&is_capturing, true); }},
      {"cuStreamCreate", give_handle},
      {"cuStreamDestroy", succeed},
      {"cuStreamEndCapture", end_capture},
      {"cuStreamSynchronize", [] { return wait_until(device_free_at); }},
      {"cuStreamWaitEvent", succeed},
      {"cuTensorMapEncodeTiled", succeed},
  };
  const auto found = entries.find(name);
  *function = found == entries.end() ? nullptr : found->second.address;
  return answer(missing, int{!*function});
}

// NVRTC asks for this, and crashes if it is not there.
extern "C" int cuGetExportTable() { return kNotSupported; }

extern "C" void bench_set_results(const char* address, size_t size, size_t row_bytes, const char* pool,
                                  size_t pool_bytes) {
  results[address] = {size, row_bytes, pool, pool_bytes};
}

extern "C" void bench_set_embeddings(const char* address) { embeddings = address; }

extern "C" void bench_start(int64_t step_time, void (*on_step)(int64_t)) {
  steps.clear();
  device_step_time = step_time;
  observer = on_step;
}

extern "C" size_t bench_steps(const Step** first) {
  *first = steps.data();
  return steps.size();
}
