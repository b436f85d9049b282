#include <cuda_runtime.h>

#include <algorithm>

#include "snake.h"

template <typename T>
__global__ void snake_kernel(const T* x, T* y, int64_t count, bool slope) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) {
    y[i] = snake_at(x[i], slope);
  }
}

template <typename T>
const char* snake_on_gpu(const T* x, T* y, int64_t count, bool slope, void* stream) {
  cudaLaunchConfig_t config = {};
  config.blockDim = dim3(256);
  config.gridDim = dim3(std::min<int64_t>((count + 255) / 256, 4096));
  config.stream = static_cast<cudaStream_t>(stream);
  const cudaError_t status = cudaLaunchKernelEx(&config, snake_kernel<T>, x, y, count, slope);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

template const char* snake_on_gpu(const float*, float*, int64_t, bool, void*);
template const char* snake_on_gpu(const double*, double*, int64_t, bool, void*);
