#pragma once

// Marks a formula that both the CPU kernels and the CUDA kernels inline.
#ifdef __CUDACC__
#define SENSORSERVE_INLINE __device__ __forceinline__
#else
#define SENSORSERVE_INLINE inline __attribute__((always_inline))
#endif
