// fused_mlp takes one tensor per weight and bias. packed_mlp takes them all in one flat tensor,
// which is cheaper to pass. Both run the same kernels, and share one backward pass.
#include "ops/device.h"

namespace sensorserve::ops {
namespace {

using Tensors = std::vector<Tensor>;

// The network without its layers. Replaces x with a dense tensor.
Mlp outline(Tensor& x, int64_t depth, int64_t activation, bool activate_input) {
  dtype_of(x, "x");
  SENSORSERVE_CHECK(x.dim() >= 1, "x must have at least one dimension");
  SENSORSERVE_CHECK(depth >= 1 && depth <= kMaxLayers, "weights must hold 1 to ", kMaxLayers,
                    " layers, not ", depth);
  SENSORSERVE_CHECK(activation >= 0 && activation < Activations::kSize, "activation ", activation,
                    " is unknown");
  x = dense(x);
  return {{},
          static_cast<int>(depth),
          static_cast<int>(activation),
          activate_input,
          leading_count(x),
          input(x)};
}

int checked_width(int64_t width) {
  SENSORSERVE_CHECK(width >= 1 && width <= kMaxWidth, "x and weights must be 1 to ", kMaxWidth,
                    " wide, not ", width);
  return static_cast<int>(width);
}

// Checks the arguments, and replaces them with dense tensors.
Mlp describe(Tensor& x, Tensors& weights, Tensors& biases, int64_t activation,
             bool activate_input) {
  Mlp mlp = outline(x, weights.size(), activation, activate_input);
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

Tensor forward(Mlp& mlp, const Tensor& x) {
  const Tensor y = new_output(x, with_last(x, mlp.outputs()));
  if (mlp.rows == 0) return y;
  mlp.y = output(y);
  Backend(x).run(mlp);
  return y;
}

Tensor fused_mlp(Tensor x, Tensors weights, Tensors biases, int64_t activation,
                 bool activate_input) {
  Mlp mlp = describe(x, weights, biases, activation, activate_input);
  return forward(mlp, x);
}

// Points each layer, whose widths are set, at its part of the packed parameters.
void unpack(Mlp& mlp, Input next) {
  for (int i = 0; i < mlp.depth; ++i) {
    Layer& layer = mlp.layers[i];
    layer.weight = next;
    layer.bias = layer.weight + layer.outputs * layer.inputs;
    next = layer.bias + layer.outputs;
  }
}

// parameters: each layer's weight and then its bias, flattened. widths: the input's and then each
// layer's.
Tensor packed_mlp(Tensor x, Tensor parameters, Sizes widths, int64_t activation,
                  bool activate_input) {
  Mlp mlp = outline(x, static_cast<int64_t>(widths.size()) - 1, activation, activate_input);
  SENSORSERVE_CHECK(x.sizes().back() == widths[0], "x must have shape [..., ", widths[0], "], not ",
                    text(x.sizes()));
  int64_t count = 0;
  for (int i = 0; i < mlp.depth; ++i) {
    mlp.layers[i].inputs = checked_width(widths[i]);
    mlp.layers[i].outputs = checked_width(widths[i + 1]);
    count += (widths[i] + 1) * widths[i + 1];
  }
  Lead(x, "x").check(parameters, "parameters", {count});
  parameters = dense(parameters);
  unpack(mlp, input(parameters));
  return forward(mlp, x);
}

// Returns each layer's weight and bias gradients, and then that of x if it is wanted. The forward
// pass kept nothing, so this one works the activations out again, in the compute type.
Tensors fused_mlp_backward(Tensor grad, Tensor x, Tensors weights, Tensors biases,
                           int64_t activation, bool activate_input, bool for_x) {
  const Mlp mlp = describe(x, weights, biases, activation, activate_input);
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

#ifndef USE_CUDA
// The constant arguments of a float32 packed_mlp call that has already passed its checks.
struct PackedMlp {
  const float* parameters;
  const int64_t* widths;
  int64_t depth, activation, activate_input;
};

// Runs that call on plain memory, as the network of host/scaling.cpp's sensorserve_predict.
extern "C" __attribute__((visibility("default"))) void sensorserve_packed_mlp(
    const PackedMlp* packed, int64_t rows, const float* x, float* y) {
  Mlp mlp{{},
          static_cast<int>(packed->depth),
          static_cast<int>(packed->activation),
          packed->activate_input != 0,
          rows,
          {x, DType::f32},
          {y, DType::f32}};
  for (int i = 0; i < mlp.depth; ++i) {
    mlp.layers[i].inputs = static_cast<int>(packed->widths[i]);
    mlp.layers[i].outputs = static_cast<int>(packed->widths[i + 1]);
  }
  unpack(mlp, {packed->parameters, DType::f32});
  Backend().run(mlp);
}
#endif

SENSORSERVE_REGISTER(m) {
  implement(m, "fused_mlp", TORCH_BOX(&fused_mlp));
  implement(m, "packed_mlp", TORCH_BOX(&packed_mlp));
  implement(m, "fused_mlp_backward", TORCH_BOX(&fused_mlp_backward));
}

}  // namespace sensorserve::ops
