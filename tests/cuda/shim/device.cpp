// The calls of CUDA's runtime, with the limits that a real device enforces.
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "scheduler.h"

namespace shim {

Controls shim_controls{};

namespace {

std::mutex device_mutex;
std::map<std::pair<int64_t, const void*>, size_t> allowed_shared;  // By device and kernel.
thread_local std::string fault;

size_t volume(dim3 shape) { return size_t{shape.x} * shape.y * shape.z; }

}  // namespace

cudaError_t load_kernel() { return static_cast<cudaError_t>(shim_controls.load_error); }

int registers_per_thread() { return static_cast<int>(shim_controls.registers); }

cudaError_t allow_shared(const void* kernel, int bytes) {
  const std::lock_guard lock(device_mutex);
  if (bytes > shim_controls.shared_bytes) return cudaErrorInvalidValue;
  allowed_shared[{shim_controls.current_device, kernel}] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, void (*body)(void*), void* context) {
  const std::lock_guard lock(device_mutex);
  Controls& c = shim_controls;
  if (load_kernel() != cudaSuccess) return load_kernel();
  const dim3 grid = config.gridDim;
  const size_t threads = volume(config.blockDim), shared = config.dynamicSmemBytes;
  if (!volume(grid) || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 || !threads || threads > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  const size_t allowed = allowed_shared.try_emplace({c.current_device, kernel}, 48 * 1024).first->second;
  if (shared > allowed || shared > size_t(c.shared_bytes) || shared > kSharedCapacity) return cudaErrorInvalidValue;
  ++c.launches;
  c.device = c.current_device;
  c.stream = reinterpret_cast<intptr_t>(config.stream);
  c.blocks = volume(grid);
  c.threads = threads;
  c.shared_used = shared;
  fault = run_grid(config, body, context);
  return fault.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

}  // namespace shim

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorName(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "cudaSuccess";
    case cudaErrorInvalidValue:
      return "cudaErrorInvalidValue";
    case cudaErrorInvalidConfiguration:
      return "cudaErrorInvalidConfiguration";
    case cudaErrorInsufficientDriver:
      return "cudaErrorInsufficientDriver";
    case cudaErrorNoKernelImageForDevice:
      return "cudaErrorNoKernelImageForDevice";
    case cudaErrorUnsupportedPtxVersion:
      return "cudaErrorUnsupportedPtxVersion";
    default:
      return "cudaErrorLaunchFailure";
  }
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? shim::fault.c_str() : cudaGetErrorName(error);
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 2;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = static_cast<int>(shim::shim_controls.current_device);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  shim::shim_controls.current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const shim::Controls& c = shim::shim_controls;
  *value = static_cast<int>(attribute == cudaDevAttrMultiProcessorCount ? c.multiprocessors : c.shared_bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  std::memset(memory, value, bytes);
  return cudaSuccess;
}
