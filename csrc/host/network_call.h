#pragma once

#include <cstdint>

namespace sensorserve {

// One call of a prepared float32 network, on plain memory.
struct NetworkCall {
  const void* network;
  int64_t rows;
  const float* x;  // [rows, inputs]
  float* y;        // [rows, outputs]
};

}  // namespace sensorserve
