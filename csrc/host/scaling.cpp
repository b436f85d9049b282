// The steps of math/scaling.h, on a batch in the host's memory.
#include "math/scaling.h"

#include "host/python.h"

namespace sensorserve::host {
namespace {

// Returns the union of the flags that it set.
int preprocess(const Scaling* model, int64_t rows,
               const double* readings,  // [rows, inputs]
               float* scaled,           // [rows, inputs]
               uint8_t* flags,          // [rows, inputs]
               uint8_t* quality) {      // [rows]
  const Scaling scaling = *model;       // A copy, which the byte stores below cannot alias.
  const int64_t width = scaling.input_count;
  int seen = kNone;
  for (int64_t row = 0; row < rows; ++row, readings += width, scaled += width, flags += width) {
    seen |= scaling.preprocess(readings, scaled, flags, quality[row]);
  }
  return seen;
}

void postprocess(const Scaling* model, int64_t rows,
                 const float* scaled,  // [rows, outputs]
                 float* predictions,   // [rows, outputs]
                 uint8_t* quality) {   // [rows]
  const Scaling scaling = *model;
  const int64_t width = scaling.output_count;
  for (int64_t row = 0; row < rows; ++row, scaled += width, predictions += width) {
    scaling.postprocess(scaled, predictions, quality[row]);
  }
}

}  // namespace

SENSORSERVE_BUILTIN(preprocess, released_if_large);
SENSORSERVE_BUILTIN(postprocess, released_if_large);

}  // namespace sensorserve::host
