// A row program's linear step. Outputs lie across the SIMD lanes, and inputs are broadcast.
#pragma once

#include "cpu/convert.h"
#include "cpu/multiply.h"
#include "cpu/program_tile.h"
#include "cpu/transpose.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

template <typename T>
class LinearStep {
 public:
  // `staging` has staging_size() elements. It is null if the weights are packed.
  static void run(const Step& step, const Tile<T>& tile, DType dtype, T* staging) {
    int n = 0;
    // One row alone has too few independent sums to hide the latency of an FMA.
    if constexpr (kWidest < kMostVectors) {
      if (tile.rows == 1) n = outputs_from<kMostVectors, 1>(n, step, tile, dtype, staging);
    }
    n = outputs_from<kWidest, kTallest>(n, step, tile, dtype, staging);
    if constexpr (kWidest > 2) n = outputs_from<2, kTallest>(n, step, tile, dtype, staging);
    outputs_from<1, kTallest>(n, step, tile, dtype, staging);
  }

  static int64_t staging_size(int inputs) { return (kStaged + kPanel) * inputs + kStaged; }

 private:
  // The shape of the block of sums that stays in registers.
  static constexpr int kWidest = kAccumulators >= 16 ? 4 : 2;
  static constexpr int kTallest = kVariant == Variant::portable ? 4 : 6;
  static constexpr int kMostVectors = 4;
  static constexpr int kFew = kLanes<T> / 4;
  static constexpr int kStaged = (kMostVectors * kLanes<T> + kPanel - 1) / kPanel * kPanel;

  // Some of a step's outputs. Their weights start at a panel's start, or lie within one panel.
  struct Columns {
    const T *weight, *bias;
    int64_t inputs;
    int last_lanes;  // How many of the last vector's lanes are outputs.
  };

  // Computes outputs n and up, Vectors vectors at a time, for as long as the last vector has some.
  template <int Vectors, int Rows>
  static int outputs_from(int n, const Step& step, const Tile<T>& tile, DType dtype, T* staging) {
    constexpr int kBeforeLast = (Vectors - 1) * kLanes<T>;
    for (; n + kBeforeLast < step.width; n += Vectors * kLanes<T>) {
      const int count = smaller(Vectors * kLanes<T>, step.width - n);
      Columns columns{nullptr, nullptr, step.inputs, count - kBeforeLast};
      if (staging) {
        stage(step, dtype, n, count, staging, columns);
      } else {
        columns.weight = static_cast<const T*>(step.constants) + step.packed_index(n, 0);
        columns.bias = static_cast<const T*>(step.bias) + n;
      }
      int r = 0;
      if constexpr (Vectors == 1 && kLanes<T> >= 8) {
        for (; count <= kFew && r + kLanes<T> <= tile.rows; r += kLanes<T>) {
          few_outputs(columns, tile.at(r, step.from), tile.at(r, step.to + n), tile.stride);
        }
      }
      rows_from<Vectors, Rows>(columns, tile.at(r, step.from), tile.at(r, step.to + n), tile.stride,
                               tile.rows - r);
    }
    return n;
  }

  // Packs the weights of `count` outputs from number n on.
  static void stage(const Step& step, DType dtype, int n, int count, T* staging, Columns& columns) {
    const int64_t inputs = step.inputs;
    T* const widened = staging + kStaged * inputs;
    for (int first = 0; first < count; first += kPanel) {
      const int outputs = smaller(kPanel, count - first);
      const Input rows = Input{step.constants, dtype} + (n + first) * inputs;
      T* const panel = staging + first * inputs;
      if (outputs % kLanes<T>) std::memset(panel, 0, kPanel * inputs * sizeof(T));
      copy<T>({readable(rows, outputs * inputs, widened), 1, inputs}, inputs, outputs,
              {panel, kPanel});
    }
    columns.weight = staging;
    columns.bias = readable(Input{step.bias, dtype} + n, count, widened + kPanel * inputs);
  }

  // A narrow last layer would leave most lanes idle, so here one vector of rows lies across them.
  static __attribute__((noinline)) void few_outputs(const Columns& columns, const T* in, T* out,
                                                    int64_t stride) {
    Vec<T> sums[kFew];
    SENSORSERVE_UNROLL
    for (int n = 0; n < kFew; ++n)
      sums[n] = broadcast(columns.bias[n < columns.last_lanes ? n : 0]);
    for (int64_t k = 0; k < columns.inputs; k += kPiece<T>) {
      Vec<T> inputs[kPiece<T>];
      load_columns<T>([&](int lane) { return in + lane * stride + k; }, inputs);
      SENSORSERVE_UNROLL
      for (int i = 0; i < kPiece<T>; ++i) {
        if (k + i == columns.inputs) break;
        const T* weights = columns.weight + (k + i) * kPanel;
        SENSORSERVE_UNROLL
        for (int n = 0; n < kFew; ++n) sums[n] = fma(broadcast(weights[n]), inputs[i], sums[n]);
      }
    }
    SENSORSERVE_UNROLL
    for (int n = 0; n < kFew; ++n) {
      if (n == columns.last_lanes) break;
      alignas(64) T values[kLanes<T>];
      store(values, sums[n]);
      SENSORSERVE_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) out[lane * stride + n] = values[lane];
    }
  }

  // Takes the rows in blocks of Rows, and the rest in ever smaller blocks.
  template <int Vectors, int Rows>
  static __attribute__((noinline)) void rows_from(const Columns& given, const T* in, T* out,
                                                  int64_t stride, int rows) {
    const Columns columns = given;  // A local copy cannot alias the stores.
    for (; rows >= Rows; rows -= Rows, in += Rows * stride, out += Rows * stride) {
      block<Vectors, Rows>(columns, in, out, stride);
    }
    if constexpr (Rows > 1) {
      if (rows > 0) rows_from<Vectors, (Rows > 4 ? 4 : Rows / 2)>(given, in, out, stride, rows);
    }
  }

  template <int Vectors, int Rows>
  static SENSORSERVE_INLINE void block(const Columns& columns, const T* in, T* out,
                                       int64_t stride) {
    auto lanes = [&](int v) { return v + 1 < Vectors ? kLanes<T> : columns.last_lanes; };
    Vec<T> sums[Rows][Vectors];
    SENSORSERVE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec<T> bias = load_lanes(columns.bias + v * kLanes<T>, lanes(v));
      SENSORSERVE_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = bias;
    }
    const T* weight = columns.weight;
    const T* const end = in + columns.inputs;
    const int64_t panel = columns.inputs * kPanel;
    do {
      Vec<T> weights[Vectors];
      SENSORSERVE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        weights[v] = load(weight + v * kLanes<T> / kPanel * panel + v * kLanes<T> % kPanel);
      }
      SENSORSERVE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec<T> input = broadcast(in[r * stride]);
        SENSORSERVE_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(weights[v], input, sums[r][v]);
      }
      weight += kPanel;
    } while (++in != end);
    SENSORSERVE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      SENSORSERVE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        store_lanes(out + r * stride + v * kLanes<T>, sums[r][v], lanes(v));
      }
    }
  }
};

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
