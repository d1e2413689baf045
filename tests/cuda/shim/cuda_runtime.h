// Stands in for CUDA's header in the tests: the kernels' own source then runs on the CPU, with a fiber for each thread.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#include <tuple>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Valid on the one extern array, and an error on a local variable, which here would be private to its fiber.
#define __shared__ __attribute__((weak))

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

// ---- The runtime. The numbers are CUDA's.

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInsufficientDriver = 35,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorLaunchFailure = 719,
};
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 16, cudaDevAttrMaxSharedMemoryPerBlockOptin = 97 };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };
struct cudaFuncAttributes {
  int numRegs;
};
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

cudaError_t cudaGetLastError();
const char* cudaGetErrorName(cudaError_t error);
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream);

namespace shim {

cudaError_t load_kernel();
int registers_per_thread();
cudaError_t allow_shared(const void* kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, void (*body)(void*), void* context);

// Where a barrier stands in the source.
struct Site {
  const char* file;
  int line;
  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }
};

// Waits for the whole block, and returns how many threads voted true.
int block_barrier(bool vote, Site site);

// Waits for the lanes in `mask`, and returns the `value` of lane `source`; or with kBallot, which lanes' are not zero.
constexpr int kBallot = -1;
uint64_t warp_exchange(unsigned mask, uint64_t value, int source, Site site);
int lane();

template <class T>
T shuffle(unsigned mask, T value, int source, Site site) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = warp_exchange(mask, bits, source, site);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace shim

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->numRegs = shim::registers_per_thread();
  return shim::load_kernel();
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return shim::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's parameters must fit in 4 KB");
  auto call = [kernel, copies = std::tuple<Parameters...>(arguments...)] { std::apply(kernel, copies); };
  const auto body = [](void* context) { (*static_cast<decltype(call)*>(context))(); };
  return shim::launch(*config, reinterpret_cast<const void*>(kernel), body, &call);
}

// ---- Barriers and warp operations.

#define SHIM_SITE shim::Site site = shim::Site::here()

inline void __syncthreads(SHIM_SITE) { shim::block_barrier(false, site); }
inline int __syncthreads_count(int vote, SHIM_SITE) { return shim::block_barrier(vote, site); }
inline int __syncthreads_or(int vote, SHIM_SITE) { return shim::block_barrier(vote, site) != 0; }

inline void __syncwarp(unsigned mask = 0xffffffffu, SHIM_SITE) { shim::warp_exchange(mask, 0, shim::kBallot, site); }
inline unsigned __ballot_sync(unsigned mask, int vote, SHIM_SITE) {
  return static_cast<unsigned>(shim::warp_exchange(mask, vote != 0, shim::kBallot, site));
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, SHIM_SITE) {
  return shim::shuffle(mask, value, (shim::lane() & -width) + (source & (width - 1)), site);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32, SHIM_SITE) {
  const int lane = shim::lane(), source = lane ^ bits;
  return shim::shuffle(mask, value, source < (lane & -width) + width ? source : lane, site);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int offset, int width = 32, SHIM_SITE) {
  const int lane = shim::lane();
  return shim::shuffle(mask, value, lane % width + offset < width ? lane + offset : lane, site);
}

// ---- Intrinsics. Fibers switch only at barriers, so a plain update is atomic.

template <class T>
T atomicAdd(T* address, T value) {
  const T old = *address;
  *address = old + value;
  return old;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
#define __logf logf
