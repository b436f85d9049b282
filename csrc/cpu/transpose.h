// Turns the columns of a row-major matrix into vectors.
//
// Shuffles are cheap inside a 16-byte piece of a vector and dear across pieces. So the loads put
// the pieces in place, and the shuffles only transpose each piece's small square.
#pragma once

#include "cpu/simd.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

// Elements in a piece, which is also the number of columns moved at a time.
template <typename T>
constexpr int kPiece = 16 / sizeof(T);

// In each piece, interleaves the low (Half = 0) or high (Half = 1) halves of a and b.
template <typename T, int Half, int... Lane>
SENSORSERVE_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b, std::integer_sequence<int, Lane...>) {
  constexpr int P = kPiece<T>;
  return shuffle<(Lane / P * P + Half * P / 2 + Lane % P / 2 + Lane % 2 * kLanes<T>)...>(a, b);
}

template <typename T>
SENSORSERVE_INLINE void transpose_pieces(Vec<T> (&v)[kPiece<T>]) {
  constexpr int P = kPiece<T>;
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
  SENSORSERVE_UNROLL
  for (int round = 1; round < P; round *= 2) {
    Vec<T> mixed[P];
    SENSORSERVE_UNROLL
    for (int i = 0; i < P / 2; ++i) {
      mixed[2 * i] = interleave<T, 0>(v[i], v[i + P / 2], lanes);
      mixed[2 * i + 1] = interleave<T, 1>(v[i], v[i + P / 2], lanes);
    }
    SENSORSERVE_UNROLL
    for (int i = 0; i < P; ++i) v[i] = mixed[i];
  }
}

// A vector whose piece p comes from the address piece(p).
template <typename T, typename Address>
SENSORSERVE_INLINE Vec<T> load_pieces(Address piece) {
#if defined(__AVX2__)
  auto get = [&](int p) { return _mm_loadu_ps(reinterpret_cast<const float*>(piece(p))); };
#if defined(__AVX512F__)
  __m512 v = _mm512_castps128_ps512(get(0));
  v = _mm512_insertf32x4(v, get(1), 1);
  v = _mm512_insertf32x4(v, get(2), 2);
  return (Vec<T>)_mm512_insertf32x4(v, get(3), 3);
#else
  return (Vec<T>)_mm256_insertf128_ps(_mm256_castps128_ps256(get(0)), get(1), 1);
#endif
#else
  Vec<T> v;
  for (int p = 0; p < kVectorBytes / 16; ++p) {
    std::memcpy(reinterpret_cast<char*>(&v) + 16 * p, piece(p), 16);
  }
  return v;
#endif
}

// columns[c][lane] = row(lane)[c], where row(lane) is an address.
template <typename T, typename Address>
SENSORSERVE_INLINE void load_columns(Address row, Vec<T> (&columns)[kPiece<T>]) {
  SENSORSERVE_UNROLL
  for (int i = 0; i < kPiece<T>; ++i) {
    columns[i] = load_pieces<T>([&](int p) { return row(p * kPiece<T> + i); });
  }
  transpose_pieces<T>(columns);
}

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
