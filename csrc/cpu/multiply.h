// The matrix product that bmm, linear_act, attention and the network's backward pass are built on.
#pragma once

#include "cpu/simd.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

// Element (i, j) is data[i * row + j * column].
template <typename T>
struct View {
  const T* data;
  int64_t row, column;

  View transposed() const { return {data, column, row}; }
};

// Rows of adjacent elements.
template <typename T>
struct Lines {
  T* data;
  int64_t stride;
};

// Several products of one shape, whose operands are these many elements apart. They share `start`.
struct Repeat {
  int64_t count = 1, a = 0, b = 0, c = 0;
};

// c = start + a b, for a: [m, k] and b: [k, n], with k > 0. `start` may be null, or c itself, or
// one row with stride 0.
template <typename T>
void multiply(int64_t m, int64_t n, int64_t k, View<T> a, View<T> b, Lines<T> c,
              Lines<const T> start = {}, const Repeat& repeat = {});

// Copies a [rows, columns] view to `to`.
template <typename T>
void copy(View<T> from, int64_t rows, int64_t columns, Lines<T> to);

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
