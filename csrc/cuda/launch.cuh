// Host code that every launch shares. It never synchronises or allocates, so that a launch can be
// captured in a CUDA graph.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace sensorserve::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, unless it is one that ruins the context.
  throw std::runtime_error(std::string("CUDA error while ") + doing + ": " +
                           cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device), "finding the current device");
  check(cudaDeviceGetAttribute(&value, attribute, device), "reading the device's limits");
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }
inline size_t max_shared_bytes() {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

template <typename Kernel>
void allow_shared(Kernel* kernel, size_t bytes) {
  constexpr size_t kSharedWithoutOptIn = 48 * 1024;
  if (bytes <= kSharedWithoutOptIn) return;
  // Always the device's maximum: a smaller value could undercut another thread's launch.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(max_shared_bytes())),
        "reserving shared memory");
}

// How many such blocks a multiprocessor holds at once.
template <typename Kernel>
int resident_blocks(Kernel* kernel, int threads, size_t shared_bytes) {
  allow_shared(kernel, shared_bytes);
  int blocks = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes),
        "working out the occupancy");
  return blocks;
}

// The grid may be smaller than `blocks`, so a kernel strides over its work by gridDim.x.
template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, size_t shared_bytes,
            Stream stream, Arguments... arguments) {
  constexpr int64_t kMaxBlocksPerMultiprocessor = 64;
  allow_shared(kernel, shared_bytes);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(std::min(blocks, kMaxBlocksPerMultiprocessor * multiprocessors()));
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream.handle);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace sensorserve::cuda
