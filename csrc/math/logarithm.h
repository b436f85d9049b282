// log, good to a few units in the last place, with the same bits on the CPU and on CUDA.
//
// M is as in exponential.h. It also has to_bits and from_bits.
#pragma once

#include "math/exponential.h"

namespace sensorserve {

template <typename M, typename T>
struct Logarithm : Exponential<M, T> {
  // x = 2^n f with f in [sqrt(1/2), sqrt(2)), and log(f) = 2 atanh((f - 1) / (f + 1)).
  template <typename V>
  static SENSORSERVE_INLINE V logarithm(V x) {
    const auto subnormal = x < kSmallest;
    const auto root_half = M::to_bits(M::all(0.70710678118654752440));
    const auto shifted =
        M::to_bits(subnormal ? x * kUnitLastPlace : x) + (M::to_bits(M::all(1)) - root_half);
    const auto exponent = shifted >> kMantissaBits;
    const V f = M::from_bits(shifted - (exponent << kMantissaBits) + root_half);
    const V n = M::from_bits(exponent | M::to_bits(M::all(kUnitLastPlace))) -
                (subnormal ? M::all(kUnitLastPlace + kBias + kMantissaBits)
                           : M::all(kUnitLastPlace + kBias));
    const V s = (f - 1) / (f + 1);
    const V result = M::fma(n, M::all(kLogOfTwo), atanh_ratio(s * s) * s);
    const V edge = x == 0 ? M::all(-kInfinity) : x < 0 ? M::all(kNan) : x;
    return (x > 0) & (x < kInfinity) ? result : edge;
  }

 protected:
  using Base = Exponential<M, T>;
  using Base::kBias, Base::kMantissaBits, Base::kUnitLastPlace;
  static constexpr T kLogOfTwo = Base::kLn2;

  // 2 atanh(s) / s, from the square of s.
  template <typename V>
  static SENSORSERVE_INLINE V atanh_ratio(V square) {
    if constexpr (sizeof(T) == 4) {
      return Base::polynomial(square, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9);
    } else {
      return Base::polynomial(square, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15,
                              2. / 17, 2. / 19, 2. / 21);
    }
  }

 private:
  static constexpr T kSmallest = Base::Limits::min(), kInfinity = Base::Limits::infinity();
  static constexpr T kNan = Base::Limits::quiet_NaN();
};

}  // namespace sensorserve
