// The row family: ops that reduce over each row of a matrix, and perhaps then map it.
//
// Each is written once, against a `row` that the CPU and CUDA kernels supply. Its methods take a
// function of `at`, where at(i) is the value of input i at the current place in the row.
//   max(f), sum(f)          reduce f over the row; max passes over NaN
//   write(f)                stores f as the output row
//   write_and_sum(f, g, h)  the same, and adds g and h to the job's column sums if it has them
//   write_shares(f, total)  stores total * f / sum(f)
//   write_result(value)     stores the row's one output
//   first(i), has(i)        input i's first value, and whether it was given
#pragma once

#include <cmath>

#include "math/array.h"
#include "math/list.h"

namespace sensorserve {

// NaN if input 0 holds one, else 0.
template <typename M, typename Row>
SENSORSERVE_INLINE auto any_nan(M m, Row& row) {
  return row.sum([=](auto at) { return at(0) == at(0) ? m.all(0) : at(0); });
}

// Inputs: x.
struct LogSumExp {
  static constexpr bool kReduces = true;

  template <typename M, typename Row>
  static SENSORSERVE_INLINE void run(M m, Row& row) {
    const auto maximum = row.max([](auto at) { return at(0); });
    if (maximum == INFINITY || maximum == -INFINITY)
      return row.write_result(maximum + any_nan(m, row));
    row.write_result(maximum +
                     m.log(row.sum([=](auto at) { return m.exp_of_negative(at(0) - maximum); })));
  }
};

// Inputs: x, and grad with one value a row. It sums again rather than use the forward result, whose
// rounding exp would magnify.
struct LogSumExpBackward {
  static constexpr bool kReduces = false;

  template <typename M, typename Row>
  static SENSORSERVE_INLINE void run(M m, Row& row) {
    const auto shift = row.max([](auto at) { return at(0); }), grad = row.first(1);
    const auto weight = [=](auto at) { return m.exp_of_negative(at(0) - shift); };
    if (shift != INFINITY) return row.write_shares(weight, grad);
    const auto factor = grad + any_nan(m, row);
    row.write([=](auto at) { return weight(at) * factor; });  // Else NaN only at the infinities.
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

// Input 0, less its mean, over its standard deviation: centred(at) * factor + offset.
template <typename M>
struct Standard {
  typename M::Scalar mean, factor, offset;

  template <typename At>
  SENSORSERVE_INLINE auto centred(At at) const {
    return at(0) - mean;
  }
  template <typename At>
  SENSORSERVE_INLINE auto operator()(At at) const {
    return M::fma(centred(at), M::all(factor), M::all(offset));
  }
};

// scalars[0] is eps.
template <typename M, typename Row>
SENSORSERVE_INLINE Standard<M> standardise(M m, Row& row) {
  using T = typename M::Scalar;
  const T share = T(1) / row.width, mean = row.sum([](auto at) { return at(0); }) * share;
  const auto centred = [=](auto at) { return at(0) - mean; };
  T rest = 0, variance = row.sum([=](auto at) { return centred(at) * centred(at); }) * share;
  if (mean * mean > 4 * variance) {
    // Beside a large common offset, what rounding took from the mean matters.
    rest = row.sum(centred) * share;
    variance =
        row.sum([=](auto at) { return (centred(at) - rest) * (centred(at) - rest); }) * share;
  }
  const T factor = 1 / m.sqrt(variance + m.scalars[0]);
  return {mean, factor, -rest * factor};
}

// Inputs: x, optional weight, optional bias.
struct LayerNorm {
  static constexpr bool kReduces = false;

  template <typename M, typename Row>
  static SENSORSERVE_INLINE void run(M m, Row& row) {
    const auto standard = standardise(m, row);
    const bool weight = row.has(1), bias = row.has(2);
    if (weight && bias)
      return row.write([=](auto at) { return m.fma(standard(at), at(1), at(2)); });
    row.write([=](auto at) {
      return weight ? standard(at) * at(1) : bias ? standard(at) + at(2) : standard(at);
    });
  }
};

// Inputs: x, optional weight, grad. Gives the gradient of x, and as column sums, if the job has
// them, those of the weight and the bias.
struct LayerNormBackward {
  static constexpr bool kReduces = false;

  template <typename M, typename Row>
  static SENSORSERVE_INLINE void run(M m, Row& row) {
    const auto standard = standardise(m, row);
    const auto factor = standard.factor, share = typename M::Scalar(1) / row.width;
    const auto finish = [&](auto grad) {
      const auto mean = row.sum(grad) * share;
      // The mean of grad * standard, by a sum that need not wait for the square root.
      const auto sum = row.sum([=](auto at) { return grad(at) * standard.centred(at); });
      const auto along = sum * share * factor + mean * standard.offset;
      row.write_and_sum(
          [=](auto at) { return m.fma(standard(at), m.all(-along), grad(at) - mean) * factor; },
          [=](auto at) { return at(2) * standard(at); }, [](auto at) { return at(2); });
    };
    if (row.has(1)) return finish([](auto at) { return at(2) * at(1); });
    finish([](auto at) { return at(2); });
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
  static constexpr int kMaxInputs = 3, kColumnSums = 2;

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
  // Optional, each [parts(), width] in the compute type. One thread, warp or block takes a part's
  // rows in order, so they need no atomics. A Sum then adds up the parts.
  Output column_sums[kColumnSums] = {};
  int64_t part_rows = 1;

  SENSORSERVE_ANYWHERE int64_t parts() const { return ceil_div(rows, part_rows); }

  template <typename Body>
  void with_formula(Body body) const {
    RowFormulas::each([&](auto each) {
      if (RowFormulas::position<decltype(each)>() == formula) body(each);
    });
  }
};

}  // namespace sensorserve
