// Range checks, scaling and quality, around a model's network. inference/scaling.py has the same
// steps in NumPy, and each model's start-up check compares them bit for bit.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "math/inline.h"

namespace sensorserve {

// inference/result.py mirrors these.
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

  // Takes one row, and returns the union of its flags. A missing reading is NaN in `scaled`, and a
  // bad row is zeros.
  SENSORSERVE_INLINE int preprocess(const double* readings, float* scaled, uint8_t* flags,
                                    uint8_t& quality) const {
    int seen = kNone;
    int64_t missing = 0;
    bool swamped = false;
    for (int64_t i = 0; i < input_count; ++i) {
      const InputColumn& column = inputs[i];
      const double reading = readings[i];
      Flag flag = kNone;
      scaled[i] = static_cast<float>((reading - column.mean) / column.scale);
      if (is_missing(reading)) {
        flag = kMissing;
        scaled[i] = NAN;
        ++missing;
      } else if (reading < column.low || reading > column.high) {
        flag = kOutOfRange;
        swamped |= reading < column.floor || reading > column.ceiling;
      }
      flags[i] = flag;
      seen |= flag;
    }
    const bool bad = swamped || missing == input_count;
    for (int64_t i = 0; bad && i < input_count; ++i) scaled[i] = 0;
    quality = bad ? kBad : seen ? kUncertain : kGood;
    return seen;
  }

  // Takes one row, perhaps in place. A prediction that float32 cannot hold makes the row bad, and
  // a bad row is NaN.
  SENSORSERVE_INLINE void postprocess(const float* scaled, float* predictions,
                                      uint8_t& quality) const {
    for (int64_t i = 0; i < output_count; ++i) {
      const double value = scaled[i] * outputs[i].scale + outputs[i].mean;
      if (fabs(value) <= FLT_MAX) {
        predictions[i] = static_cast<float>(value);
      } else {
        quality = kBad;
      }
    }
    if (quality != kBad) return;
    for (int64_t i = 0; i < output_count; ++i) predictions[i] = NAN;
  }

 private:
  SENSORSERVE_INLINE bool is_missing(double reading) const {
    bool missing = reading != reading;
    for (int64_t i = 0; i < sentinel_count; ++i) missing |= reading == sentinels[i];
    return missing;
  }
};

}  // namespace sensorserve
