// The steps of math/scaling.h, on a batch in the host's memory.
#include "math/scaling.h"

#include <algorithm>
#include <exception>
#include <memory>

#include "host/network_call.h"

namespace sensorserve::host {

struct Pipeline {
  const Scaling* scaling;
  bool (*run)(const NetworkCall*);
  const void* network;
};

#pragma GCC visibility push(default)
extern "C" {

// Returns the union of the flags that it set.
int sensorserve_preprocess(const Scaling* model, int64_t rows,
                           const double* readings,  // [rows, inputs]
                           float* scaled,           // [rows, inputs]
                           uint8_t* flags,          // [rows, inputs]
                           uint8_t* quality) {      // [rows]
  const Scaling scaling = *model;  // A copy, which the byte stores below cannot alias.
  const int64_t width = scaling.input_count;
  int seen = kNone;
  for (int64_t row = 0; row < rows; ++row, readings += width, scaled += width, flags += width) {
    seen |= scaling.preprocess(readings, scaled, flags, quality[row]);
  }
  return seen;
}

void sensorserve_postprocess(const Scaling* model, int64_t rows,
                             const float* scaled,  // [rows, outputs]
                             float* predictions,   // [rows, outputs]
                             uint8_t* quality) {   // [rows]
  const Scaling scaling = *model;
  const int64_t width = scaling.output_count;
  for (int64_t row = 0; row < rows; ++row, scaled += width, predictions += width) {
    scaling.postprocess(scaled, predictions, quality[row]);
  }
}

// Does all three steps, and returns whether every row is good. If one is not, or memory runs out,
// `predictions` means nothing, and the caller takes the steps one at a time.
bool sensorserve_predict(const Pipeline* model, int64_t rows,
                         const double* readings,  // [rows, inputs]
                         float* predictions) {    // [rows, outputs]
  try {
    const int64_t values = rows * model->scaling->input_count;
    const std::unique_ptr<float[]> scaled(new float[values]);
    const std::unique_ptr<uint8_t[]> codes(new uint8_t[rows + values]);
    uint8_t *const quality = codes.get(), *const flags = quality + rows;
    if (sensorserve_preprocess(model->scaling, rows, readings, scaled.get(), flags, quality)) {
      return false;
    }
    const NetworkCall call{model->network, rows, scaled.get(), predictions};
    if (!model->run(&call)) return false;
    sensorserve_postprocess(model->scaling, rows, predictions, predictions, quality);
    return std::count(quality, quality + rows, kGood) == rows;
  } catch (const std::exception&) {
    return false;
  }
}
}
#pragma GCC visibility pop

}  // namespace sensorserve::host
