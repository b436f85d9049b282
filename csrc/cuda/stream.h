#pragma once

namespace sensorserve::cuda {

// A cudaStream_t on the current device. Opaque, so that callers need no CUDA header.
struct Stream {
  void* handle;
};

}  // namespace sensorserve::cuda
