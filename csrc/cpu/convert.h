// Moves runs of elements between their stored type and the compute type T. A kernel works through
// small buffers, which stay in the cache, and skips them where the stored type is T already.
#pragma once

#include "cpu/simd.h"
#include "math/array.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

// to[i] = from[i * stride]
template <typename T>
void read(Input from, int64_t stride, int64_t count, T* to);

// Rounds to nearest, ties to even.
template <typename T>
void write(const T* from, int64_t count, Output to);

template <typename T>
SENSORSERVE_INLINE const T* native(Input array) {
  return static_cast<const T*>(array.data);
}

template <typename T>
SENSORSERVE_INLINE const T* readable(Input from, int64_t count, T* buffer) {
  if (from.dtype == kDType<T>) return native<T>(from);
  read(from, 1, count, buffer);
  return buffer;
}

// Where to put results that commit() then delivers.
template <typename T>
SENSORSERVE_INLINE T* writable(Output to, T* buffer) {
  return to.dtype == kDType<T> ? static_cast<T*>(to.data) : buffer;
}

template <typename T>
SENSORSERVE_INLINE void commit(const T* results, int64_t count, Output to) {
  if (to.dtype != kDType<T>) write(results, count, to);
}

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
