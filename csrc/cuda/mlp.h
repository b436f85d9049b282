#pragma once

#include <cstdint>

#include "cuda/stream.h"
#include "math/mlp.h"

namespace sensorserve::cuda {

// One launch; rows must be positive. x: [rows, mlp.inputs()], y: [rows, mlp.outputs()].
template <typename T>
void mlp_forward(const Mlp<T>& mlp, const T* x, T* y, int64_t rows, Stream stream);

}  // namespace sensorserve::cuda
