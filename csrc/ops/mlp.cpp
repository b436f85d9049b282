// fused_mlp: the simplest row program, on weights as they are stored; and its backward pass.
#include <algorithm>

#include "ops/device.h"

namespace sensorserve::ops {
namespace {

using Tensors = std::vector<Tensor>;

// One call's limits; ops/mlp/arguments.py mirrors them.
constexpr int kMaxLayers = 16;
constexpr int kMaxWidth = 1024;
static_assert(2 * kMaxWidth <= kMaxSlots);

struct Layer {
  Input weight;  // [outputs, inputs]
  Input bias;    // [outputs]
  int inputs;
  int outputs;
};

struct Mlp {
  Layer layers[kMaxLayers];
  int depth;
  int activation;  // Applied between layers, never after the last.
  int64_t rows;
  Input x;  // [rows, layers[0].inputs]

  int outputs() const { return layers[depth - 1].outputs; }
};

int checked_width(int64_t width) {
  SENSORSERVE_CHECK(width >= 1 && width <= kMaxWidth, "x and weights must be 1 to ", kMaxWidth,
                    " wide, not ", width);
  return static_cast<int>(width);
}

// Checks the arguments, and replaces them with dense tensors.
Mlp describe(Tensor& x, Tensors& weights, Tensors& biases, int64_t activation) {
  dtype_of(x, "x");
  SENSORSERVE_CHECK(x.dim() >= 1, "x must have at least one dimension");
  SENSORSERVE_CHECK(!weights.empty() && weights.size() <= kMaxLayers, "weights must hold 1 to ",
                    kMaxLayers, " layers, not ", weights.size());
  SENSORSERVE_CHECK(activation >= 0 && activation < Activations::kSize, "activation ", activation,
                    " is unknown");
  x = dense(x);
  Mlp mlp{{},
          static_cast<int>(weights.size()),
          static_cast<int>(activation),
          leading_count(x),
          input(x)};
  SENSORSERVE_CHECK(biases.size() == weights.size(), "biases must hold one tensor for each of the ",
                    weights.size(), " weights, not ", biases.size());
  const Lead lead(x, "x");
  int inputs = checked_width(x.sizes().back());
  for (int i = 0; i < mlp.depth; ++i) {
    Tensor &weight = weights[i], &bias = biases[i];
    lead.check(weight, {"weights", i});
    SENSORSERVE_CHECK(weight.dim() == 2 && weight.size(1) == inputs, Name("weights", i),
                      " must have shape [outputs, ", inputs, "] to follow ",
                      i == 0 ? "x" : "the layer before", ", not ", text(weight.sizes()));
    const int outputs = checked_width(weight.size(0));
    lead.check(bias, {"biases", i}, {int64_t{outputs}});
    weight = dense(weight), bias = dense(bias);
    mlp.layers[i] = {input(weight), input(bias), inputs, outputs};
    inputs = outputs;
  }
  return mlp;
}

// The layers write to two ranges of slots in turn, starting with the input in the first.
Program as_program(const Mlp& mlp, bool activate_input) {
  int widths[2] = {mlp.layers[0].inputs, 0};
  for (int i = 0; i < mlp.depth; ++i) {
    widths[1 - i % 2] = std::max(widths[1 - i % 2], mlp.layers[i].outputs);
  }
  const int starts[2] = {0, static_cast<int>(ceil_div(widths[0], kPanel)) * kPanel};
  Program job{{}, 0, mlp.layers[0].inputs, starts[1] + widths[1], false, mlp.rows, mlp.x};
  if (activate_input) {
    Step& step = job.steps[job.step_count++];
    step.kind = StepKind::copy, step.activation = mlp.activation;
    step.inputs = step.width = job.inputs;
  }
  for (int i = 0; i < mlp.depth; ++i) {
    const Layer& layer = mlp.layers[i];
    Step& step = job.steps[job.step_count++];
    step.kind = StepKind::linear;
    step.activation = i + 1 < mlp.depth ? mlp.activation : kNoActivation;
    step.from = starts[i % 2], step.to = starts[1 - i % 2];
    step.inputs = layer.inputs, step.width = layer.outputs;
    step.constants = layer.weight.data, step.bias = layer.bias.data;
  }
  return job;
}

// With activate_input, the activation is also applied to x: this call continues an earlier one.
Tensor fused_mlp(Tensor x, Tensors weights, Tensors biases, int64_t activation,
                 bool activate_input) {
  const Mlp mlp = describe(x, weights, biases, activation);
  const Tensor y = new_output(x, with_last(x, mlp.outputs()));
  if (mlp.rows == 0) return y;
  Program job = as_program(mlp, activate_input);
  job.y = output(y);
  Device device(x);
#ifdef USE_CUDA
  job.room = device.scratch(job.constant_count()).data;
#endif
  device.run(job);
  return y;
}

// Returns each layer's weight and bias gradients, and then that of x if it is wanted. The forward
// pass kept nothing, so this one works the activations out again, in the compute type.
Tensors fused_mlp_backward(Tensor grad, Tensor x, Tensors weights, Tensors biases,
                           int64_t activation, bool activate_input, bool for_x) {
  const Mlp mlp = describe(x, weights, biases, activation);
  Lead(x, "x").check(grad, "grad", with_last(x, mlp.outputs()));
  Tensors results;
  for (int i = 0; i < mlp.depth; ++i) {
    results.push_back(new_output(x, weights[i].sizes().vec()));
    results.push_back(new_output(x, biases[i].sizes().vec()));
  }
  if (for_x) results.push_back(new_output(x, x.sizes().vec()));
  const int64_t rows = mlp.rows;
  if (rows == 0) {
    for (const Tensor& result : results) filled(result, 0);
    return results;
  }

  Device device(x);
  // Each layer's input, before and after its activation.
  Input before[kMaxLayers] = {mlp.x}, after[kMaxLayers] = {mlp.x};
  for (int i = 0; i < mlp.depth; ++i) {
    const int64_t width = mlp.layers[i].inputs;
    if (i > 0) {
      const Layer& last = mlp.layers[i - 1];
      const Output sums = device.scratch(rows * width);
      device.run(Gemm{{after[i - 1], last.inputs, 1},
                      {last.weight, 1, last.inputs},
                      sums,
                      rows,
                      width,
                      last.inputs,
                      1,
                      last.bias});
      before[i] = sums;
    }
    if (i > 0 || activate_input) {
      const Output values = device.scratch(rows * width);
      device.run(Map{mlp.activation, false, {1, 1}, rows * width, {{before[i]}}, values});
      after[i] = values;
    }
  }

  grad = dense(grad);
  Input slope = input(grad);  // Of the current layer's output.
  for (int i = mlp.depth - 1; i >= 0; --i) {
    const int64_t inputs = mlp.layers[i].inputs, outputs = mlp.layers[i].outputs;
    device.multiply({{slope, 1, outputs},
                     {after[i], inputs, 1},
                     output(results[2 * i]),
                     outputs,
                     inputs,
                     rows});
    device.sum(slope, output(results[2 * i + 1]), 1, rows, outputs);
    if (i == 0 && !for_x) break;
    // The activated input has served its purpose, so its memory takes its gradient.
    const bool activated = i > 0 || activate_input;
    const Output spare{const_cast<void*>(after[i].data), after[i].dtype};
    const Output next = i > 0 ? spare : output(results.back());
    device.run(Gemm{{slope, outputs, 1},
                    {mlp.layers[i].weight, inputs, 1},
                    activated ? spare : next,
                    rows,
                    inputs,
                    outputs});
    if (activated)
      device.run(Map{mlp.activation, true, {1, 1}, rows * inputs, {{spare}, {before[i]}}, next});
    slope = next;
  }
  return results;
}

}  // namespace

SENSORSERVE_REGISTER(m) {
  implement(m, "fused_mlp", TORCH_BOX(&fused_mlp));
  implement(m, "fused_mlp_backward", TORCH_BOX(&fused_mlp_backward));
}

}  // namespace sensorserve::ops
