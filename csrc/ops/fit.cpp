// The training step, on plain memory. extension/bindings/fit_code.py checks the arguments.
#ifndef USE_CUDA

#include "ops/backend.h"

namespace sensorserve::ops {

#pragma GCC visibility push(default)
// Returns false if memory runs out.
extern "C" bool sensorserve_fit(const Fit* job) {
  try {
    Backend().run(*job);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}
#pragma GCC visibility pop

}  // namespace sensorserve::ops

#endif
