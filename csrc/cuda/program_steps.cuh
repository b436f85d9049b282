// A row program's steps, other than the linear one. They work within shared memory.
#pragma once

#include "cuda/program_tile.cuh"

namespace sensorserve::cuda {

template <typename T>
struct Steps {
  static SENSORSERVE_INLINE void run(const Step& step, const T* constants, Tile<T> tile) {
    if (step.kind == StepKind::layer_norm || step.kind == StepKind::softmax) {
      // Whole warps take part in the shuffles, even where the tile has too few rows for one.
      const int threads = tile.rows() * kRowThreads < kWarp ? kWarp : tile.rows() * kRowThreads;
      for (int i = threadIdx.x; i < threads; i += kTileThreads) {
        normalise(step, constants, tile, i / kRowThreads, i % kRowThreads);
      }
      return;
    }
    for (int i = threadIdx.x; i < step.width << tile.log_rows; i += kTileThreads) {
      const int row = i & (tile.rows() - 1), j = i >> tile.log_rows;
      *tile.at(step.to + j, row) =
          activated(step.activation, output(step, constants, tile, row, j));
    }
  }

 private:
  using Math = DeviceMath<T>;
  static constexpr int kRowThreads = kPartialSums / 2;

  static SENSORSERVE_INLINE T output(const Step& step, const T* constants, Tile<T> tile, int row,
                                     int j) {
    auto x = [&](int i) { return *tile.at(step.from + i, row); };
    switch (step.kind) {
      case StepKind::encode: {
        auto constant = [&](int i) { return constants[i * step.width + j]; };
        const T y = Math::fma(x(j / step.repeat()) + constant(0), constant(1), constant(2));
        return Math::at_most(Math::at_least(y, constant(3)), constant(4));
      }
      case StepKind::add:
        return x(j) + *tile.at(step.other + j, row);
      case StepKind::multiply:
        return x(j) * *tile.at(step.other + j, row);
      case StepKind::mean: {
        T sum = x(j);
        for (int i = j + step.width; i < step.inputs; i += step.width) sum += x(i);
        return sum / T(step.members());
      }
      default:
        return x(j);
    }
  }

  // This thread takes the row's values number lane, lane + kRowThreads, ..., which belong to two
  // of the partial sums in turn.
  static SENSORSERVE_INLINE void normalise(const Step& step, const T* constants, Tile<T> tile,
                                           int row, int lane) {
    const int width = step.width;
    auto x = [&](int j) { return *tile.at(step.from + j, row & (tile.rows() - 1)); };
    auto reduce = [&](T identity, auto combine, auto f) {
      T low = identity, high = identity;
      for (int j = lane; j < width; j += kPartialSums) {
        low = combine(low, f(j));
        if (j + kRowThreads < width) high = combine(high, f(j + kRowThreads));
      }
      return across_lanes(combine(low, high), 1, kRowThreads, combine);
    };
    // Softmax is exp(x - shift) * factor, and layer norm (x - shift - mean) * factor.
    const bool softmax = step.kind == StepKind::softmax;
    const T shift = softmax ? reduce(-INFINITY, Larger{}, x) : x(0), share = T(1) / width;
    auto shifted = [&](int j) { return softmax ? Math::exp(x(j) - shift) : x(j) - shift; };
    const T total = reduce(0, Plus{}, shifted), mean = total * share;
    auto square = [&](int j) { return (shifted(j) - mean) * (shifted(j) - mean); };
    const T factor =
        1 /
        (softmax ? total : Math::sqrt(reduce(0, Plus{}, square) * share + constants[2 * width]));
    for (int j = lane; j < width && row < tile.rows(); j += kRowThreads) {
      const T y = softmax
                      ? shifted(j) * factor
                      : Math::fma((shifted(j) - mean) * factor, constants[j], constants[width + j]);
      *tile.at(step.to + j, row) = activated(step.activation, y);
    }
  }
};

}  // namespace sensorserve::cuda
