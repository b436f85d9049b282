// fused_mlp: the simplest plan, on weights as they are stored; and its backward pass.
#include <algorithm>

#include "math/mlp_plan.h"
#include "ops/device.h"

namespace sensorserve::ops {
namespace {

using Tensors = std::vector<Tensor>;

struct Mlp {
  Layer layers[kMaxLayers];
  int depth;
  int activation;  // Applied between layers, never after the last.
  int64_t rows;
  Input x;  // [rows, widths[0]]
  int widths[kMaxLayers + 1];

  int outputs() const { return widths[depth]; }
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
  int inputs = mlp.widths[0] = checked_width(x.sizes().back());
  for (int i = 0; i < mlp.depth; ++i) {
    Tensor &weight = weights[i], &bias = biases[i];
    lead.check(weight, {"weights", i});
    SENSORSERVE_CHECK(weight.dim() == 2 && weight.size(1) == inputs, Name("weights", i),
                      " must have shape [outputs, ", inputs, "] to follow ",
                      i == 0 ? "x" : "the layer before", ", not ", text(weight.sizes()));
    const int outputs = checked_width(weight.size(0));
    lead.check(bias, {"biases", i}, {int64_t{outputs}});
    weight = dense(weight), bias = dense(bias);
    mlp.layers[i] = {input(weight), input(bias)};
    inputs = mlp.widths[i + 1] = outputs;
  }
  return mlp;
}

// With activate_input, the activation is also applied to x: this call continues an earlier one.
Tensor fused_mlp(Tensor x, Tensors weights, Tensors biases, int64_t activation,
                 bool activate_input) {
  const Mlp mlp = describe(x, weights, biases, activation);
  const Tensor y = new_output(x, with_last(x, mlp.outputs()));
  if (mlp.rows == 0) return y;
  MlpPlan job(mlp.layers, mlp.widths, mlp.depth, mlp.activation, activate_input);
  job.rows = mlp.rows, job.x = mlp.x, job.y = output(y);
  Device(x).run_plan(job);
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
    const int64_t width = mlp.widths[i];
    if (i > 0) {
      const Layer& last = mlp.layers[i - 1];
      const Output sums = device.scratch(rows * width);
      device.run(Gemm{{after[i - 1], mlp.widths[i - 1], 1},
                      {last.weight, 1, mlp.widths[i - 1]},
                      sums,
                      rows,
                      width,
                      mlp.widths[i - 1],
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
    const int64_t inputs = mlp.widths[i], outputs = mlp.widths[i + 1];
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
