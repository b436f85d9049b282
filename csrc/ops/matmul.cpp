// bmm and linear_act. Their operands may have any strides.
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

Tensor linear_act(const Tensor& x, const Tensor& weight, std::optional<Tensor> bias,
                  int64_t activation) {
  const Lead lead(x, "x");
  lead.check(weight, "weight");
  SENSORSERVE_CHECK(x.dim() >= 1 && x.sizes().back() >= 1, "x must be at least 1 wide");
  SENSORSERVE_CHECK(activation >= kNoActivation && activation < Activations::kSize, "activation ",
                    activation, " is unknown");
  const int64_t rows = leading_count(x), inputs = x.sizes().back();
  SENSORSERVE_CHECK(weight.dim() == 2 && weight.size(1) == inputs,
                    "weight must have shape [outputs, ", inputs, "], not ", text(weight.sizes()));
  const int64_t outputs = weight.size(0);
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

}  // namespace

SENSORSERVE_REGISTER(m) {
  implement(m, "bmm", TORCH_BOX(&bmm));
  implement(m, "linear_act", TORCH_BOX(&linear_act));
}

}  // namespace sensorserve::ops
