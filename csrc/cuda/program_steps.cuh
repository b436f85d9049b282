// A row program's steps, other than the linear one. They work within shared memory.
#pragma once

#include "cuda/device.cuh"
#include "math/program.h"

namespace sensorserve::cuda {

template <typename T, int Rows, int RowStride>
struct Steps {
  using Math = DeviceMath<T>;

  // slots: [slots][RowStride].
  static SENSORSERVE_INLINE void run(const Step& step, T* slots) {
    if (step.kind == StepKind::layer_norm || step.kind == StepKind::softmax) {
      // A row has one thread for each partial sum. Rows is even, so whole warps take part.
      for (int row = threadIdx.x / kPartialSums; row < Rows; row += kThreads / kPartialSums) {
        normalise(step, slots + row, threadIdx.x % kPartialSums);
      }
      return;
    }
    for (int i = threadIdx.x; i < Rows * step.width; i += kThreads) {
      T* const row = slots + i % Rows;
      const int j = i / Rows;
      row[(step.to + j) * RowStride] = activated(step.activation, output(step, row, j));
    }
  }

 private:
  static SENSORSERVE_INLINE T output(const Step& step, const T* row, int j) {
    auto x = [&](int i) { return row[(step.from + i) * RowStride]; };
    switch (step.kind) {
      case StepKind::encode: {
        auto constant = [&](int i) {
          return static_cast<const T*>(step.constants)[i * step.width + j];
        };
        const T y = Math::fma(x(j / step.repeat()) + constant(0), constant(1), constant(2));
        return Math::at_most(Math::at_least(y, constant(3)), constant(4));
      }
      case StepKind::add:
        return x(j) + row[(step.other + j) * RowStride];
      case StepKind::multiply:
        return x(j) * row[(step.other + j) * RowStride];
      case StepKind::mean: {
        T sum = x(j);
        for (int i = j + step.width; i < step.inputs; i += step.width) sum += x(i);
        return sum / T(step.members());
      }
      default:
        return x(j);
    }
  }

  // This thread takes the row's values number lane, lane + kPartialSums, ...
  static SENSORSERVE_INLINE void normalise(const Step& step, T* row, int lane) {
    const int width = step.width;
    auto x = [&](int j) { return row[(step.from + j) * RowStride]; };
    auto reduce = [&](T value, auto combine, auto f) {
      for (int j = lane; j < width; j += kPartialSums) value = combine(value, f(j));
      return across_lanes(value, 1, kPartialSums, combine);
    };
    // Softmax is exp(x - shift) * factor, and layer norm (x - shift - mean) * factor.
    const bool softmax = step.kind == StepKind::softmax;
    const T* const constants = static_cast<const T*>(step.constants);
    const T shift = softmax ? reduce(-INFINITY, Larger{}, x) : x(0), share = T(1) / width;
    auto shifted = [&](int j) { return softmax ? Math::exp(x(j) - shift) : x(j) - shift; };
    const T total = reduce(0, Plus{}, shifted), mean = total * share;
    auto square = [&](int j) { return (shifted(j) - mean) * (shifted(j) - mean); };
    const T factor =
        1 /
        (softmax ? total : Math::sqrt(reduce(0, Plus{}, square) * share + constants[2 * width]));
    for (int j = lane; j < width; j += kPartialSums) {
      const T y = softmax
                      ? shifted(j) * factor
                      : Math::fma((shifted(j) - mean) * factor, constants[j], constants[width + j]);
      row[(step.to + j) * RowStride] = activated(step.activation, y);
    }
  }
};

}  // namespace sensorserve::cuda
