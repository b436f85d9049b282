// The elementwise functions of a plan. See activation.h for M and V. True is 1, and false is 0.
#pragma once

#include <cmath>

#include "math/activation.h"

namespace sensorserve {

// Defines a function whose result is one expression of m and its arguments, which are V.
#define SENSORSERVE_FUNCTION(Name, expression, ...)                          \
  struct Name {                                                              \
    template <typename M, typename V>                                        \
    static SENSORSERVE_INLINE V forward([[maybe_unused]] M m, __VA_ARGS__) { \
      return expression;                                                     \
    }                                                                        \
  }

namespace function {

SENSORSERVE_FUNCTION(Abs, x < V{} ? -x : x + V{}, V x);  // Adding zero turns -0 into 0.
SENSORSERVE_FUNCTION(Sqrt, m.sqrt(x), V x);
SENSORSERVE_FUNCTION(Log, m.logarithm(x), V x);

// It takes two halves, since m.exp gives up a little short of the type's range at each end.
struct Exp {
  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    const V half = m.exp(m.all(0.5) * x);
    return half * half;
  }
};

// The second term puts back what rounding took from 1 + x.
struct Log1p {
  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    const V sum = 1 + x, lost = (x - (sum - 1)) / sum;
    return m.logarithm(sum) + (lost == lost ? lost : V{});
  }
};

// To the nearest whole number, and ties to the even one.
struct Round {
  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    const V whole = m.all(sizeof(typename M::Scalar) == 4 ? 0x1p23 : 0x1p52);
    const V size = Abs::forward(m, x), rounded = size + whole - whole;
    return size < whole ? (x < V{} ? -rounded : x > V{} ? rounded : x) : x;
  }
};

struct Floor {
  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    const V rounded = Round::forward(m, x);
    return rounded > x ? rounded - 1 : rounded;
  }
};

// A cast to int64. What that cannot hold gives its lowest number, as on x86.
struct Whole {
  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V x) {
    const V size = Floor::forward(m, Abs::forward(m, x));
    return size < m.all(0x1p63) ? (x < V{} ? 0 - size : size) : m.all(-0x1p63);
  }
};

SENSORSERVE_FUNCTION(Add, a + b, V a, V b);
SENSORSERVE_FUNCTION(Subtract, a - b, V a, V b);
SENSORSERVE_FUNCTION(Multiply, a* b, V a, V b);
SENSORSERVE_FUNCTION(Divide, a / b, V a, V b);
SENSORSERVE_FUNCTION(Maximum, b == b ? m.at_least(a, b) : b, V a, V b);  // These keep any NaN.
SENSORSERVE_FUNCTION(Minimum, b == b ? m.at_most(a, b) : b, V a, V b);
SENSORSERVE_FUNCTION(Equal, a == b ? m.all(1) : V{}, V a, V b);
SENSORSERVE_FUNCTION(Unequal, a != b ? m.all(1) : V{}, V a, V b);
SENSORSERVE_FUNCTION(Less, a < b ? m.all(1) : V{}, V a, V b);
SENSORSERVE_FUNCTION(AtMost, a <= b ? m.all(1) : V{}, V a, V b);
SENSORSERVE_FUNCTION(Where, condition != V{} ? a : b, V condition, V a, V b);

// In the order of FUNCTIONS in ops/plan/functions.py, and of their number of arguments.
using All =
    Activations::With<Abs, Sqrt, Log, Exp, Log1p, Round, Floor, Whole, Add, Subtract, Multiply,
                      Divide, Maximum, Minimum, Equal, Unequal, Less, AtMost, Where>;

}  // namespace function

#undef SENSORSERVE_FUNCTION

using Functions = function::All;

SENSORSERVE_ANYWHERE constexpr int arity(int function) {
  constexpr int kBinary = Activations::kSize + 8, kTernary = Functions::kSize - 1;
  return function < kBinary ? 1 : function < kTernary ? 2 : 3;
}
static_assert(arity(Functions::position<function::Whole>()) == 1 &&
              arity(Functions::position<function::Add>()) == 2);

template <typename Function>
constexpr int kArity = arity(Functions::position<Function>());

// Returns the function of argument(0), argument(1), ...
template <typename Function, typename M, typename Argument>
SENSORSERVE_INLINE auto apply(M m, Argument argument) {
  if constexpr (kArity<Function> == 1) {
    return Function::forward(m, argument(0));
  } else if constexpr (kArity<Function> == 2) {
    return Function::forward(m, argument(0), argument(1));
  } else {
    return Function::forward(m, argument(0), argument(1), argument(2));
  }
}

}  // namespace sensorserve
