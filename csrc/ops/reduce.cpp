// The ops over the last dimension, and the sum that gradients and losses are reduced with.
#include <cmath>
#include <optional>

#include "ops/device.h"

namespace sensorserve::ops {
namespace {

// Collects a row job's inputs. The first gives the shape.
class RowCall {
 public:
  RowCall(const Tensor& first, Name name) : lead_(first, name), sizes_(first.sizes().vec()) {
    SENSORSERVE_CHECK(!sizes_.empty(), name, " must have at least one dimension");
    job_.rows = leading_count(first);
    job_.width = sizes_.back();
    add(first, job_.width, job_.width);
  }

  RowCall& same_shape(const Tensor& tensor, Name name) {
    lead_.check(tensor, name, sizes_);
    return add(tensor, job_.width, job_.width);
  }

  RowCall& one_a_row(const Tensor& tensor, Name name) {
    lead_.check(tensor, name, leading());
    return add(tensor, 1, 1);
  }

  // One row that all share.
  RowCall& optional_row(const std::optional<Tensor>& tensor, Name name) {
    if (!tensor) return ++count_, *this;
    lead_.check(*tensor, name, {job_.width});
    return add(*tensor, job_.width, 0);
  }

  template <typename Formula>
  Tensor run(double scalar = 0) {
    const Tensor result = prepare<Formula>(scalar);
    if (result.numel() != 0) Backend(result).run(job_);
    return result;
  }

  // Returns the result, followed by the formula's two column sums.
  template <typename Formula>
  std::vector<Tensor> run_with_column_sums(double scalar) {
    const Tensor result = prepare<Formula>(scalar);
    const Tensor first = new_output(result, {job_.width}),
                 second = new_output(result, {job_.width});
    if (result.numel() == 0) return {result, filled(first, 0), filled(second, 0)};
    Device(result).run_with_column_sums(job_, {output(first), output(second)});
    return {result, first, second};
  }

 private:
  // Completes the job, and returns the tensor that it will fill.
  template <typename Formula>
  Tensor prepare(double scalar) {
    const Tensor result = new_output(held_[0], Formula::kReduces ? leading() : sizes_);
    job_.formula = RowFormulas::position<Formula>();
    job_.scalar = scalar;
    job_.output = output(result);
    return result;
  }

  Sizes leading() const { return {sizes_.begin(), sizes_.end() - 1}; }

  RowCall& add(const Tensor& tensor, int64_t width, int64_t stride) {
    job_.inputs[count_++] = {input(held_.emplace_back(dense(tensor))), width, stride};
    return *this;
  }

  Lead lead_;
  Sizes sizes_;
  Rows job_{};
  int count_ = 0;
  std::vector<Tensor> held_;
};

Tensor logsumexp(const Tensor& x) { return RowCall(x, "x").run<LogSumExp>(); }

Tensor logsumexp_backward(const Tensor& grad, const Tensor& x) {
  return RowCall(x, "x").one_a_row(grad, "grad").run<LogSumExpBackward>();
}

Tensor softmax(const Tensor& x) { return RowCall(x, "x").run<Softmax>(); }

Tensor softmax_backward(const Tensor& grad, const Tensor& y) {
  return RowCall(y, "y").same_shape(grad, "grad").run<SoftmaxBackward>();
}

Tensor layer_norm(const Tensor& x, std::optional<Tensor> weight, std::optional<Tensor> bias,
                  double eps) {
  return RowCall(x, "x")
      .optional_row(weight, "weight")
      .optional_row(bias, "bias")
      .run<LayerNorm>(eps);
}

// Returns the gradient of x, followed by those of the weight and the bias if `for_parameters`.
std::vector<Tensor> layer_norm_backward(const Tensor& grad, const Tensor& x,
                                        std::optional<Tensor> weight, double eps,
                                        bool for_parameters) {
  RowCall call(x, "x");
  call.optional_row(weight, "weight").same_shape(grad, "grad");
  if (for_parameters) return call.run_with_column_sums<LayerNormBackward>(eps);
  return {call.run<LayerNormBackward>(eps)};
}

// [outer, length, inner] -> [outer, inner]
Tensor sum_middle(const Tensor& x, bool mean) {
  dtype_of(x, "x");
  SENSORSERVE_CHECK(x.dim() == 3, "x must have three dimensions, not ", x.dim());
  const int64_t outer = x.size(0), length = x.size(1), inner = x.size(2);
  const Tensor values = dense(x), result = new_output(x, {outer, inner});
  if (x.numel() == 0) return filled(result, mean ? NAN : 0);
  Device(x).sum(input(values), output(result), outer, length, inner, mean ? 1.0 / length : 1);
  return result;
}

}  // namespace

SENSORSERVE_REGISTER(m) {
  implement(m, "logsumexp", TORCH_BOX(&logsumexp));
  implement(m, "logsumexp_backward", TORCH_BOX(&logsumexp_backward));
  implement(m, "softmax", TORCH_BOX(&softmax));
  implement(m, "softmax_backward", TORCH_BOX(&softmax_backward));
  implement(m, "layer_norm", TORCH_BOX(&layer_norm));
  implement(m, "layer_norm_backward", TORCH_BOX(&layer_norm_backward));
  implement(m, "sum_middle", TORCH_BOX(&sum_middle));
}

}  // namespace sensorserve::ops
