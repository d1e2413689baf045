// Launching kernels. The tests' shim compiles all CUDA code as C++, so none may use <<< >>> or static __shared__.
#pragma once

#include <cuda_runtime.h>

#include "cuda/launch.h"

namespace tx::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;

// The block's shared memory: as many bytes as its Shape asked for, aligned for `wmma`.
extern __shared__ __align__(32) float4 shared_block[];

template <class T = float>
__device__ __forceinline__ T* shared_memory() {
  return reinterpret_cast<T*>(shared_block);
}

// Throws std::runtime_error unless `status` is success.
void check(cudaError_t status, const char* doing);

class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int device_, previous_;
};

struct Shape {
  dim3 blocks, threads;
  int64_t shared_bytes = 0;
};

// Queues `kernel(arguments...)` on the launch's device and stream.
template <class... Parameters, class... Arguments>
void start(const char* name, void (*kernel)(Parameters...), const Shape& shape, const Launch& launch,
           const Arguments&... arguments) {
  const DeviceGuard guard(launch.device);
  if (shape.shared_bytes > 48 * 1024) {
    // Always the device's maximum: threads that launch different sizes then cannot lower it under one another.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limits(launch.device).shared_bytes),
          name);
  }
  cudaLaunchConfig_t config{};
  config.gridDim = shape.blocks;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(launch.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

// Queues the zeroing of device memory.
void clear(void* memory, int64_t bytes, const Launch& launch);

}  // namespace tx::cuda
