// bmm, linear_act and its backward pass. Their operands may have any strides.
#include <optional>

#include "ops/device.h"

namespace sensorserve::ops {
namespace {

Tensor bmm(const Tensor& a, const Tensor& b) {
  Lead(a, "a").check(b, "b");
  SENSORSERVE_CHECK(a.dim() == 3, "a must have shape [batches, m, k], not ", text(a.sizes()));
  const int64_t batches = a.size(0), m = a.size(1), k = a.size(2);
  SENSORSERVE_CHECK(b.dim() == 3 && b.size(0) == batches && b.size(1) == k, "b must have shape [",
                    batches, ", ", k, ", n], not ", text(b.sizes()));
  const int64_t n = b.size(2);
  const Tensor c = new_output(a, {batches, m, n});
  if (k == 0 || c.numel() == 0) return filled(c, 0);
  auto matrix = [](const Tensor& t) {
    return Matrix{input(t), t.stride(1), t.stride(2), t.stride(0)};
  };
  Device(a).multiply({matrix(a), matrix(b), output(c), m, n, k, batches});
  return c;
}

void check_linear(const Lead& lead, const Tensor& x, const Tensor& weight) {
  lead.check(weight, "weight");
  SENSORSERVE_CHECK(x.dim() >= 1 && x.sizes().back() >= 1, "x must be at least 1 wide");
  const int64_t inputs = x.sizes().back();
  SENSORSERVE_CHECK(weight.dim() == 2 && weight.size(1) == inputs,
                    "weight must have shape [outputs, ", inputs, "], not ", text(weight.sizes()));
}

Tensor linear_act(const Tensor& x, const Tensor& weight, std::optional<Tensor> bias,
                  int64_t activation) {
  const Lead lead(x, "x");
  check_linear(lead, x, weight);
  SENSORSERVE_CHECK(activation >= kNoActivation && activation < Activations::kSize, "activation ",
                    activation, " is unknown");
  const int64_t rows = leading_count(x), outputs = weight.size(0), inputs = weight.size(1);
  if (bias) {
    lead.check(*bias, "bias", {outputs});
    bias = dense(*bias);
  }
  const Tensor values = dense(x), y = new_output(x, with_last(x, outputs));
  if (y.numel() == 0) return y;
  Backend(x).run(Gemm{{input(values), inputs, 1},
                      {input(weight), weight.stride(1), weight.stride(0)},
                      output(y),
                      rows,
                      outputs,
                      inputs,
                      1,
                      bias ? input(*bias) : Input{},
                      static_cast<int>(activation)});
  return y;
}

// Given the gradient of x weight^T + bias, returns those of x, weight and bias that are asked for.
std::vector<Tensor> linear_backward(const Tensor& grad, const Tensor& x, const Tensor& weight,
                                    bool for_x, bool for_weight, bool for_bias) {
  const Lead lead(x, "x");
  check_linear(lead, x, weight);
  const int64_t rows = leading_count(x), outputs = weight.size(0), inputs = weight.size(1);
  lead.check(grad, "grad", with_last(x, outputs));
  const Tensor slopes = dense(grad), values = for_weight ? dense(x) : x;
  const Matrix slope{input(slopes), outputs, 1};
  Device device(x);
  std::vector<Tensor> grads;
  auto add = [&](const Sizes& sizes, auto compute) {
    const Tensor& result = grads.emplace_back(new_output(x, sizes));
    grad.numel() == 0 ? void(filled(result, 0)) : compute(output(result));
  };
  if (for_x) {
    const Matrix weights{input(weight), weight.stride(0), weight.stride(1)};
    add(x.sizes().vec(),
        [&](Output to) { device.multiply({slope, weights, to, rows, inputs, outputs}); });
  }
  if (for_weight) {
    add({outputs, inputs}, [&](Output to) {
      device.multiply({slope.transposed(), {input(values), inputs, 1}, to, outputs, inputs, rows});
    });
  }
  if (for_bias) add({outputs}, [&](Output to) { device.sum(slope.array, to, 1, rows, outputs); });
  return grads;
}

}  // namespace

SENSORSERVE_REGISTER(m) {
  implement(m, "bmm", TORCH_BOX(&bmm));
  implement(m, "linear_act", TORCH_BOX(&linear_act));
  implement(m, "linear_backward", TORCH_BOX(&linear_backward));
}

}  // namespace sensorserve::ops
