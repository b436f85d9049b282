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
    return x * m.sigmoid(x);
  }
  template <typename M, typename V>
  static SENSORSERVE_INLINE V backward(M m, V grad, V x) {
    const V sigmoid = m.sigmoid(x);
    return grad * sigmoid * (1 + x * (1 - sigmoid));
  }
};

struct Sigmoid {
  static constexpr const char* kName = "sigmoid";
  static constexpr const char* kInputs[] = {"x"};

  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    return m.sigmoid(x);
  }
  template <typename M, typename V>
  static SENSORSERVE_INLINE V backward(M m, V grad, V x) {
    const V e = m.exp_of_negative(m.at_most(x, -x));
    return grad * e / ((1 + e) * (1 + e));
  }
};

struct Tanh {
  static constexpr const char* kName = "tanh";
  static constexpr const char* kInputs[] = {"x"};

  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    return m.tanh(x);
  }
  template <typename M, typename V>
  static SENSORSERVE_INLINE V backward(M m, V grad, V x) {
    return Sigmoid::backward(m, 4 * grad, 2 * x);
  }
};

// x times the normal distribution function of x.
struct Gelu {
  static constexpr const char* kName = "gelu";
  static constexpr const char* kInputs[] = {"x"};

  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    const V size = bounded_size(m, x);
    return add_tail(m, size, -size, m.at_least(x, V{}));
  }
  template <typename M, typename V>
  static SENSORSERVE_INLINE V backward(M m, V grad, V x) {
    const V size = bounded_size(m, x);
    const V density = m.all(0.39894228040143267794) * m.exp_of_negative(m.all(-0.5) * size * size);
    const V negative_side = add_tail(m, size, m.all(1), -size * density);
    return grad * (x < V{} ? negative_side : 1 - negative_side);
  }

 private:
  // |x|, up to where the tail is below the normal range.
  template <typename M, typename V>
  static SENSORSERVE_INLINE V bounded_size(M m, V x) {
    return m.at_most(m.at_least(x, -x), m.all(sizeof(typename M::Scalar) == 4 ? 13 : 40));
  }

  // factor * the chance that a normal variable exceeds `size`, + addend. In float that chance is 2
  // to the power of a minimax polynomial, which needs no division. Its error, and that of size
  // times it, is under 2.2e-7.
  template <typename M, typename V>
  static SENSORSERVE_INLINE V add_tail(M m, V size, V factor, V addend) {
    if constexpr (sizeof(typename M::Scalar) == 8) {
      return m.fma(factor, 0.5 * m.erfc(size * 0.70710678118654752440), addend);
    } else {
      const V square = size * size;
      auto pair = [&](float low, float high) { return m.fma(m.all(high), size, m.all(low)); };
      V sum =
          m.fma(pair(-6.8934123e-4f, 2.3861613e-5f), square, pair(-0.053027663f, 0.0078235032f));
      sum = m.fma(sum, square, pair(-1.1511218f, -0.45904152f));
      return m.add_half_exp2(sum * size, factor, addend);
    }
  }
};

// GELU's tanh approximation, with (1 + tanh(u)) / 2 written as sigmoid(2 u).
struct GeluTanh {
  static constexpr const char* kName = "gelu_tanh";
  static constexpr const char* kInputs[] = {"x"};
  static constexpr double kLinear = 1.59576912160573071176, kCubic = 0.044715 * kLinear;

  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    return x / (1 + m.exp(x * m.fma(x * x, m.all(-kCubic), m.all(-kLinear))));
  }
  template <typename M, typename V>
  static SENSORSERVE_INLINE V backward(M m, V grad, V x) {
    const V logit = x * m.fma(x * x, m.all(kCubic), m.all(kLinear));
    const V slope = x * m.fma(x * x, m.all(3 * kCubic), m.all(kLinear));
    return grad * (Sigmoid::forward(m, logit) + Sigmoid::backward(m, slope, logit));
  }
};

// The ones that a plan and linear_act can apply, in the order of ACTIVATIONS in
// ops/activations.py. There their scalars are 1.
using Activations = List<Relu, Elu, Silu, Sigmoid, Tanh, Gelu, GeluTanh>;
constexpr int kNoActivation = -1;

}  // namespace sensorserve
