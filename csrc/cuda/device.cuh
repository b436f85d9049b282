// Device code that every kernel shares.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "math/activation.h"
#include "math/array.h"
#include "math/logarithm.h"

namespace sensorserve::cuda {

constexpr int kThreads = 256;  // In a block, for every kernel but the plan's.
// Left to itself, ptxas spills registers to fit more blocks than these on a multiprocessor.
template <typename T>
constexpr int kResidentBlocks = sizeof(T) == 4 ? 4 : 1;
constexpr int kWarp = 32;

// All shared memory is dynamic, so that the host emulator can poison and bound it.
extern __shared__ __align__(16) unsigned char shared_memory[];

// N neighbouring values that move in as few instructions as their alignment allows.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];
};

template <int N, typename T>
SENSORSERVE_INLINE Pack<T, N> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, typename T>
SENSORSERVE_INLINE void store_pack(T* to, Pack<T, N> pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

// Between a stored element and its compute type.
SENSORSERVE_INLINE float widen(__half x) { return __half2float(x); }
SENSORSERVE_INLINE float widen(__nv_bfloat16 x) { return __bfloat162float(x); }
SENSORSERVE_INLINE float widen(float x) { return x; }
SENSORSERVE_INLINE double widen(double x) { return x; }
SENSORSERVE_INLINE void narrow(float x, __half& to) { to = __float2half(x); }
SENSORSERVE_INLINE void narrow(float x, __nv_bfloat16& to) { to = __float2bfloat16(x); }
SENSORSERVE_INLINE void narrow(float x, float& to) { to = x; }
SENSORSERVE_INLINE void narrow(double x, double& to) { to = x; }

// Calls body(pointer) with the array's elements, whose compute type is T. Every thread takes the
// same branch.
template <typename T, typename Array, typename Body>
SENSORSERVE_INLINE void with_elements(Array array, Body body) {
  auto as = [&](auto element) {
    using E = decltype(element);
    body(static_cast<std::conditional_t<std::is_same_v<Array, Input>, const E, E>*>(array.data));
  };
  if constexpr (sizeof(T) == 8) {
    as(double{});
  } else if (array.dtype == DType::f32) {
    as(float{});
  } else if (array.dtype == DType::f16) {
    as(__half{});
  } else {
    as(__nv_bfloat16{});
  }
}

template <typename T>
SENSORSERVE_INLINE T load(Input array, int64_t index) {
  T value;
  with_elements<T>(array, [&](auto* elements) { value = widen(elements[index]); });
  return value;
}

template <typename T>
SENSORSERVE_INLINE void store(Output array, int64_t index, T value) {
  with_elements<T>(array, [&](auto* elements) { narrow(value, elements[index]); });
}

constexpr int kPack = 4;

template <typename E>
SENSORSERVE_INLINE bool packs(const E* elements, int count) {
  return count == kPack && reinterpret_cast<uintptr_t>(elements) % alignof(Pack<E, kPack>) == 0;
}

// These two move the first `count` values, in one access if they are a whole, aligned pack. The
// rest load as 0.
template <typename T>
SENSORSERVE_INLINE void load_values(Input from, int count, T (&values)[kPack]) {
  with_elements<T>(from, [&](auto* elements) {
    if (packs(elements, count)) {
      const auto pack = load_pack<kPack>(elements);
#pragma unroll
      for (int i = 0; i < kPack; ++i) values[i] = widen(pack.values[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kPack; ++i) values[i] = i < count ? widen(elements[i]) : T(0);
    }
  });
}

template <typename T>
SENSORSERVE_INLINE void store_values(Output to, int count, const T (&values)[kPack]) {
  with_elements<T>(to, [&](auto* elements) {
    Pack<std::remove_pointer_t<decltype(elements)>, kPack> pack;
#pragma unroll
    for (int i = 0; i < kPack; ++i) narrow(values[i], pack.values[i]);
    if (packs(elements, count)) return store_pack(elements, pack);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < count) elements[i] = pack.values[i];
    }
  });
}

// What a formula may call. A float32 plan uses only those that round as the CPU's do.
template <typename T>
struct DeviceMath : Logarithm<DeviceMath<T>, T> {
  using Scalar = T;
  static constexpr bool kSingle = sizeof(T) == 4;
  using Bits = std::conditional_t<kSingle, uint32_t, uint64_t>;
  T scalars[2] = {1, 1};

  static SENSORSERVE_INLINE T all(T value) { return value; }
  static SENSORSERVE_INLINE T at_least(T x, T low) { return low > x ? low : x; }
  static SENSORSERVE_INLINE T at_most(T x, T high) { return high < x ? high : x; }
  static SENSORSERVE_INLINE T erfc(T x) { return ::erfc(x); }
  static SENSORSERVE_INLINE T log(T x) { return kSingle ? T(::logf(x)) : T(::log(x)); }
  static SENSORSERVE_INLINE T log1p_of_fraction(T x) {
    return kSingle ? T(::log1pf(x)) : T(::log1p(x));
  }
  static SENSORSERVE_INLINE T sqrt(T x) { return kSingle ? T(::sqrtf(x)) : T(::sqrt(x)); }
  static SENSORSERVE_INLINE T fma(T a, T b, T c) {
    return kSingle ? T(::fmaf(a, b, c)) : T(::fma(a, b, c));
  }
  static SENSORSERVE_INLINE Bits to_bits(T x) {
    Bits bits;
    memcpy(&bits, &x, sizeof x);
    return bits;
  }
  static SENSORSERVE_INLINE T from_bits(Bits bits) {
    T x;
    memcpy(&x, &bits, sizeof x);
    return x;
  }
  static SENSORSERVE_INLINE T shift_bits_left(T x, int count) {
    return from_bits(to_bits(x) << count);
  }
};

template <typename T>
SENSORSERVE_INLINE T activated(int activation, T x) {
  Activations::visit(activation, [&](auto formula) { x = formula.forward(DeviceMath<T>{}, x); });
  return x;
}

struct Plus {
  template <typename T>
  SENSORSERVE_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

// It passes over a NaN in b.
struct Larger {
  template <typename T>
  SENSORSERVE_INLINE T operator()(T a, T b) const {
    return b > a ? b : a;
  }
};

// Combines the values of the lanes whose numbers differ only in the bits from `low` up to `high`,
// both powers of two. Each of them gets the result. The whole warp must call it.
template <typename T, typename Combine>
SENSORSERVE_INLINE T across_lanes(T value, int low, int high, Combine combine) {
  for (int distance = high / 2; distance >= low; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  return value;
}

}  // namespace sensorserve::cuda
