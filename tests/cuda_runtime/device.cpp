// The devices' properties, and the few driver functions that torch calls.

#include "device.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "state.h"

namespace stand_in {
namespace {

constexpr int cuda_version = 13000;
constexpr int multiprocessors = 132;

thread_local int device_index = 0;
std::atomic<unsigned> devices_with_context = 0;

int unsupported_driver_function() {
  return reject(cudaErrorNotSupported, "a driver function that it lacks");
}

/// Recent releases of torch replace a few ATen kernels with Triton or CuTe ones, which they load as driver
/// modules. The stand-in has no modules, so it asks for ATen's. This runs before Python reads the
/// environment.
[[gnu::constructor]] void ask_for_aten_kernels() {
  for (const char* name : {"TORCH_DISABLE_NATIVE_AOT", "TORCH_DISABLE_NATIVE_JIT"})
    setenv(name, "1", /*overwrite=*/1);
}

}  // namespace

int current_device() {
  return device_index;
}

void create_context() {
  devices_with_context |= 1U << device_index;
}

int most_shared_bytes() {
  const int64_t capability = settings().capability;
  if (capability == 90 || capability == 100) return 227 << 10;
  if (capability == 80) return 163 << 10;
  return capability < 80 ? 64 << 10 : 99 << 10;
}

extern "C" {

cudaError_t cudaGetDeviceCount(int* devices) {
  *devices = static_cast<int>(settings().devices);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = device_index;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= settings().devices) return reject(cudaErrorInvalidDevice, "a device that does not exist");
  device_index = device;
  create_context();
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = cuda_version;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return cudaDriverGetVersion(version);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {.name = "Stand-in GPU"};
  properties->major = static_cast<int>(settings().capability / 10);
  properties->minor = static_cast<int>(settings().capability % 10);
  properties->totalGlobalMem = settings().memory_bytes;
  properties->multiProcessorCount = multiprocessors;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsDim[0] = properties->maxThreadsDim[1] = 1024;
  properties->maxThreadsDim[2] = 64;
  properties->maxGridSize[0] = INT32_MAX;
  properties->maxGridSize[1] = properties->maxGridSize[2] = 65535;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->sharedMemPerBlock = static_shared_bytes;
  properties->sharedMemPerBlockOptin = most_shared_bytes();
  properties->sharedMemPerMultiprocessor = most_shared_bytes() + 1024;
  properties->regsPerBlock = properties->regsPerMultiprocessor = 65536;
  properties->l2CacheSize = 50 << 20;
  properties->unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, device);
  *value = 0;
  for (const auto& [known, its_value] : std::initializer_list<std::pair<cudaDeviceAttr, int>>{
           {cudaDevAttrComputeCapabilityMajor, properties.major},
           {cudaDevAttrComputeCapabilityMinor, properties.minor},
           {cudaDevAttrMultiProcessorCount, properties.multiProcessorCount},
           {cudaDevAttrWarpSize, properties.warpSize},
           {cudaDevAttrMaxThreadsPerBlock, properties.maxThreadsPerBlock},
           {cudaDevAttrMaxGridDimX, properties.maxGridSize[0]},
           {cudaDevAttrMaxSharedMemoryPerBlock, properties.sharedMemPerBlock},
           {cudaDevAttrMaxSharedMemoryPerBlockOptin, properties.sharedMemPerBlockOptin},
           {cudaDevAttrMaxSharedMemoryPerMultiprocessor, properties.sharedMemPerMultiprocessor}}) {
    if (known == attribute) *value = its_value;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  std::snprintf(id, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             uint64_t /*flags*/, cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported_driver_function);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = static_cast<int>(devices_with_context >> device & 1);
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = &devices_with_context;
  return 0;
}

/// torch adds the driver's log to its error messages. The stand-in writes its reasons to stderr instead.
int cuLogsRegisterCallback(void* /*callback*/, void* /*data*/, void** handle) {
  if (handle) *handle = new_handle();
  return 0;
}

int cuLogsUnregisterCallback(void* /*handle*/) {
  return 0;
}

int cuDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

}  // extern "C"
}  // namespace stand_in
