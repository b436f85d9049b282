// One fault for each of compute-sanitizer's tools. The argument names the tool.
#include <cuda_runtime.h>

#include <string>

__global__ void memcheck(int* data) { data[threadIdx.x + 1] = 1; }

__global__ void initcheck(int* data) { data[threadIdx.x] += 1; }

__global__ void racecheck(int* data) {
  __shared__ volatile int shared[64];
  shared[threadIdx.x] = threadIdx.x;
  data[threadIdx.x] = shared[63 - threadIdx.x];
}

__global__ void synccheck(int* data) {
  if (threadIdx.x <= 16) __syncwarp(0xffff);  // Thread 16 is not in its own mask.
  data[threadIdx.x] = 1;
}

int main(int, char** arguments) {
  const std::string tool = arguments[1];
  int* data;
  cudaMalloc(&data, 64 * sizeof(int));
  if (tool == "memcheck") memcheck<<<1, 64>>>(data);
  if (tool == "initcheck") initcheck<<<1, 64>>>(data);
  if (tool == "racecheck") racecheck<<<1, 64>>>(data);
  if (tool == "synccheck") synccheck<<<1, 64>>>(data);
  cudaDeviceSynchronize();
}
