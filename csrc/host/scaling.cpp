// Range checks, scaling and quality, around a model's network. model/scaling.py has the same steps
// in NumPy, and each model's start-up check compares the two bit for bit.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <exception>
#include <memory>

#include "host/network_call.h"

namespace sensorserve::host {

// model/result.py mirrors these.
enum Quality : uint8_t { kGood, kUncertain, kBad };
enum Flag : uint8_t { kNone, kMissing, kOutOfRange };

struct InputColumn {
  double mean, scale;
  double low, high;       // Outside these, a reading is out of range.
  double floor, ceiling;  // Outside these, its row is bad.
};

struct OutputColumn {
  double mean, scale;
};

struct Scaling {
  const InputColumn* inputs;
  int64_t input_count;
  const OutputColumn* outputs;
  int64_t output_count;
  const double* sentinels;
  int64_t sentinel_count;

  bool is_missing(double reading) const {
    return std::isnan(reading) || std::count(sentinels, sentinels + sentinel_count, reading) > 0;
  }
};

struct Pipeline {
  const Scaling* scaling;
  bool (*run)(const NetworkCall*);
  const void* network;
};

#pragma GCC visibility push(default)
extern "C" {

// Returns the union of the flags that it set. A missing reading is NaN in `scaled`, and a bad row
// is zeros.
int sensorserve_preprocess(const Scaling* model, int64_t rows,
                           const double* readings,  // [rows, inputs]
                           float* scaled,           // [rows, inputs]
                           uint8_t* flags,          // [rows, inputs]
                           uint8_t* quality) {      // [rows]
  const Scaling scaling = *model;  // A copy, which the byte stores below cannot alias.
  const int64_t width = scaling.input_count;
  int seen = kNone;
  for (int64_t row = 0; row < rows; ++row, readings += width, scaled += width, flags += width) {
    int in_row = kNone;
    int64_t missing = 0;
    bool swamped = false;
    for (int64_t i = 0; i < width; ++i) {
      const InputColumn& column = scaling.inputs[i];
      const double reading = readings[i];
      Flag flag = kNone;
      scaled[i] = static_cast<float>((reading - column.mean) / column.scale);
      if (scaling.is_missing(reading)) {
        flag = kMissing;
        scaled[i] = NAN;
        ++missing;
      } else if (reading < column.low || reading > column.high) {
        flag = kOutOfRange;
        swamped |= reading < column.floor || reading > column.ceiling;
      }
      flags[i] = flag;
      in_row |= flag;
    }
    const bool bad = swamped || missing == width;
    if (bad) std::fill_n(scaled, width, 0.0f);
    quality[row] = bad ? kBad : in_row ? kUncertain : kGood;
    seen |= in_row;
  }
  return seen;
}

// A row with a prediction that float32 cannot hold becomes bad. Every bad row is NaN. It may work
// in place.
void sensorserve_postprocess(const Scaling* model, int64_t rows,
                             const float* scaled,  // [rows, outputs]
                             float* predictions,   // [rows, outputs]
                             uint8_t* quality) {   // [rows]
  const Scaling scaling = *model;
  const int64_t width = scaling.output_count;
  for (int64_t row = 0; row < rows; ++row, scaled += width, predictions += width) {
    for (int64_t i = 0; i < width; ++i) {
      const double value = scaled[i] * scaling.outputs[i].scale + scaling.outputs[i].mean;
      if (std::abs(value) <= FLT_MAX) {
        predictions[i] = static_cast<float>(value);
      } else {
        quality[row] = kBad;
      }
    }
    if (quality[row] == kBad) std::fill_n(predictions, width, NAN);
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
