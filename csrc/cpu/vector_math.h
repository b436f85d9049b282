// exp and expm1 on vectors, to within a few units in the last place.
//
// x = n ln 2 + r with |r| <= ln 2 / 2, so exp(x) = 2^n (1 + expm1(r)), and a Taylor series gives
// expm1(r). Results below the normal range are 0; those above 2^-0.5 of the maximum are infinite.
#pragma once

#include <limits>
#include <type_traits>

#include "cpu/simd.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

template <typename T>
class VectorMath {
 public:
  static SENSORSERVE_INLINE Vec<T> exp(Vec<T> x) {
    const auto [r, power] = reduce(x);
    return fma(series(r), r, broadcast(T(1))) * power;
  }

  static SENSORSERVE_INLINE Vec<T> expm1(Vec<T> x) {
    const auto [r, power] = reduce(x);
    return fma(series(r) * r, power, power - 1);
  }

 private:
  static constexpr bool kSingle = std::is_same_v<T, float>;
  static constexpr int kDegree = kSingle ? 7 : 13;
  static constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr long double kLn2 = 0.693147180559945309417232121458176568L;
  // Short enough that n times it is exact.
  static constexpr T kLn2High = kSingle ? 0x1.62ep-1 : 0x1.62e42feep-1;
  static constexpr T kLn2Low = kLn2 - kLn2High;
  using Bits = Vec<std::conditional_t<kSingle, uint32_t, uint64_t>>;

  struct Reduced {
    Vec<T> r;
    Vec<T> power;  // 2^n
  };

  static SENSORSERVE_INLINE Reduced reduce(Vec<T> x) {
    // At these ends the exponent field of 2^n is all zeros or all ones: 0 and infinity.
    const Vec<T> low = broadcast(T(-kBias * kLn2)), high = broadcast(T((kBias + 1) * kLn2));
    x = at_most(at_least(x, low), high);
    // Adding 1.5 * 2^mantissa rounds to an integer, and leaves n + bias in the low bits.
    constexpr T kRounder = T(3ull << (kMantissaBits - 1)) + kBias;
    const Vec<T> rounded = fma(x, broadcast(T(1 / kLn2)), broadcast(kRounder));
    const Vec<T> n = rounded - kRounder;
    const Vec<T> r = fma(n, broadcast(-kLn2Low), fma(n, broadcast(-kLn2High), x));
    return {r, (Vec<T>)((Bits)rounded << kMantissaBits)};
  }

  static constexpr T inverse_factorial(int n) {
    long double value = 1;
    for (int i = 2; i <= n; ++i) value /= i;
    return T(value);
  }

  // expm1(r) / r, from the term of degree First on. Taking terms in pairs halves the chain of
  // dependent instructions.
  template <int First = 1>
  static SENSORSERVE_INLINE Vec<T> series(Vec<T> r) {
    constexpr T kCoefficient = inverse_factorial(First);
    if constexpr (First == kDegree) {
      return broadcast(kCoefficient);
    } else {
      constexpr T kNext = inverse_factorial(First + 1);
      const Vec<T> pair = fma(broadcast(kNext), r, broadcast(kCoefficient));
      return fma(series<First + 2>(r), r * r, pair);
    }
  }
};

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
