#include <stdexcept>
#include <string>

#include "cuda/runtime.cuh"

namespace tx::cuda {
namespace {

// Every kernel is built for the same architectures, so a device that can load this one can load them all.
__global__ void probe_kernel() {}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error in ") + doing + ": " + cudaGetErrorString(status));
}

DeviceGuard::DeviceGuard(int device) : device_(device) {
  check(cudaGetDevice(&previous_), "cudaGetDevice");
  if (device_ != previous_) check(cudaSetDevice(device_), "cudaSetDevice");
}

DeviceGuard::~DeviceGuard() {
  if (device_ != previous_) cudaSetDevice(previous_);
}

Limits limits(int device) {
  Limits found{};
  check(cudaDeviceGetAttribute(&found.multiprocessors, cudaDevAttrMultiProcessorCount, device), "limits");
  check(cudaDeviceGetAttribute(&found.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "limits");
  return found;
}

const char* probe(int device) {
  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    status = cudaFuncGetAttributes(&attributes, probe_kernel);
  }
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorName(status);
}

void clear(void* memory, int64_t bytes, const Launch& launch) {
  const DeviceGuard guard(launch.device);
  check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(launch.stream)), "cudaMemsetAsync");
}

}  // namespace tx::cuda
