// fused_mlp takes one tensor per weight and bias. packed_mlp takes them all in one flat tensor,
// which is cheaper to pass. Both run the same kernels.
#include "ops/backend.h"

#ifdef USE_CUDA
#include "cuda/mlp.h"
#else
#include "cpu/mlp.h"
#endif

namespace sensorserve::ops {
namespace {

// The network without its layers.
template <typename T>
Mlp<T> outline(const Tensor& x, int64_t depth, int64_t activation, bool activate_input) {
  STD_TORCH_CHECK(x.dim() >= 1, "x must have at least one dimension");
  STD_TORCH_CHECK(depth >= 1 && depth <= kMaxLayers, "weights must hold 1 to ", kMaxLayers,
                  " layers, not ", depth);
  STD_TORCH_CHECK(activation >= 0 && activation < kActivationCount, "activation ", activation,
                  " is unknown");
  return {{}, static_cast<int>(depth), static_cast<Activation>(activation), activate_input};
}

int checked_width(int64_t width) {
  STD_TORCH_CHECK(width >= 1 && width <= kMaxWidth, "x and weights must be 1 to ", kMaxWidth,
                  " wide, not ", width);
  return static_cast<int>(width);
}

template <typename T>
Tensor run(const Mlp<T>& mlp, const Tensor& x) {
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.back() = mlp.outputs();
  const Tensor input = dense(x), output = new_output(x, sizes);
  const int64_t rows = x.numel() / mlp.inputs();
  if (rows == 0) return output;
  const T* from = input_data<T>(input);
  T* to = output_data<T>(output);
#ifdef USE_CUDA
  const DeviceScope scope(x);
  cuda::mlp_forward(mlp, from, to, rows, scope.stream());
#else
  constexpr int kOutputCost = 16;  // Storing and activating a value, in multiply-adds.
  int64_t row_cost = 0;
  for (int i = 0; i < mlp.depth; ++i) {
    row_cost += (mlp.layers[i].inputs + kOutputCost) * mlp.layers[i].outputs;
  }
  with_variant([&](auto variant) {
    parallel_rows(rows, row_cost, [&](int64_t first, int64_t count) {
      cpu::mlp_forward<decltype(variant)::value>(mlp, from + first * mlp.inputs(),
                                                 to + first * mlp.outputs(), count);
    });
  });
#endif
  return output;
}

Tensor fused_mlp(const Tensor& x, std::vector<Tensor> weights, std::vector<Tensor> biases,
                 int64_t activation, bool activate_input) {
  return with_dtype(x, [&](auto zero) {
    using T = decltype(zero);
    Mlp<T> mlp = outline<T>(x, weights.size(), activation, activate_input);
    STD_TORCH_CHECK(biases.size() == weights.size(), "biases must hold one tensor for each of the ",
                    weights.size(), " weights, not ", biases.size());
    int inputs = checked_width(x.sizes().back());
    for (int i = 0; i < mlp.depth; ++i) {
      Tensor &weight = weights[i], &bias = biases[i];
      auto weight_name = [i] { return "weights[" + std::to_string(i) + "]"; };
      auto bias_name = [i] { return "biases[" + std::to_string(i) + "]"; };
      STD_TORCH_CHECK(weight.defined(), weight_name(), " must be a tensor");
      STD_TORCH_CHECK(bias.defined(), bias_name(), " must be a tensor");
      check_like_x(weight, x, weight_name);
      check_like_x(bias, x, bias_name);
      STD_TORCH_CHECK(weight.dim() == 2 && weight.size(1) == inputs, weight_name(),
                      " must have shape [outputs, ", inputs, "] to follow ",
                      i == 0 ? "x" : "the layer before", ", not ", shape_text(weight));
      const int outputs = checked_width(weight.size(0));
      STD_TORCH_CHECK(bias.dim() == 1 && bias.size(0) == outputs, bias_name(), " must have shape [",
                      outputs, "], not ", shape_text(bias));
      weight = dense(weight);
      bias = dense(bias);
      mlp.layers[i] = {input_data<T>(weight), input_data<T>(bias), inputs, outputs};
      inputs = outputs;
    }
    return run(mlp, x);
  });
}

// parameters: each layer's weight and then its bias, flattened. widths: the input's and then each
// layer's.
Tensor packed_mlp(const Tensor& x, const Tensor& parameters, std::vector<int64_t> widths,
                  int64_t activation, bool activate_input) {
  return with_dtype(x, [&](auto zero) {
    using T = decltype(zero);
    Mlp<T> mlp = outline<T>(x, static_cast<int64_t>(widths.size()) - 1, activation, activate_input);
    check_like_x(parameters, x, [] { return "parameters"; });
    STD_TORCH_CHECK(x.sizes().back() == widths[0], "x must have shape [..., ", widths[0], "], not ",
                    shape_text(x));
    int64_t count = 0;
    for (int i = 0; i < mlp.depth; ++i) {
      mlp.layers[i].inputs = checked_width(widths[i]);
      mlp.layers[i].outputs = checked_width(widths[i + 1]);
      count += (widths[i] + 1) * widths[i + 1];
    }
    STD_TORCH_CHECK(parameters.dim() == 1 && parameters.numel() == count,
                    "parameters must have shape [", count, "], not ", shape_text(parameters));
    const Tensor flat = dense(parameters);
    const T* next = input_data<T>(flat);
    for (int i = 0; i < mlp.depth; ++i) {
      Layer<T>& layer = mlp.layers[i];
      layer.weight = next;
      layer.bias = layer.weight + layer.outputs * layer.inputs;
      next = layer.bias + layer.outputs;
    }
    return run(mlp, x);
  });
}

}  // namespace

SENSORSERVE_REGISTER(m) {
  m.impl("fused_mlp", TORCH_BOX(&fused_mlp));
  m.impl("packed_mlp", TORCH_BOX(&packed_mlp));
}

}  // namespace sensorserve::ops
