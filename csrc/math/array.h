// Memory whose element type is known at run time.
//
// Kernels exist for two compute types: double for float64, and float for everything else. They
// convert as they load and store, so the 16-bit types add no kernels to compile.
#pragma once

#include <cstdint>

#include "math/inline.h"

namespace sensorserve {

enum class DType : int { f16, bf16, f32, f64 };

template <typename T>
constexpr DType kDType = sizeof(T) == 8 ? DType::f64 : DType::f32;

SENSORSERVE_ANYWHERE int element_bytes(DType dtype) {
  return dtype == DType::f64 ? 8 : dtype == DType::f32 ? 4 : 2;
}

inline DType compute_dtype(DType dtype) { return dtype == DType::f64 ? dtype : DType::f32; }

// Calls body(T{}) with the compute type.
template <typename Body>
void with_compute_type(DType dtype, Body body) {
  dtype == DType::f64 ? body(double{}) : body(float{});
}

struct Input {
  const void* data;  // Null for an optional argument that was left out.
  DType dtype;

  SENSORSERVE_ANYWHERE Input operator+(int64_t elements) const {
    return {static_cast<const char*>(data) + elements * element_bytes(dtype), dtype};
  }
};

struct Output {
  void* data;
  DType dtype;

  SENSORSERVE_ANYWHERE Output operator+(int64_t elements) const {
    return {static_cast<char*>(data) + elements * element_bytes(dtype), dtype};
  }
  SENSORSERVE_ANYWHERE operator Input() const { return {data, dtype}; }
};

SENSORSERVE_ANYWHERE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SENSORSERVE_ANYWHERE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

}  // namespace sensorserve
