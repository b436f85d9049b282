// What a formula may call, on vectors. exp, expm1 and log are good to a few units in the last
// place.
#pragma once

#include <limits>

#include "cpu/simd.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

template <typename T>
struct VectorMath {
  using Scalar = T;
  T scalars[2] = {1, 1};

  static SENSORSERVE_INLINE Vec<T> all(T value) { return broadcast(value); }
  static SENSORSERVE_INLINE Vec<T> at_least(Vec<T> x, Vec<T> low) { return cpu::at_least(x, low); }
  static SENSORSERVE_INLINE Vec<T> at_most(Vec<T> x, Vec<T> high) { return cpu::at_most(x, high); }
  static SENSORSERVE_INLINE Vec<T> fma(Vec<T> a, Vec<T> b, Vec<T> c) { return cpu::fma(a, b, c); }
  static SENSORSERVE_INLINE T log(T x) { return kSingle ? __builtin_logf(x) : __builtin_log(x); }
  static SENSORSERVE_INLINE T sqrt(T x) { return kSingle ? __builtin_sqrtf(x) : __builtin_sqrt(x); }

  // Results below the normal range are 0, and those above 2^-0.5 of the maximum are infinite.
  static SENSORSERVE_INLINE Vec<T> exp(Vec<T> x) {
    return exp_of_negative(at_most(x, all((kBias + 1) * kLn2)));
  }

  // Skips the upper clamp, so x must not be far above 0.
  static SENSORSERVE_INLINE Vec<T> exp_of_negative(Vec<T> x) {
    const auto [r, power] = reduce(x);
    return fma(polynomial(kExp, r), r, all(1)) * power;
  }

  // For x <= 0.
  static SENSORSERVE_INLINE Vec<T> expm1(Vec<T> x) {
    const auto [r, power] = reduce(x);
    return fma(polynomial(kExpm1, r) * r, power, power - 1);
  }

  // x = 2^n f with f in [sqrt(1/2), sqrt(2)), and log(f) = 2 atanh((f - 1) / (f + 1)).
  static SENSORSERVE_INLINE Vec<T> log(Vec<T> x) {
    constexpr T kInfinity = Limits::infinity();
    const auto subnormal = x < Limits::min();
    const auto root_half = (Bits<T>)all(0.70710678118654752440),
               unit = (Bits<T>)all(kUnitLastPlace);
    const auto shifted =
        (Bits<T>)(subnormal ? x * kUnitLastPlace : x) + ((Bits<T>)all(1) - root_half);
    const auto exponent = shifted >> kMantissaBits;
    const auto f = (Vec<T>)(shifted - (exponent << kMantissaBits) + root_half);
    const Vec<T> n =
        (Vec<T>)(exponent | unit) -
        (subnormal ? all(kUnitLastPlace + kBias + kMantissaBits) : all(kUnitLastPlace + kBias));
    const Vec<T> s = (f - 1) / (f + 1);
    const Vec<T> result = fma(n, all(kLn2), polynomial(kAtanh, s * s) * s);
    const Vec<T> edge = x == 0 ? all(-kInfinity) : x < 0 ? all(Limits::quiet_NaN()) : x;
    return (x > 0) & (x < kInfinity) ? result : edge;
  }

  // log(1 + x) = 2 atanh(x / (2 + x)), for 0 <= x <= 1.
  static SENSORSERVE_INLINE Vec<T> log1p_of_fraction(Vec<T> x) {
    const auto high =
        x > T(0.41421356);  // These are halved first, to stay within the series' reach.
    const Vec<T> f = high ? fma(x, all(0.5), all(-0.5)) : x, s = f / (f + 2);
    return fma(polynomial(kAtanh, s * s), s, high ? all(kLn2) : Vec<T>{});
  }

  // One lane at a time, since only float64 calls it.
  static SENSORSERVE_INLINE Vec<T> erfc(Vec<T> x) {
    for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = __builtin_erfc(x[lane]);
    return x;
  }

 private:
  using Limits = std::numeric_limits<T>;
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissaBits = Limits::digits - 1;
  static constexpr int kBias = Limits::max_exponent - 1;
  static constexpr T kUnitLastPlace = T(1ull << kMantissaBits);  // Its last bit is worth 1.
  static constexpr long double kLn2 = 0.693147180559945309417232121458176568L;
  // Short enough that n times it is exact.
  static constexpr T kLn2High = kSingle ? 0x1.62ep-1 : 0x1.62e42feep-1;
  static constexpr T kLn2Low = kLn2 - kLn2High;

