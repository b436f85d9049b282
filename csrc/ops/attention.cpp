// attention, which also returns each query's log-sum-exp, and its backward pass, which needs that.
#include <cmath>
#include <optional>
#include <tuple>

#include "ops/device.h"

namespace sensorserve::ops {
namespace {

// Checks q, k and v, and replaces them with dense tensors.
AttentionInputs describe(Tensor& q, Tensor& k, Tensor& v, std::optional<double> scale,
                         bool causal) {
  const Lead lead(q, "q");
  SENSORSERVE_CHECK(q.dim() >= 2 && q.sizes().back() >= 1,
                    "q must have shape [..., queries, depth] with depth at least 1, not ",
                    text(q.sizes()));
  for (const auto& [tensor, name] : {std::pair{&k, "k"}, {&v, "v"}}) {
    lead.check(*tensor, name);
    SENSORSERVE_CHECK(tensor->dim() == q.dim(), name, " must have as many dimensions as q");
  }
  const int64_t rows = q.dim() - 2;
  Sizes expected = q.sizes().vec();
  expected[rows] = k.size(rows);
  lead.check(k, "k", expected);
  expected.back() = v.sizes().back();
  lead.check(v, "v", expected);
  q = dense(q), k = dense(k), v = dense(v);
  return {input(q),
          input(k),
          input(v),
          leading_count(q, 2),
          q.size(rows),
          k.size(rows),
          q.size(rows + 1),
          v.size(rows + 1),
          scale.value_or(1 / std::sqrt(q.size(rows + 1))),
          causal};
}

Sizes one_a_query(const Tensor& q) { return {q.sizes().begin(), q.sizes().end() - 1}; }

std::tuple<Tensor, Tensor> attention(Tensor q, Tensor k, Tensor v, std::optional<double> scale,
                                     bool causal) {
  const AttentionInputs inputs = describe(q, k, v, scale, causal);
  const Tensor out = new_output(q, with_last(q, inputs.value_depth));
  const Tensor lse = new_output(q, one_a_query(q), true);
  if (out.numel() == 0 || inputs.keys == 0) return {filled(out, 0), filled(lse, INFINITY)};
  Backend(q).run(Attention{inputs, output(out), output(lse)});
  return {out, lse};
}

std::tuple<Tensor, Tensor, Tensor> attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v,
                                                      Tensor out, Tensor lse,
                                                      std::optional<double> scale, bool causal) {
  const AttentionInputs inputs = describe(q, k, v, scale, causal);
  const Lead lead(q, "q");
  lead.check(out, "out", with_last(q, inputs.value_depth));
  lead.check(grad, "grad", out.sizes());
  lead.check(lse, "lse", compute_dtype(lead.dtype));
  SENSORSERVE_CHECK(lse.sizes().equals(one_a_query(q)), "lse must have one value for each query");
  const Tensor q_grad = new_output(q, q.sizes().vec()), k_grad = new_output(q, k.sizes().vec());
  const Tensor v_grad = new_output(q, v.sizes().vec());
  if (out.numel() == 0 || inputs.keys == 0)
    return {filled(q_grad, 0), filled(k_grad, 0), filled(v_grad, 0)};
  grad = dense(grad), out = dense(out), lse = dense(lse);
  Device device(q);
  const int64_t rows = lse.numel(), width = inputs.value_depth;
  const Output delta = device.scratch(rows);
  device.run(Rows{RowFormulas::position<Dot>(),
                  0,
                  rows,
                  width,
                  {{input(grad), width, width}, {input(out), width, width}},
                  delta});
  device.run(AttentionBackward{inputs, input(grad), input(lse), delta, output(q_grad),
                               output(k_grad), output(v_grad)});
  return {q_grad, k_grad, v_grad};
}

}  // namespace

SENSORSERVE_REGISTER(m) {
  implement(m, "attention", TORCH_BOX(&attention));
  implement(m, "attention_backward", TORCH_BOX(&attention_backward));
}

}  // namespace sensorserve::ops
