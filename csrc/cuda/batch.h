// A batch that starts and ends in the host's memory. It goes through the device in parts, on lanes
// that take turns, so that one part's copies overlap another's kernels. It allocates nothing.
#pragma once

#include "math/plan.h"
#include "math/scaling.h"

namespace sensorserve::cuda {

// A cudaStream_t on the current device. Opaque, so that callers need no CUDA header.
struct Stream {
  void* handle;
};

// extension/bindings/device_code.py mirrors these.
constexpr int kLanes = 2;

struct Lane {
  Stream stream;
  void* host;  // Pinned.
  void* device;
  int64_t bytes;    // Of each buffer, in every lane.
  void* workspace;  // On the device. It has room for any batch of the plan.
};

struct Batch {
  const Plan* plan;        // In float32, with its constants on the device.
  const int32_t* code;     // A copy of the plan's, on the device.
  const Scaling* scaling;  // With its tables on the device. If it is null, only the plan runs.
  const Lane* lanes;
  int64_t rows;
  const void* x;     // [rows, inputs]: float64 readings with scaling, and float32 without.
  float* y;          // [rows, outputs]
  uint8_t* quality;  // [rows], with scaling.
  uint8_t* flags;    // [rows, inputs], with scaling.
};

// Returns when the results are in place.
void run(const Batch& batch);

}  // namespace sensorserve::cuda
