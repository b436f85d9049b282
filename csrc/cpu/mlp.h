#pragma once

#include <cstdint>

#include "cpu/variant.h"
#include "math/mlp.h"

namespace sensorserve::cpu {

// Runs on the calling thread. x: [rows, mlp.inputs()], y: [rows, mlp.outputs()].
template <Variant V, typename T>
void mlp_forward(const Mlp<T>& mlp, const T* x, T* y, int64_t rows);

}  // namespace sensorserve::cpu
