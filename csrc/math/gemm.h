#pragma once

#include "math/activation.h"
#include "math/array.h"

namespace sensorserve {

// Any strides, so a transpose costs nothing to describe.
struct Matrix {
  Input array;
  int64_t row, column;
  int64_t batch = 0;

  SENSORSERVE_ANYWHERE Matrix transposed() const { return {array, column, row, batch}; }
  SENSORSERVE_ANYWHERE Matrix from(int64_t b, int64_t i, int64_t j) const {
    return {array + (b * batch + i * row + j * column), row, column, batch};
  }
};

// c = activation(a b + bias), for each batch. k must be positive.
struct Gemm {
  Matrix a;  // [m, k]
  Matrix b;  // [k, n]
  Output c;  // [batches, parts(), m, n], contiguous
  int64_t m, n, k;
  int64_t batches = 1;
  Input bias = {};  // [n], optional
  int activation = kNoActivation;
  // A small, deep product is taken in parts of this much of k, which a Sum then adds up.
  int64_t part_depth = k;

  SENSORSERVE_ANYWHERE int64_t parts() const { return ceil_div(k, part_depth); }
};

}  // namespace sensorserve
