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

struct Sigmoid {
  static constexpr const char* kName = "sigmoid";
  static constexpr const char* kInputs[] = {"x"};

  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    return 1 / (1 + m.exp(-x));
  }
  template <typename M, typename V>
  static SENSORSERVE_INLINE V backward(M m, V grad, V x) {
    const V e = m.exp_of_negative(x < V{} ? x : -x);
    return grad * e / ((1 + e) * (1 + e));
  }
};

struct Tanh {
  static constexpr const char* kName = "tanh";
  static constexpr const char* kInputs[] = {"x"};

  // expm1 keeps the digits of a small x.
  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    const V e = m.expm1(2 * (x < V{} ? x : -x));
    return (x < V{} ? e : 0 - e) / (2 + e);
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
    return m.fma(-size, tail(m, size), m.at_least(x, V{}));
  }
  template <typename M, typename V>
  static SENSORSERVE_INLINE V backward(M m, V grad, V x) {
    const V size = bounded_size(m, x);
    const V density = m.all(0.39894228040143267794) * m.exp_of_negative(m.all(-0.5) * size * size);
    const V negative_side = tail(m, size) - size * density;
    return grad * (x < V{} ? negative_side : 1 - negative_side);
  }

 private:
  // |x|, up to where the tail is below the normal range.
  template <typename M, typename V>
  static SENSORSERVE_INLINE V bounded_size(M m, V x) {
    return m.at_most(m.at_least(x, -x), m.all(sizeof(typename M::Scalar) == 4 ? 14 : 40));
  }

  // The chance that a normal variable exceeds `size`. In float it is the exponential of a minimax
  // polynomial, which needs no division. Its error, and that of size times it, is under 2.2e-7.
  template <typename M, typename V>
  static SENSORSERVE_INLINE V tail(M m, V size) {
    if constexpr (sizeof(typename M::Scalar) == 8) {
      return 0.5 * m.erfc(size * 0.70710678118654752440);
    } else {
      const V square = size * size;
      auto pair = [&](float low, float high) { return m.fma(m.all(high), size, m.all(low)); };
      V sum = m.fma(m.all(1.66340833e-5f), square, pair(0.00543037988f, -0.000479469396f));
      sum = m.fma(sum, square, pair(-0.318174303f, -0.036769215f));
      return m.exp_of_negative(m.fma(sum, square, pair(-0.693147182f, -0.79789865f)));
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

// The ones that a row program and linear_act can apply, in the order of ACTIVATIONS in
// ops/activations.py. There their scalars are 1.
using Activations = List<Relu, Elu, Silu, Sigmoid, Tanh, Gelu, GeluTanh>;
constexpr int kNoActivation = -1;

}  // namespace sensorserve
