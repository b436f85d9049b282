// The row family: ops that reduce over each row of a matrix, and perhaps then map it.
//
// Each is written once, against a `row` that the CPU and CUDA kernels supply. Its methods take a
// function of `at`, where at(i) is the value of input i at the current place in the row.
//   max(f), sum(f)          reduce f over the row; max passes over NaN
//   write(f)                stores f as the output row
//   write_shares(f, total)  stores total * f / sum(f)
//   write_result(value)     stores the row's one output
//   first(i), has(i)        input i's first value, and whether it was given
#pragma once

#include <cmath>

#include "math/array.h"
#include "math/list.h"

namespace sensorserve {

// What to subtract before exp, so that it cannot overflow. An infinite maximum is left in place, to
// give an infinite result rather than NaN.
template <typename Row>
SENSORSERVE_INLINE auto finite_maximum(Row& row) {
  const auto maximum = row.max([](auto at) { return at(0); });
  return maximum == INFINITY || maximum == -INFINITY ? 0 : maximum;
}

// Inputs: x.
struct LogSumExp {
  static constexpr bool kReduces = true;

  template <typename M, typename Row>
  static SENSORSERVE_INLINE void run(M m, Row& row) {
    const auto shift = finite_maximum(row);
    row.write_result(shift + m.log(row.sum([=](auto at) { return m.exp(at(0) - shift); })));
  }
};

// Inputs: x, and grad with one value a row. It sums again rather than use the forward result, whose
// rounding exp would magnify.
struct LogSumExpBackward {
  static constexpr bool kReduces = false;

  template <typename M, typename Row>
  static SENSORSERVE_INLINE void run(M m, Row& row) {
    const auto shift = finite_maximum(row);
    row.write_shares([=](auto at) { return m.exp(at(0) - shift); }, row.first(1));
  }
};

// Inputs: x.
struct Softmax {
  static constexpr bool kReduces = false;

  template <typename M, typename Row>
  static SENSORSERVE_INLINE void run(M m, Row& row) {
    const auto shift = row.max([](auto at) { return at(0); });
    row.write_shares([=](auto at) { return m.exp_of_negative(at(0) - shift); }, 1);
  }
};

// Inputs: the forward result, grad.
struct SoftmaxBackward {
  static constexpr bool kReduces = false;

  template <typename M, typename Row>
  static SENSORSERVE_INLINE void run(M, Row& row) {
    const auto dot = row.sum([](auto at) { return at(0) * at(1); });
    row.write([=](auto at) { return at(0) * (at(1) - dot); });
  }
};

// Input 0, less its mean, over its standard deviation. The first value is taken off before any sum,
// so that a large common offset costs no digits. scalars[0] is eps.
template <typename M, typename Row>
SENSORSERVE_INLINE auto standardise(M m, Row& row, typename M::Scalar& inverse_deviation) {
  const auto origin = row.first(0);
  const auto mean = row.sum([=](auto at) { return at(0) - origin; }) / row.width;
  const auto centred = [=](auto at) { return at(0) - origin - mean; };
  const auto variance = row.sum([=](auto at) { return centred(at) * centred(at); }) / row.width;
  const auto factor = inverse_deviation = 1 / m.sqrt(variance + m.scalars[0]);
  return [=](auto at) { return centred(at) * factor; };
}

// Inputs: x, optional weight, optional bias.
struct LayerNorm {
  static constexpr bool kReduces = false;

  template <typename M, typename Row>
  static SENSORSERVE_INLINE void run(M m, Row& row) {
    typename M::Scalar unused;
    const auto standard = standardise(m, row, unused);
    const bool weight = row.has(1), bias = row.has(2);
    row.write([=](auto at) {
      const auto scaled = weight ? standard(at) * at(1) : standard(at);
      return bias ? scaled + at(2) : scaled;
    });
  }
};

// Inputs: x, optional weight, grad. Gives the gradient of x.
struct LayerNormBackward {
  static constexpr bool kReduces = false;

  template <typename M, typename Row>
  static SENSORSERVE_INLINE void run(M m, Row& row) {
    typename M::Scalar factor;
    const auto standard = standardise(m, row, factor);
    const bool weight = row.has(1);
    const auto grad = [=](auto at) { return weight ? at(2) * at(1) : at(2); };
    const auto mean = row.sum(grad) / row.width;
    const auto along = row.sum([=](auto at) { return grad(at) * standard(at); }) / row.width;
    row.write([=](auto at) { return (grad(at) - mean - standard(at) * along) * factor; });
  }
};

// Inputs: a, b.
struct Dot {
  static constexpr bool kReduces = true;

  template <typename M, typename Row>
  static SENSORSERVE_INLINE void run(M, Row& row) {
    row.write_result(row.sum([](auto at) { return at(0) * at(1); }));
  }
};

using RowFormulas =
    List<LogSumExp, LogSumExpBackward, Softmax, SoftmaxBackward, LayerNorm, LayerNormBackward, Dot>;

struct Rows {
  static constexpr int kMaxInputs = 3;

  struct Operand {
    Input array;
    int64_t width;   // That of the rows, or 1 for an input with one value a row.
    int64_t stride;  // Between rows; 0 for a row that all share.
  };

  int formula;
  double scalar;
  int64_t rows, width;
  Operand inputs[kMaxInputs];
  Output output;  // [rows] if the formula reduces, else [rows, width].

  template <typename Body>
  void with_formula(Body body) const {
    RowFormulas::each([&](auto each) {
      if (RowFormulas::position<decltype(each)>() == formula) body(each);
    });
  }
};

}  // namespace sensorserve
