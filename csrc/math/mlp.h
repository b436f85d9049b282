// A multilayer perceptron as the forward kernels see it.
//
// Every kernel computes an output as one chain, in this order:
//   sum = bias[n];  for k in 0..inputs: sum = fma(weight[n][k], input[k], sum)
// No kernel splits or reorders that chain. This is what gives a row the same bits in any batch,
// whichever tile shape or thread handles it.
#pragma once

#include "math/activation.h"
#include "math/array.h"

namespace sensorserve {

// One call's limits; ops/mlp/arguments.py mirrors them. Two float64 activation buffers of this
// width fit the 64 KiB of shared memory of the smallest supported GPU.
constexpr int kMaxLayers = 16;
constexpr int kMaxWidth = 1024;

struct Layer {
  Input weight;  // [outputs, inputs]
  Input bias;    // [outputs]
  int inputs;
  int outputs;
};

struct Mlp {
  Layer layers[kMaxLayers];
  int depth;
  int activation;       // Applied between layers, never after the last.
  bool activate_input;  // Also applied to the input: this call continues an earlier one.
  int64_t rows;
  Input x;   // [rows, inputs()]
  Output y;  // [rows, outputs()]

  SENSORSERVE_ANYWHERE int inputs() const { return layers[0].inputs; }
  SENSORSERVE_ANYWHERE int outputs() const { return layers[depth - 1].outputs; }

  // Activations alternate between two buffers, starting with the input in buffer 0.
  int buffer_width(int buffer) const {
    int width = buffer == 0 ? inputs() : 0;
    for (int i = 1 - buffer; i < depth; i += 2) {
      if (layers[i].outputs > width) width = layers[i].outputs;
    }
    return width;
  }
};

}  // namespace sensorserve
