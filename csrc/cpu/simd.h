// SIMD vectors of the variant being compiled, on the vector extensions of GCC and Clang.
//
// Everything lives in a namespace named after the variant, so that the linker cannot hand one
// variant's instructions to another.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/variant.h"
#include "math/inline.h"

// Loops over registers must be unrolled, or their arrays land on the stack.
#define SENSORSERVE_UNROLL _Pragma("GCC unroll 16")

// Left to itself, GCC on x86 emits one vector's whole formula before the next one's, and the long
// chains fill the core's queue. Older versions drop -ffp-contract from a function with this
// attribute.
#if defined(__x86_64__) && !defined(__clang__)
#define SENSORSERVE_INTERLEAVED \
  __attribute__((optimize("schedule-insns", "sched-pressure", "fp-contract=off")))
#else
#define SENSORSERVE_INTERLEAVED
#endif

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

constexpr Variant kVariant = Variant::SENSORSERVE_VARIANT;
constexpr int kVectorBytes = kVariant == Variant::avx512 ? 64 : kVariant == Variant::avx2 ? 32 : 16;

template <typename T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};
template <typename T>
using Vec = typename VectorOf<T>::type;
template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// How many vectors of sums a matrix product can keep in registers, beside its operands.
#if defined(__aarch64__)
constexpr int kAccumulators = 16;
#else
constexpr int kAccumulators = kVariant == Variant::avx512 ? 16 : kVariant == Variant::avx2 ? 12 : 8;
#endif

template <typename T>
SENSORSERVE_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <typename T>
SENSORSERVE_INLINE void store(T* to, Vec<T> v) {
  std::memcpy(to, &v, sizeof v);
}

// Unsigned lanes as wide as T.
template <typename T>
using Bits = Vec<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

// 0, 1, 2, ...
template <typename T>
SENSORSERVE_INLINE Vec<T> lane_numbers() {
  static constexpr T kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// These two touch only the first `count` elements, for 0 < count <= kLanes. Other lanes load as 0.
template <typename T>
SENSORSERVE_INLINE Vec<T> load_first(const T* from, int count) {
#if defined(__AVX512F__)
  return (Vec<T>)_mm512_maskz_loadu_ps((1u << count * sizeof(T) / 4) - 1, from);
#elif defined(__AVX2__)
  const auto mask = (__m256i)(lane_numbers<T>() < T(count));
  return (Vec<T>)_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask);
#else
  Vec<T> v{};
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) v[lane] = from[lane];
  }
  return v;
#endif
}

template <typename T>
SENSORSERVE_INLINE void store_first(T* to, Vec<T> v, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count * sizeof(T) / 4) - 1, (__m512)v);
#elif defined(__AVX2__)
  // A masked store takes over ten cycles on AMD's processors.
  float* at = reinterpret_cast<float*>(to);
  const int floats = count * (sizeof(T) / 4);
  if (floats == 8) return store(to, v);
  __m128 rest = _mm256_castps256_ps128((__m256)v);
  if (floats & 4) _mm_storeu_ps(at, rest), rest = _mm256_extractf128_ps((__m256)v, 1), at += 4;
  if (floats & 2) std::memcpy(at, &rest, 8), rest = _mm_movehl_ps(rest, rest), at += 2;
  if (floats & 1) std::memcpy(at, &rest, 4);
#else
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) to[lane] = v[lane];
  }
#endif
}

// Lane i takes lane number Source[i] of a and b, laid end to end.
template <int... Source, typename V>
SENSORSERVE_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Source...});
#endif
}

// Lane i takes lane i ^ Distance.
template <int Distance, typename V, int... Lane>
SENSORSERVE_INLINE V swap_lanes(V v, std::integer_sequence<int, Lane...>) {
  return shuffle<(Lane ^ Distance)...>(v, v);
}

// Combines all lanes into one value.
template <typename T, int Distance = kLanes<T> / 2, typename Combine>
SENSORSERVE_INLINE T across_lanes(Vec<T> v, Combine combine) {
  v = combine(v, swap_lanes<Distance>(v, std::make_integer_sequence<int, kLanes<T>>{}));
  if constexpr (Distance == 1) {
    return v[0];
  } else {
    return across_lanes<T, Distance / 2>(v, combine);
  }
}

// Uninitialised, aligned working memory.
template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : lines_(count ? new Line[count / kPerLine + 1] : nullptr) {}
  T* get() const { return reinterpret_cast<T*>(lines_.get()); }

 private:
  static constexpr int kPerLine = 64 / sizeof(T);
  struct alignas(64) Line {
    T values[kPerLine];
  };
  std::unique_ptr<Line[]> lines_;
};

// Asks for the cache line of base[offset], which may lie past the end of the array.
template <typename T>
SENSORSERVE_INLINE void prefetch(const T* base, int64_t offset) {
  __builtin_prefetch(
      reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(base) + offset * sizeof(T)));
}

template <typename T>
SENSORSERVE_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};  // Subtracting zero keeps -0, so the compiler drops the arithmetic.
}

// a * b + c, fused where the variant has the instruction. The build turns contraction off, so this
// is the only source of fused operations and every kernel of a variant rounds alike.
#if defined(__AVX512F__)
SENSORSERVE_INLINE Vec<float> fma(Vec<float> a, Vec<float> b, Vec<float> c) {
  return _mm512_fmadd_ps(a, b, c);
}
SENSORSERVE_INLINE Vec<double> fma(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm512_fmadd_pd(a, b, c);
}
#elif defined(__AVX2__)
SENSORSERVE_INLINE Vec<float> fma(Vec<float> a, Vec<float> b, Vec<float> c) {
  return _mm256_fmadd_ps(a, b, c);
}
SENSORSERVE_INLINE Vec<double> fma(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm256_fmadd_pd(a, b, c);
}
#elif defined(__aarch64__)
SENSORSERVE_INLINE Vec<float> fma(Vec<float> a, Vec<float> b, Vec<float> c) {
  return vfmaq_f32(c, a, b);
}
SENSORSERVE_INLINE Vec<double> fma(Vec<double> a, Vec<double> b, Vec<double> c) {
  return vfmaq_f64(c, a, b);
}
#else
template <typename V>
SENSORSERVE_INLINE V fma(V a, V b, V c) {
  return a * b + c;
}
#endif

SENSORSERVE_INLINE Vec<float> square_root(Vec<float> x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes<float>; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

SENSORSERVE_INLINE Vec<double> square_root(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = __builtin_sqrt(x[lane]);
  return x;
}

// Clamps that keep a NaN in x. On x86 each is one instruction, which compilers fail to find.
template <typename V>
SENSORSERVE_INLINE V at_least(V x, V low) {
#if defined(__AVX512F__)
  if constexpr (sizeof(x[0]) == 4) return (V)_mm512_max_ps((__m512)low, (__m512)x);
#elif defined(__AVX2__)
  if constexpr (sizeof(x[0]) == 4) return (V)_mm256_max_ps((__m256)low, (__m256)x);
#endif
  return low > x ? low : x;
}

template <typename V>
SENSORSERVE_INLINE V at_most(V x, V high) {
#if defined(__AVX512F__)
  if constexpr (sizeof(x[0]) == 4) return (V)_mm512_min_ps((__m512)high, (__m512)x);
#elif defined(__AVX2__)
  if constexpr (sizeof(x[0]) == 4) return (V)_mm256_min_ps((__m256)high, (__m256)x);
#endif
  return high < x ? high : x;
}

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
