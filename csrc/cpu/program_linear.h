// A row program's linear step. Outputs lie across the SIMD lanes, and inputs are broadcast.
#pragma once

#include <cmath>

#include "cpu/convert.h"
#include "cpu/multiply.h"
#include "cpu/program_tile.h"
#include "cpu/transpose.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

template <typename T>
class LinearStep {
 public:
  struct Operands {
    Lines<const T> in;
    Lines<T> out;
    int rows;
    bool in_slots;  // Then `in` may be read a little past its end.
    DType dtype;    // Of weights that are not packed.
    T* staging;     // For those, staging_size() elements. Else null.
  };

  // ReLU is one instruction, so it is applied here. Any other activation is left to the caller.
  static bool applies(int activation) {
    return activation == kNoActivation || activation == Activations::position<Relu>();
  }

  static void run(const Step& step, const Operands& operands) {
    int n = 0;
    // One row alone has too few independent sums to hide the latency of an FMA.
    if constexpr (kWidest < kMostVectors) {
      if (operands.rows == 1) n = outputs_from<kMostVectors, 1>(n, step, operands);
    }
    n = outputs_from<kWidest, kTallest>(n, step, operands);
    if constexpr (kWidest > 2) n = outputs_from<2, kTallest>(n, step, operands);
    outputs_from<1, kTallest>(n, step, operands);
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
    T floor;         // 0 for ReLU, and otherwise minus infinity.
  };

  // Computes outputs n and up, Vectors vectors at a time, for as long as the last vector has some.
  template <int Vectors, int Rows>
  static int outputs_from(int n, const Step& step, const Operands& operands) {
    constexpr int kBeforeLast = (Vectors - 1) * kLanes<T>;
    const T floor = step.activation == Activations::position<Relu>() ? 0 : -INFINITY;
    for (; n + kBeforeLast < step.width; n += Vectors * kLanes<T>) {
      const int count = smaller(Vectors * kLanes<T>, step.width - n);
      Columns columns{nullptr, nullptr, step.inputs, count - kBeforeLast, floor};
      if (operands.staging) {
        stage(step, operands.dtype, n, count, operands.staging, columns);
      } else {
        columns.weight = static_cast<const T*>(step.constants) + step.packed_index(n, 0);
        columns.bias = static_cast<const T*>(step.bias) + n;
      }
      Lines<const T> in = operands.in;
      Lines<T> out{operands.out.data + n, operands.out.stride};
      int rows = operands.rows;
      if constexpr (Vectors == 1 && kLanes<T> >= 8) {
        for (; count <= kFew && operands.in_slots && rows >= kLanes<T>; rows -= kLanes<T>) {
          count <= 2 ? few_outputs<2>(columns, in, out) : few_outputs<kFew>(columns, in, out);
          in.data += kLanes<T> * in.stride, out.data += kLanes<T> * out.stride;
        }
      }
      rows_from<Vectors, Rows>(columns, in, out, rows);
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
  template <int Outputs>
  static __attribute__((noinline)) void few_outputs(const Columns columns, Lines<const T> in,
                                                    Lines<T> out) {
    Vec<T> sums[Outputs];
    SENSORSERVE_UNROLL
    for (int n = 0; n < Outputs; ++n)
      sums[n] = broadcast(columns.bias[n < columns.last_lanes ? n : 0]);
    for (int64_t k = 0; k < columns.inputs; k += kPiece<T>) {
      Vec<T> inputs[kPiece<T>];
      load_columns<T>([&](int lane) { return in.data + lane * in.stride + k; }, inputs);
      SENSORSERVE_UNROLL
      for (int i = 0; i < kPiece<T>; ++i) {
        if (k + i == columns.inputs) break;
        const T* weights = columns.weight + (k + i) * kPanel;
        SENSORSERVE_UNROLL
        for (int n = 0; n < Outputs; ++n) sums[n] = fma(broadcast(weights[n]), inputs[i], sums[n]);
      }
    }
    SENSORSERVE_UNROLL
    for (Vec<T>& sum : sums) sum = at_least(sum, broadcast(columns.floor));
    if (out.stride == columns.last_lanes && out.stride <= 2) {  // The rows lie end to end.
      if (out.stride == 1) return store(out.data, sums[0]);
      constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
      store(out.data, alternate<0>(sums[0], sums[1], lanes));
      return store(out.data + kLanes<T>, alternate<1>(sums[0], sums[1], lanes));
    }
    alignas(64) T values[Outputs][kLanes<T>];
    std::memcpy(values, sums, sizeof values);
    for (int n = 0; n < columns.last_lanes; ++n) {
      SENSORSERVE_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane)
        out.data[lane * out.stride + n] = values[n][lane];
    }
  }

  // The low (Half = 0) or high (Half = 1) halves of a and b, lane by lane in turn.
  template <int Half, int... Lane>
  static SENSORSERVE_INLINE Vec<T> alternate(Vec<T> a, Vec<T> b,
                                             std::integer_sequence<int, Lane...>) {
    return shuffle<(Half * kLanes<T> / 2 + Lane / 2 + Lane % 2 * kLanes<T>)...>(a, b);
  }

  // Takes the rows in blocks of Rows, and the rest in ever smaller blocks.
  template <int Vectors, int Rows>
  static __attribute__((noinline)) void rows_from(const Columns& given, Lines<const T> in,
                                                  Lines<T> out, int rows) {
    const Columns columns = given;  // A local copy cannot alias the stores.
    for (; rows >= Rows; rows -= Rows) {
      block<Vectors, Rows>(columns, in.data, in.stride, out);
      in.data += Rows * in.stride, out.data += Rows * out.stride;
    }
    if constexpr (Rows > 1) {
      if (rows > 0) rows_from<Vectors, (Rows > 4 ? 4 : Rows / 2)>(given, in, out, rows);
    }
  }

  template <int Vectors, int Rows>
  static SENSORSERVE_INLINE void block(const Columns& columns, const T* in, int64_t stride,
                                       Lines<T> out) {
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
        store_lanes(out.data + r * out.stride + v * kLanes<T>,
                    at_least(sums[r][v], broadcast(columns.floor)), lanes(v));
      }
    }
  }
};

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
