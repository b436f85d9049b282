// A row program: a short list of steps that take each row by itself from its inputs to its outputs.
//
// A row has a scratch line of slots. Its inputs are put in the first slots, each step reads some
// slots and writes others, and what the last step writes is the output. So a slice costs nothing.
//
// No kernel reorders a row's arithmetic, which gives a row the same bits in any batch, whichever
// tile or thread handles it. A linear step computes each output as one chain:
//   sum = bias[n];  for k in 0..inputs: sum = fma(weight[n][k], input[k], sum)
// A sum along the row adds value j to partial sum j % 16, in order, and then folds those in halves.
#pragma once

#include "math/activation.h"
#include "math/array.h"

namespace sensorserve {

// ops/program/steps.py mirrors these. The steps fit a CUDA kernel's 4 KiB of parameters, and the
// slots of its smallest tile fit the 64 KiB of shared memory of the smallest supported GPU.
constexpr int kMaxSteps = 120;
constexpr int kMaxSlots = 3000;
constexpr int kPanel = 16;  // A packed weight is [outputs / kPanel][inputs][kPanel], zero-padded.
constexpr int kPartialSums = 16;

// x is what a step reads at `from`, and y what it writes at `to`. The constants that each kind
// takes are in brackets.
enum class StepKind : uint8_t {
  copy,
  linear,      // [weight, bias]
  encode,      // y[j] = clamp((x[j / repeat] + shift) * scale + offset, low, high)  [those five]
  add,         // x + the slots at `other`
  multiply,    // x * the slots at `other`
  mean,        // y[j] = the mean of x[j], x[j + width], ...
  layer_norm,  // [weight, bias, eps]
  softmax,
};
constexpr int kStepKinds = 8;

struct Step {
  StepKind kind;
  int8_t activation;  // Applied to y, or kNoActivation.
  uint16_t to, from, other;
  uint16_t inputs, width;  // Of x and of y.
  const void* constants;
  const void* bias;  // Of a linear step.

  bool is_binary() const { return kind == StepKind::add || kind == StepKind::multiply; }
  SENSORSERVE_ANYWHERE int repeat() const { return width / inputs; }
  SENSORSERVE_ANYWHERE int members() const { return inputs / width; }
  SENSORSERVE_ANYWHERE int packed_index(int n, int k) const {
    return (n / kPanel * inputs + k) * kPanel + n % kPanel;
  }
  SENSORSERVE_ANYWHERE int packed_weights() const { return padded(width) * inputs; }
  // Each step's packed constants are padded to whole panels, which keeps the weights aligned.
  SENSORSERVE_ANYWHERE int constant_count() const {
    return padded(kind == StepKind::linear       ? packed_weights() + width
                  : kind == StepKind::encode     ? 5 * width
                  : kind == StepKind::layer_norm ? 2 * width + 1
                                                 : 0);
  }
  static SENSORSERVE_ANYWHERE int padded(int count) {
    return (count + kPanel - 1) / kPanel * kPanel;
  }
};

struct Program {
  Step steps[kMaxSteps];
  int step_count;
  int inputs, slots;
  // Packed constants have the compute type, and follow each other. Otherwise every step is a copy
  // or is linear, with its weight and bias as nn.Linear stores them, in the dtype of x.
  bool packed;
  int64_t rows;
  Input x;     // [rows, inputs]
  Output y;    // [rows, last().width]
  void* room;  // On CUDA, for constants that are not packed: space to pack them.

  int64_t constant_count() const {
    int64_t count = 0;
    for (int i = 0; i < step_count; ++i) count += steps[i].constant_count();
    return count;
  }
  SENSORSERVE_ANYWHERE const Step& last() const { return steps[step_count - 1]; }
};

}  // namespace sensorserve
