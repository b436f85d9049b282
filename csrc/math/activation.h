// Activation formulas. V is a scalar on CUDA and a SIMD vector on the CPU, where `?:` picks lane by
// lane. Math supplies exp and expm1 for V. Comparisons are written so that NaN passes through.
#pragma once

#include "math/inline.h"

namespace sensorserve {

// The values are the positions in ACTIVATIONS in ops/activations.py.
enum class Activation : int { relu, elu, silu };
constexpr int kActivationCount = 3;

template <typename Math>
struct Relu {
  template <typename V>
  SENSORSERVE_INLINE V operator()(V x) const {
    return x < V{} ? V{} : x;
  }
};

template <typename Math>
struct Elu {
  template <typename V>
  SENSORSERVE_INLINE V operator()(V x) const {
    return x < V{} ? Math::expm1(x) : x;
  }
};

template <typename Math>
struct Silu {
  template <typename V>
  SENSORSERVE_INLINE V operator()(V x) const {
    return x / (1 + Math::exp(-x));
  }
};

// Calls body(formula), so that the choice is made once, outside the body's loop.
template <typename Math, typename Body>
SENSORSERVE_INLINE void with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::relu:
      return body(Relu<Math>{});
    case Activation::elu:
      return body(Elu<Math>{});
    case Activation::silu:
      return body(Silu<Math>{});
  }
}

}  // namespace sensorserve
