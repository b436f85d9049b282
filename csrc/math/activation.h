// Activation formulas.
//
// V is a scalar on CUDA and a SIMD vector on the CPU, where `?:` picks lane by lane. `m` supplies
// exp, expm1 and log for V, and the op's scalar arguments. Comparisons let NaN through as PyTorch
// does.
#pragma once

#include "math/list.h"

namespace sensorserve {

struct Relu {
  static constexpr const char* kName = "relu";
  static constexpr const char* kInputs[] = {"x"};

  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    return m.at_least(x, V{});
  }
  template <typename M, typename V>
  static SENSORSERVE_INLINE V backward(M, V grad, V x) {
    return x <= V{} ? V{} : grad;
  }
};

// scalars[0] is alpha.
struct Elu {
  static constexpr const char* kName = "elu";
  static constexpr const char* kInputs[] = {"x"};

  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    return x < V{} ? m.scalars[0] * m.expm1(x) : x;
  }
  template <typename M, typename V>
  static SENSORSERVE_INLINE V backward(M m, V grad, V x) {
    return x > V{} ? grad : grad * m.scalars[0] * m.exp(x);
  }
};

struct Silu {
  static constexpr const char* kName = "silu";
  static constexpr const char* kInputs[] = {"x"};

  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    return x / (1 + m.exp(-x));
  }
  template <typename M, typename V>
  static SENSORSERVE_INLINE V backward(M m, V grad, V x) {
    const V sigmoid = 1 / (1 + m.exp(-x));
    return grad * sigmoid * (1 + x * (1 - sigmoid));
  }
};

// The ones that fused_mlp and linear_act can apply, in the order of ACTIVATIONS in
// ops/activations.py. There their scalars are 1.
using Activations = List<Relu, Elu, Silu>;
constexpr int kNoActivation = -1;

}  // namespace sensorserve
