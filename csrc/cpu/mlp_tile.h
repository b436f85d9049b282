// The batch kernel: rows lie across the SIMD lanes, and weights are broadcast.
//
// No lane is wasted on a narrow layer, and the weights are read as PyTorch stores them. A buffer
// holds [width][Vectors] vectors: one feature of all the tile's rows, then the next.
#pragma once

#include "cpu/convert.h"
#include "cpu/transpose.h"
#include "math/mlp.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

#if defined(__aarch64__)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = kVariant == Variant::avx2 ? 3 : 2;
#endif

template <typename T, int Vectors>
struct TileKernel {
  static constexpr int kRows = Vectors * kLanes<T>;

  static int buffer_vectors(int width) { return width * Vectors; }

  // x: [rows, width]. Lanes past the last row repeat it.
  static void read(const T* x, int rows, int width, T* buffer) {
    for (int first = 0; first < kRows; first += kLanes<T>) {
      T* to = buffer + first;
      int k = 0;
      if (first + kLanes<T> <= rows) {
        for (; k + kPiece<T> <= width; k += kPiece<T>) {
          Vec<T> columns[kPiece<T>];
          load_columns<T>([&](int lane) { return x + (first + lane) * width + k; }, columns);
          SENSORSERVE_UNROLL
          for (int c = 0; c < kPiece<T>; ++c) store(to + (k + c) * kRows, columns[c]);
        }
      }
      for (; k < width; ++k) {
        SENSORSERVE_UNROLL
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          const int row = first + lane < rows ? first + lane : rows - 1;
          to[k * kRows + lane] = x[row * width + k];
        }
      }
    }
  }

  // y: [rows, width].
  static void write(const T* buffer, int rows, int width, T* y) {
    int k = 0;
    if (rows == kRows) {
      for (; k + kPiece<T> <= width; k += kPiece<T>) {
        for (int first = 0; first < kRows; first += kLanes<T>) {
          Vec<T> columns[kPiece<T>];
          SENSORSERVE_UNROLL
          for (int c = 0; c < kPiece<T>; ++c) columns[c] = load(buffer + (k + c) * kRows + first);
          store_columns<T>([&](int lane) { return y + (first + lane) * width + k; }, columns);
        }
      }
    }
    for (; k < width; ++k) {
      SENSORSERVE_UNROLL
      for (int row = 0; row < rows; ++row) y[row * width + k] = buffer[k * kRows + row];
    }
  }

  static void linear(const Layer& layer, const T* in, T* out) {
    // More than eight weight rows at a time would run out of address registers.
    constexpr int kWidest = kAccumulators / Vectors < 8 ? kAccumulators / Vectors : 8;
    outputs_from<kWidest>(0, layer, in, out);
  }

 private:
  // Computes outputs n and up in blocks of Outputs, and the rest in ever smaller blocks.
  template <int Outputs>
  static SENSORSERVE_INLINE void outputs_from(int n, const Layer& layer, const T* in, T* out) {
    for (; n + Outputs <= layer.outputs; n += Outputs) {
      block<Outputs>(native<T>(layer.weight) + n * layer.inputs, native<T>(layer.bias) + n,
                     layer.inputs, in, out + n * kRows);
    }
    if constexpr (Outputs > 1) outputs_from<(Outputs + 1) / 2>(n, layer, in, out);
  }

  // weight: [Outputs, inputs], bias: [Outputs]. The sums stay in registers.
  template <int Outputs>
  static SENSORSERVE_INLINE void block(const T* weight, const T* bias, int64_t inputs, const T* in,
                                       T* out) {
    Vec<T> sums[Outputs][Vectors];
    SENSORSERVE_UNROLL
    for (int n = 0; n < Outputs; ++n) {
      SENSORSERVE_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[n][v] = broadcast(bias[n]);
    }
    auto accumulate = [&](int64_t k) __attribute__((always_inline)) {
      Vec<T> feature[Vectors];
      SENSORSERVE_UNROLL
      for (int v = 0; v < Vectors; ++v) feature[v] = load(in + k * kRows + v * kLanes<T>);
      SENSORSERVE_UNROLL
      for (int n = 0; n < Outputs; ++n) {
        const Vec<T> w = broadcast(weight[n * inputs + k]);
        SENSORSERVE_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[n][v] = fma(w, feature[v], sums[n][v]);
      }
    };
    int64_t k = 0;
    for (; k + 4 <= inputs; k += 4) {
      SENSORSERVE_UNROLL
      for (int i = 0; i < 4; ++i) accumulate(k + i);
    }
    for (; k < inputs; ++k) accumulate(k);
    SENSORSERVE_UNROLL
    for (int n = 0; n < Outputs; ++n) {
      SENSORSERVE_UNROLL
      for (int v = 0; v < Vectors; ++v) store(out + n * kRows + v * kLanes<T>, sums[n][v]);
    }
  }
};

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
