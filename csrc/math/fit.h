// Some training steps of one network: forward, Huber loss, backward and AdamW, in one call.
//
// training/models/mlp.py has the same steps in PyTorch, and extension/bindings/fit_code.py mirrors
// the struct.
#pragma once

#include <cstdint>

namespace sensorserve {

struct Fit {
  static constexpr int kBatch = 256, kMasks = 8191;
  static constexpr float kBeta1 = 0.9f, kBeta2 = 0.99f, kEps = 1e-8f;

  int64_t inputs, width, layers, outputs;  // `layers` counts the hidden ones.
  int64_t bins;                            // Of each input's piecewise-linear encoding, or 0.
  int64_t activation, dropout;             // The second says whether to use the masks.
  int64_t first_step, steps;
  const float* x;        // [rows, inputs]
  const float* y;        // [rows, outputs], with NaN where there is no true value
  const float* knots;    // [inputs, bins + 1], rising, and padded with infinity
  const float* centres;  // [inputs, bins]: each bin's mean encoding
  const float* noise;    // A row adds `inputs` of these to its own, from its offset on.
  const float* masks;    // [kMasks + width]. A hidden row's start at (layer + 1) * offset % kMasks.
  const int32_t* rows;   // [steps, kBatch]
  const int32_t* offsets;  // [steps, kBatch]
  const float* rates;      // [steps]
  // For each layer its weight [from, to] and its bias. Then `slopes` and `spots`, each
  // [inputs, bins, width]: a bin's rise for all that follows it, and for its upper knot alone.
  float* parameters;
  float* moments;  // [2, parameters]
  double weight_decay;
};

}  // namespace sensorserve
