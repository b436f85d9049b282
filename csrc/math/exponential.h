// exp and expm1, good to a few units in the last place. The CPU and CUDA kernels share them, so
// that both give the same bits.
//
// M is the kernels' own set of operations. It derives from this, and V is its value type.
#pragma once

#include <limits>

#include "math/inline.h"

namespace sensorserve {

template <typename M, typename T>
struct Exponential {
  // Results below the normal range are 0, and those above 2^-0.5 of the maximum are infinite.
  template <typename V>
  static SENSORSERVE_INLINE V exp(V x) {
    return exp_of_negative(M::at_most(x, M::all(kHighest)));
  }

  // Skips the upper clamp, so x must not be far above 0.
  template <typename V>
  static SENSORSERVE_INLINE V exp_of_negative(V x) {
    V power;
    const V r = reduce(x, power);
    const V ratio = kSingle
                        ? polynomial(r, 0.9999997, 0.4999915, 0.16667636, 0.04189793, 0.008290315)
                        : taylor(r);
    return M::fma(ratio, r, M::all(1)) * power;
  }

  // For x <= 0.
  template <typename V>
  static SENSORSERVE_INLINE V expm1(V x) {
    V power;
    const V r = reduce(x, power);
    const V ratio =
        kSingle ? polynomial(r, 1, 0.49999997, 0.16666543, 0.0416672, 0.008366514, 0.0013882522)
                : taylor(r);
    return M::fma(ratio * r, power, power - 1);
  }

 protected:
  using Limits = std::numeric_limits<T>;
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissaBits = Limits::digits - 1;
  static constexpr int kBias = Limits::max_exponent - 1;
  static constexpr T kUnitLastPlace = T(1ull << kMantissaBits);  // Its last bit is worth 1.
  static constexpr long double kLn2 = 0.693147180559945309417232121458176568L;

  // Coefficients go from the constant term up. Taking them in pairs halves the chain of dependent
  // instructions.
  template <typename V>
  static SENSORSERVE_INLINE V polynomial(V, double constant) {
    return M::all(constant);
  }
  template <typename V, typename... Higher>
  static SENSORSERVE_INLINE V polynomial(V x, double constant, double linear, Higher... higher) {
    const V pair = M::fma(M::all(linear), x, M::all(constant));
    if constexpr (sizeof...(Higher) == 0) {
      return pair;
    } else {
      return M::fma(polynomial(x, higher...), x * x, pair);
    }
  }

 private:
  static constexpr T kLowest = -kBias * kLn2, kHighest = (kBias + 1) * kLn2, kLog2E = 1 / kLn2;
  // Short enough that n times it is exact.
  static constexpr T kLn2High = kSingle ? 0x1.62ep-1 : 0x1.62e42feep-1;
  static constexpr T kLn2Low = kLn2 - kLn2High;

  // expm1(r) / r, in double. In float, minimax fits take its place, whose relative errors in exp
  // and in expm1 are 9e-8 and 1.3e-8.
  template <typename V>
  static SENSORSERVE_INLINE V taylor(V r) {
    return polynomial(r, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                      1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
  }

  // x = n ln 2 + r, with |r| <= ln 2 / 2. Returns r, and sets `power` to 2^n. At the clamps, the
  // exponent bits of that are all zeros or all ones: 0 or infinity.
  template <typename V>
  static SENSORSERVE_INLINE V reduce(V x, V& power) {
    x = M::at_least(x, M::all(kLowest));
    // Adding this rounds to an integer, and leaves n + bias in the low bits.
    constexpr T kRounder = T(1.5) * kUnitLastPlace + kBias;
    const V rounded = M::fma(x, M::all(kLog2E), M::all(kRounder));
    const V n = rounded - kRounder;
    power = M::shift_bits_left(rounded, kMantissaBits);
    return M::fma(n, M::all(-kLn2Low), M::fma(n, M::all(-kLn2High), x));
  }
};

}  // namespace sensorserve
