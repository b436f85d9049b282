#pragma once

#include "cpu/simd.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

// Applies one of Activations in place. It is the elementwise op's own loop, in map.cpp.
template <typename T>
void activate(int activation, T* values, int64_t count);

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
