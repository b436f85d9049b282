// exp and the functions made of it, good to a few units in the last place. The CPU and CUDA kernels
// share them, so that both give the same bits.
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

  // factor * 2^(x - 1) + addend, in float, for -126.5 < x <= 0. Below -125.5 it is just the addend.
  template <typename V>
  static SENSORSERVE_INLINE V add_half_exp2(V x, V factor, V addend) {
    const V rounded = x + (kRounder - 1), r = x - (rounded - (kRounder - 1));
    const V ratio = polynomial(r, 0.69314698, 0.24022242, 0.055507337, 0.0096715126, 0.0013264729);
    return M::fma(M::fma(ratio, r, M::all(1)), factor * power_of(rounded), addend);
  }

  // 1 / (1 + exp(-x)). With c = r coth(r / 2), exp(r) is (c + r) / (c - r). That takes fewer terms
  // than a polynomial, and its division merges with the one that is needed anyway.
  template <typename V>
  static SENSORSERVE_INLINE V sigmoid(V x) {
    x = M::at_most(M::at_least(x, M::all(-kHighest)), M::all(-kLowest));
    const V rounded = M::fma(x, M::all(-kLog2E), M::all(kRounder)), n = rounded - kRounder;
    const V r = M::fma(n, M::all(kLn2Low), M::fma(n, M::all(kLn2High), x)), square = r * r;
    const V c = M::fma(coth_ratio<2>(square), square, M::all(2)), above = c + r;
    return above / M::fma(power_of(rounded), c - r, above);
  }

  // The addition formula for x = a + r, where exp(2 a) is a power of two. For a small x, a is 0 and
  // nothing cancels. Where a is large, tanh is so flat that r needs no second part of ln 2.
  template <typename V>
  static SENSORSERVE_INLINE V tanh(V x) {
    constexpr T kSaturated = (kMantissaBits + 6) * kLn2 / 2;
    x = M::at_most(M::at_least(x, M::all(-kSaturated)), M::all(kSaturated));
    const V rounded = M::fma(x, M::all(2 * kLog2E), M::all(kRounder));
    const V r = M::fma(rounded - kRounder, M::all(-kLn2 / 2), x), square = r * r;
    const V power = power_of(rounded), less = power - 1, more = power + 1;
    const V c = M::fma(coth_ratio<1>(square), square, M::all(1));
    return M::fma(less, c, more * r) / M::fma(more, c, less * r);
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

  // Adding this rounds to an integer n, and leaves n + bias in the low bits.
  static constexpr T kRounder = T(1.5) * kUnitLastPlace + kBias;

  // 2^n, from n + kRounder.
  template <typename V>
  static SENSORSERVE_INLINE V power_of(V rounded) {
    return M::shift_bits_left(rounded, kMantissaBits);
  }

  // (r coth(r / K) - K) / r^2, from the square of r, for |r| <= K ln 2 / 4. In float it is a
  // minimax fit, which leaves a relative error of 2.2e-9 in coth.
  template <int K, typename V>
  static SENSORSERVE_INLINE V coth_ratio(V square) {
    constexpr double k = 1. / K, k2 = k * k, k3 = k * k2, k4 = k2 * k2, k8 = k4 * k4;
    if constexpr (kSingle) return polynomial(square, k * 0.33333251, k3 * -0.02213387);
    return polynomial(square, k / 3, -k3 / 45, k * k4 * 2 / 945, -k3 * k4 / 4725,
                      k * k8 * 2 / 93555, -k3 * k8 * 1382 / 638512875);
  }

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
    const V rounded = M::fma(x, M::all(kLog2E), M::all(kRounder));
    const V n = rounded - kRounder;
    power = power_of(rounded);
    return M::fma(n, M::all(-kLn2Low), M::fma(n, M::all(-kLn2High), x));
  }
};

}  // namespace sensorserve
