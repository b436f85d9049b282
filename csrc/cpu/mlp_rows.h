// The kernel for one or a few rows: outputs lie across the SIMD lanes, and inputs are broadcast.
//
// A dot product across the lanes would be simpler, but would sum in another order than the batch
// kernel. Instead the weights are transposed in registers as they are read. A buffer holds
// [width / lanes][Rows] vectors, the last of them padded.
#pragma once

#include "cpu/convert.h"
#include "cpu/transpose.h"
#include "math/mlp.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

template <typename T, int Rows>
struct RowsKernel {
  static constexpr int kRows = Rows;

  static int buffer_vectors(int width) { return (width + kLanes<T> - 1) / kLanes<T> * Rows; }

  // x: [rows, width]. The padding is zero.
  static void read(const T* x, int rows, int width, T* buffer) {
    for (int v = 0; v < buffer_vectors(width); ++v) store(buffer + v * kLanes<T>, Vec<T>{});
    for (int row = 0; row < rows; ++row) {
      for (int k = 0; k < width; ++k) buffer[index(row, k)] = x[row * width + k];
    }
  }

  // y: [rows, width].
  static void write(const T* buffer, int rows, int width, T* y) {
    for (int row = 0; row < rows; ++row) {
      for (int k = 0; k < width; ++k) y[row * width + k] = buffer[index(row, k)];
    }
  }

  static void linear(const Layer& layer, const T* in, T* out) {
    // One row alone has too few independent sums to hide the latency of an FMA.
    constexpr int kVectors = Rows == 1 && kLanes<T> <= 8 ? 2 : 1;
    constexpr int kStep = kVectors * kLanes<T>;
    int n = 0;
    for (; n + kStep <= layer.outputs; n += kStep) {
      block<kVectors>(layer, [n](int i) { return n + i; }, in, out + n * Rows);
    }
    for (const int last = layer.outputs - 1; n <= last; n += kLanes<T>) {
      block<1>(layer, [=](int i) { return n + i < last ? n + i : last; }, in, out + n * Rows);
    }
  }

 private:
  static SENSORSERVE_INLINE size_t index(size_t row, size_t k) {
    return (k / kLanes<T> * Rows + row) * kLanes<T> + k % kLanes<T>;
  }

  // Computes Vectors vectors of outputs, of which lane i is the layer's output number output(i).
  template <int Vectors, typename Output>
  static SENSORSERVE_INLINE void block(const Layer& layer, Output output, const T* in, T* out) {
    const int64_t inputs = layer.inputs;
    const T* weights[Vectors][kLanes<T>];
    Vec<T> sums[Vectors][Rows];
    SENSORSERVE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Vec<T> bias{};
      SENSORSERVE_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        weights[v][lane] = native<T>(layer.weight) + output(v * kLanes<T> + lane) * inputs;
        bias[lane] = native<T>(layer.bias)[output(v * kLanes<T> + lane)];
      }
      SENSORSERVE_UNROLL
      for (int row = 0; row < Rows; ++row) sums[v][row] = bias;
    }
    auto accumulate = [&](int v, Vec<T> column, const T* feature) __attribute__((always_inline)) {
      SENSORSERVE_UNROLL
      for (int row = 0; row < Rows; ++row) {
        sums[v][row] = fma(column, broadcast(feature[row * kLanes<T>]), sums[v][row]);
      }
    };
    int64_t k = 0;
    for (; k + kPiece<T> <= inputs; k += kPiece<T>) {
      // The next block's weights, at the pace that this block's are used.
      SENSORSERVE_UNROLL
      for (int i = 0; i < Vectors * kLanes<T>; i += 4) {
        prefetch(weights[0][0], (inputs + k) * Vectors * kLanes<T> + i * kPiece<T>);
      }
      SENSORSERVE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Vec<T> columns[kPiece<T>];
        load_columns<T>([&](int lane) { return weights[v][lane] + k; }, columns);
        SENSORSERVE_UNROLL
        for (int c = 0; c < kPiece<T>; ++c) accumulate(v, columns[c], in + index(0, k) + c);
      }
    }
    for (; k < inputs; ++k) {
      SENSORSERVE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Vec<T> column{};
        SENSORSERVE_UNROLL
        for (int lane = 0; lane < kLanes<T>; ++lane) column[lane] = weights[v][lane][k];
        accumulate(v, column, in + index(0, k));
      }
    }
    SENSORSERVE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      SENSORSERVE_UNROLL
      for (int row = 0; row < Rows; ++row) store(out + (v * Rows + row) * kLanes<T>, sums[v][row]);
    }
  }
};

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
