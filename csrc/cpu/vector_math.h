// What a formula may call, on vectors.
#pragma once

#include "cpu/simd.h"
#include "math/logarithm.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

template <typename T>
struct VectorMath : Logarithm<VectorMath<T>, T> {
  using Scalar = T;
  T scalars[2] = {1, 1};

  static SENSORSERVE_INLINE Vec<T> all(T value) { return broadcast(value); }
  static SENSORSERVE_INLINE Vec<T> at_least(Vec<T> x, Vec<T> low) { return cpu::at_least(x, low); }
  static SENSORSERVE_INLINE Vec<T> at_most(Vec<T> x, Vec<T> high) { return cpu::at_most(x, high); }
  static SENSORSERVE_INLINE Vec<T> fma(Vec<T> a, Vec<T> b, Vec<T> c) { return cpu::fma(a, b, c); }
  static SENSORSERVE_INLINE T log(T x) { return kSingle ? __builtin_logf(x) : __builtin_log(x); }
  static SENSORSERVE_INLINE T sqrt(T x) { return kSingle ? __builtin_sqrtf(x) : __builtin_sqrt(x); }
  static SENSORSERVE_INLINE Vec<T> log(Vec<T> x) { return Base::logarithm(x); }
  static SENSORSERVE_INLINE Vec<T> sqrt(Vec<T> x) { return square_root(x); }
  static SENSORSERVE_INLINE Bits<T> to_bits(Vec<T> x) { return (Bits<T>)x; }
  static SENSORSERVE_INLINE Vec<T> from_bits(Bits<T> bits) { return (Vec<T>)bits; }

  static SENSORSERVE_INLINE Vec<T> shift_bits_left(Vec<T> x, int count) {
    return (Vec<T>)((Bits<T>)x << count);
  }

  // log(1 + x) = 2 atanh(x / (2 + x)), for 0 <= x <= 1.
  static SENSORSERVE_INLINE Vec<T> log1p_of_fraction(Vec<T> x) {
    const auto high =
        x > T(0.41421356);  // These are halved first, to stay within the series' reach.
    const Vec<T> f = high ? fma(x, all(0.5), all(-0.5)) : x, s = f / (f + 2);
    return fma(atanh_ratio(s * s), s, high ? all(kLn2) : Vec<T>{});
  }

  // One lane at a time, since only float64 calls it.
  static SENSORSERVE_INLINE Vec<T> erfc(Vec<T> x) {
    for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = __builtin_erfc(x[lane]);
    return x;
  }

 private:
  using Base = Logarithm<VectorMath, T>;
  using Base::atanh_ratio, Base::kLn2, Base::kSingle;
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
    for (int line = 0; line < kVectors * kLanes<T>; line += 64 / sizeof(T)) {
      prefetch(to, i + line + 256);
      SENSORSERVE_UNROLL
      for (int j = 0; j < Arity && Arity > 1; ++j) prefetch(from[j], i + line + 256);
    }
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
