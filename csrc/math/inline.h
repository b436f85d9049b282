#pragma once

// SENSORSERVE_INLINE marks kernel code, which is device code under nvcc. SENSORSERVE_ANYWHERE marks
// code that launch code calls too.
#ifdef __CUDACC__
#define SENSORSERVE_INLINE __device__ __forceinline__
#define SENSORSERVE_ANYWHERE __host__ __device__ __forceinline__
#else
#define SENSORSERVE_INLINE inline __attribute__((always_inline))
#define SENSORSERVE_ANYWHERE SENSORSERVE_INLINE
#endif