  // Coefficients from the constant term up. Two approximate expm1(r) / r on |r| <= ln 2 / 2: by its
  // Taylor series in double, and in float by minimax fits whose relative errors in exp and in expm1
  // are 9e-8 and 1.3e-8.
  struct Series {
    int count;
    double terms[13];
  };
  static constexpr Series kTaylor = {
      13,
      {1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
       1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800}};
  static constexpr Series kExp =
      kSingle ? Series{5, {0.9999997, 0.4999915, 0.16667636, 0.04189793, 0.008290315}} : kTaylor;
  static constexpr Series kExpm1 =
      kSingle ? Series{6, {1, 0.49999997, 0.16666543, 0.0416672, 0.008366514, 0.0013882522}}
              : kTaylor;
  static constexpr Series kAtanh = {
      kSingle ? 5 : 11,
      {2, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21}};

  // Taking the terms in pairs halves the chain of dependent instructions.
  static SENSORSERVE_INLINE Vec<T> polynomial(const Series& series, Vec<T> x) {
    auto pair = [&](int i) __attribute__((always_inline)) {
      return i + 1 < series.count ? fma(all(series.terms[i + 1]), x, all(series.terms[i]))
                                  : all(series.terms[i]);
    };
    const int last = (series.count - 1) / 2 * 2;
    Vec<T> sum = pair(last);
    SENSORSERVE_UNROLL
    for (int i = last - 2; i >= 0; i -= 2) sum = fma(sum, x * x, pair(i));
    return sum;
  }

  // x = n ln 2 + r, with |r| <= ln 2 / 2.
  struct Reduced {
    Vec<T> r;
    Vec<T> power;  // 2^n. At the clamps its exponent bits are all zeros or all ones: 0 or infinity.
  };

  static SENSORSERVE_INLINE Reduced reduce(Vec<T> x) {
    x = at_least(x, all(-kBias * kLn2));
    // Adding this rounds to an integer, and leaves n + bias in the low bits.
    constexpr T kRounder = T(1.5) * kUnitLastPlace + kBias;
    const Vec<T> rounded = fma(x, all(1 / kLn2), all(kRounder));
    const Vec<T> n = rounded - kRounder;
    const Vec<T> r = fma(n, all(-kLn2Low), fma(n, all(-kLn2High), x));
    return {r, (Vec<T>)((Bits<T>)rounded << kMantissaBits)};
  }
};

// to[i] = formula(from[0][i], from[1][i], ...) for i < count, where formula takes an array of
// vectors. `to` may be one of the inputs.
template <typename T, int Arity, typename Formula>
SENSORSERVE_INLINE void transform(const T* const (&from)[Arity], T* to, int64_t count,
                                  Formula formula) {
  auto at = [&](auto get) __attribute__((always_inline)) {
    Vec<T> in[Arity];
    SENSORSERVE_UNROLL
    for (int j = 0; j < Arity; ++j) in[j] = get(from[j]);
    return formula(in);
  };
  // Several vectors at a time hide a formula's latency. float64 is for checking, so it stays small.
  constexpr int kVectors = sizeof(T) == 4 ? 4 / (Arity > 1 ? 2 : 1) : 1;
  int64_t i = 0;
  for (; i + kVectors * kLanes<T> <= count; i += kVectors * kLanes<T>) {
    Vec<T> results[kVectors];
    SENSORSERVE_UNROLL
    for (int line = 0; line < kVectors * kLanes<T>; line += 64 / sizeof(T))
      prefetch(to, i + line + 256);
    SENSORSERVE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      results[v] = at([&](const T* p) { return load(p + i + v * kLanes<T>); });
    }
    SENSORSERVE_UNROLL
    for (int v = 0; v < kVectors; ++v) store(to + i + v * kLanes<T>, results[v]);
  }
  for (; i < count; i += kLanes<T>) {
    const int lanes = count - i < kLanes<T> ? count - i : kLanes<T>;
    const Vec<T> result = at([&](const T* p) { return load_first(p + i, lanes); });
    lanes == kLanes<T> ? store(to + i, result) : store_first(to + i, result, lanes);
  }
}

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
