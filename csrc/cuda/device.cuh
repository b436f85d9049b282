// Device code that every kernel shares.
#pragma once

#include <cuda_runtime.h>

#include "math/inline.h"

namespace sensorserve::cuda {

// All shared memory is dynamic, so that the host emulator can poison and bound it.
extern __shared__ __align__(16) unsigned char shared_memory[];

// N neighbouring values that move in as few instructions as their alignment allows.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];
};

template <int N, typename T>
SENSORSERVE_INLINE Pack<T, N> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, typename T>
SENSORSERVE_INLINE void store_pack(T* to, Pack<T, N> pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

struct DeviceMath {
  static SENSORSERVE_INLINE float exp(float x) { return ::expf(x); }
  static SENSORSERVE_INLINE double exp(double x) { return ::exp(x); }
  static SENSORSERVE_INLINE float expm1(float x) { return ::expm1f(x); }
  static SENSORSERVE_INLINE double expm1(double x) { return ::expm1(x); }
  static SENSORSERVE_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
  static SENSORSERVE_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }
};

}  // namespace sensorserve::cuda
