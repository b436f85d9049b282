// A plan's matrix product. Outputs lie across the SIMD lanes, and inputs are broadcast.
#pragma once

#include <cmath>

#include "cpu/convert.h"
#include "cpu/multiply.h"
#include "cpu/plan_tile.h"
#include "cpu/transpose.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

// y[r] = max(bias + weight x[r], floor) + addend[r], where x[r] may lie in several parts.
template <typename T>
struct Linear {
  const T *weight, *bias;  // Packed. The bias may be null.
  int inputs;              // Of each panel of the weight.
  int rows;
  T* const* y;
  const Addresses<T>* x;
  const Operand* parts;  // Only their lengths count.
  int part_count = 1;
  T floor = -INFINITY;
  T* const* addend = nullptr;
  int64_t y_stride = 0;  // From each address in y to the next, if that is constant.
  int shift = 0;         // Added to each address in y and addend.

  // What one row takes at once. It needs many independent sums to hide the latency of an FMA.
  static constexpr int kRowVectors = sizeof(T) == 8 ? 2 : kVariant == Variant::avx2 ? 12 : 8;

  // Computes the outputs from n, which starts a panel, up to `end`.
  __attribute__((noinline)) void run(int n, int end) const {
    if constexpr (sizeof(T) == 4) {
      if (rows == 1) {
        n = outputs_from<kRowVectors, 1>(n, end);
        if constexpr (kLanes<T> >= 8) n = outputs_from<kRowVectors == 12 ? 8 : 6, 1>(n, end);
      }
      if constexpr (kWidest < 4) {
        if (rows <= 3) n = outputs_from<4, kVariant == Variant::avx2 ? 3 : 1>(n, end);
      }
    }
    n = outputs_from<kWidest, kTallest>(n, end);
    if constexpr (kWidest > 2) n = outputs_from<2, kTallest>(n, end);
    outputs_from<1, kTallest>(n, end);
  }

  // Computes all the outputs from a layer as nn.Linear stores it, a few panels at a time.
  void run(const Layer& layer, int width, Workspace& workspace) {
    constexpr int kStaged = 4 * kPanel;
    T* const packed = workspace.reserve<T>((kStaged + kPanel) * int64_t{inputs} + kStaged);
    T* const widened = packed + kStaged * inputs;
    for (shift = 0; shift < width; shift += kStaged) {
      const int count = smaller(kStaged, width - shift);
      for (int first = 0; first < count; first += kPanel) {
        const int outputs = smaller(kPanel, count - first);
        const Input lines = layer.weight + int64_t{shift + first} * inputs;
        T* const panel = packed + first * inputs;
        if (outputs % kLanes<T>) std::memset(panel, 0, kPanel * inputs * sizeof(T));
        copy<T>({readable(lines, outputs * inputs, widened), 1, inputs}, inputs, outputs,
                {panel, kPanel});
      }
      weight = packed, bias = readable(layer.bias + shift, count, widened + kPanel * inputs);
      run(0, count);
    }
  }

  // Packs a weight from a vector for each of its inputs. line(k) is that vector's address.
  template <typename Line>
  static void pack_rows(Line line, int inputs, int width, T* packed) {
    for (int k = 0; k < inputs; ++k) {
      const T* const from = line(k);
      for (int n = 0; n < width; n += kLanes<T>) {
        const int lanes = smaller(kLanes<T>, width - n);
        store(packed + packed_index(n, k, inputs), load_lanes(from + n, lanes));
      }
    }
  }

  // The same, from a vector for each of its outputs.
  template <typename Line>
  static void pack_columns(Line line, int inputs, int width, T* packed) {
    for (int n = 0; n < width; n += kLanes<T>) {
      const T* from[kLanes<T>];
      for (int lane = 0; lane < kLanes<T>; ++lane) from[lane] = line(smaller(n + lane, width - 1));
      T* to = packed + packed_index(n, 0, inputs);
      int k = 0;
      for (; k + kPiece<T> <= inputs; k += kPiece<T>) {
        Vec<T> columns[kPiece<T>];
        load_columns<T>([&](int lane) { return from[lane] + k; }, columns);
        SENSORSERVE_UNROLL
        for (const Vec<T> column : columns) store(to, column), to += kPanel;
      }
      for (; k < inputs; ++k, to += kPanel) {
        for (int lane = 0; lane < kLanes<T>; ++lane) to[lane] = from[lane][k];
      }
    }
  }

 private:
  // The shape of the block of sums that stays in registers.
  static constexpr int kWidest = kAccumulators >= 16 && sizeof(T) == 4 ? 4 : 2;
  static constexpr int kTallest = kVariant == Variant::portable || sizeof(T) == 8 ? 4 : 6;
  static constexpr int kFew = kLanes<T> / 4;

  // Computes outputs n and up, Vectors vectors at a time, for as long as the last vector has some.
  template <int Vectors, int Rows>
  SENSORSERVE_INLINE int outputs_from(int n, int end) const {
    constexpr int kBeforeLast = (Vectors - 1) * kLanes<T>;
    for (; n + kBeforeLast < end; n += Vectors * kLanes<T>) {
      const int last_lanes = smaller(kLanes<T>, end - n - kBeforeLast);
      int r = 0;
      if constexpr (Vectors == 1 && kLanes<T> >= 8 && sizeof(T) == 4) {
        if (rows >= kLanes<T> && last_lanes <= kFew && part_count == 1 &&
            parts->length % kPiece<T> == 0) {
          if (last_lanes <= 2) r = few_outputs<2, 2>(n, last_lanes, 0);
          if (r + kLanes<T> <= rows) r = few_outputs<kFew, 1>(n, last_lanes, r);
        }
      }
      if (rows == 1) {
        rows_from<Vectors, 1>(n, last_lanes, 0);
        continue;
      }
      if (r < rows) rows_from<Vectors, Rows>(n, last_lanes, r);
    }
    return n;
  }

  // A narrow last layer would leave most lanes idle, so here the rows from r on lie across those of
  // Groups vectors. Returns the first row that it leaves.
  template <int Outputs, int Groups>
  __attribute__((noinline)) int few_outputs(int n, int count, int r) const {
    const Linear own = *this;  // A local copy cannot alias the stores.
    const int64_t length = parts->length;
    const T* const first_weights = weight + packed_index(n, 0, inputs);
    Vec<T> starts[Outputs];
    SENSORSERVE_UNROLL
    for (int i = 0; i < Outputs; ++i) starts[i] = broadcast(bias && i < count ? bias[n + i] : 0);
    for (; r + Groups * kLanes<T> <= own.rows; r += Groups * kLanes<T>) {
      Vec<T> sums[Groups][Outputs];
      SENSORSERVE_UNROLL
      for (int i = 0; i < Groups * Outputs; ++i)
        sums[i / Outputs][i % Outputs] = starts[i % Outputs];
      const T* weights = first_weights;
      T* const* const in = own.x[0] + r;
      int64_t k = 0;
      do {
        Vec<T> columns[Groups][kPiece<T>];
        SENSORSERVE_UNROLL
        for (int g = 0; g < Groups; ++g) {
          load_columns<T>([&](int lane) { return in[g * kLanes<T> + lane] + k; }, columns[g]);
        }
        SENSORSERVE_UNROLL
        for (int c = 0; c < kPiece<T>; ++c, weights += kPanel) {
          SENSORSERVE_UNROLL
          for (int i = 0; i < Groups * Outputs; ++i) {
            Vec<T>& sum = sums[i % Groups][i / Groups];
            sum = fma(broadcast(weights[i / Groups]), columns[i % Groups][c], sum);
          }
        }
      } while ((k += kPiece<T>) != length);
      SENSORSERVE_UNROLL
      for (int g = 0; g < Groups; ++g) own.write_across(sums[g], n, count, r + g * kLanes<T>);
    }
    return r;
  }

  // Writes `count` outputs from n, each from a vector that has the rows from r across its lanes.
  template <int Outputs>
  SENSORSERVE_INLINE void write_across(Vec<T> (&sums)[Outputs], int n, int count, int r) const {
    SENSORSERVE_UNROLL
    for (int i = 0; i < Outputs; ++i) sums[i] = at_least(sums[i], broadcast(floor));
    if (count <= 2 && y_stride == count && !addend) {  // The rows lie end to end.
      constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
      T* const to = y[r];
      if (count == 1) return store(to, sums[0]);
      store(to, alternate<0>(sums[0], sums[1], lanes));
      return store(to + kLanes<T>, alternate<1>(sums[0], sums[1], lanes));
    }
    alignas(64) T values[Outputs][kLanes<T>];
    SENSORSERVE_UNROLL
    for (int i = 0; i < Outputs; ++i) store(values[i], sums[i]);
    for (int i = 0, j = shift + n; i < count; ++i, ++j) {
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        y[r + lane][j] = addend ? values[i][lane] + addend[r + lane][j] : values[i][lane];
      }
    }
  }

  // The low (Half = 0) or high (Half = 1) halves of a and b, lane by lane in turn.
  template <int Half, int... Lane>
  static SENSORSERVE_INLINE Vec<T> alternate(Vec<T> a, Vec<T> b,
                                             std::integer_sequence<int, Lane...>) {
    return shuffle<(Half * kLanes<T> / 2 + Lane / 2 + Lane % 2 * kLanes<T>)...>(a, b);
  }

  // Takes the rows from r on in blocks of Rows, and the rest in ever smaller blocks.
  template <int Vectors, int Rows>
  __attribute__((noinline)) void rows_from(int n, int last_lanes, int r) const {
    const T* const weights = weight + packed_index(n, 0, inputs);
    Vec<T> starts[Vectors];
    SENSORSERVE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int lanes = v + 1 < Vectors ? kLanes<T> : last_lanes;
      starts[v] = bias ? load_lanes(bias + n + v * kLanes<T>, lanes) : Vec<T>{};
    }
    // Two blocks of four have more sums in flight than one of two.
    for (; r + Rows <= rows && !(Rows == 6 && r + 8 == rows); r += Rows) {
      block<Vectors, Rows>(weights, starts, n, last_lanes, r);
    }
    if constexpr (Rows > 1) {
      constexpr int kNext = Rows > 4 ? 4 : sizeof(T) == 8 ? 1 : (Rows + 1) / 2;
      if (r < rows) rows_from<Vectors, kNext>(n, last_lanes, r);
    }
  }

  template <int Vectors, int Rows>
  SENSORSERVE_INLINE void block(const T* weights, const Vec<T>* starts, int n, int last_lanes,
                                int first_row) const {
    Vec<T> sums[Rows][Vectors];
    SENSORSERVE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      SENSORSERVE_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = starts[v];
    }
    const int64_t panel = int64_t{inputs} * kPanel;
    int part = 0;
    do {
      const T* in[Rows];
      SENSORSERVE_UNROLL
      for (int r = 0; r < Rows; ++r) in[r] = x[part][first_row + r];
      const int64_t length = parts[part].length;
      int64_t k = 0;
      do {
        auto weight_of = [&](int v) {
          return load(weights + v * kLanes<T> / kPanel * panel + v * kLanes<T> % kPanel);
        };
        SENSORSERVE_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Vec<T> input = broadcast(in[r][k]);
          SENSORSERVE_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(weight_of(v), input, sums[r][v]);
        }
        weights += kPanel;
      } while (++k != length);
    } while (++part != part_count);
    const int64_t j = shift + n;
    const Vec<T> lowest = broadcast(floor);
    T* const* const targets = y + first_row;
    T* const* const addends = addend;
    auto each_sum = [&](auto visit) __attribute__((always_inline)) {
      SENSORSERVE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        SENSORSERVE_UNROLL
        for (int v = 0; v < Vectors; ++v) visit(sums[r][v], r, v * kLanes<T>);
      }
    };
    each_sum([&](Vec<T>& sum, int, int) { sum = at_least(sum, lowest); });
    if (__builtin_expect(last_lanes < kLanes<T>, 0)) {
      alignas(64) T values[Rows * Vectors * kLanes<T>];
      each_sum([&](Vec<T> sum, int r, int i) { store(values + r * Vectors * kLanes<T> + i, sum); });
      return write_ragged(values, Vectors, last_lanes, n, first_row, Rows);
    }
    if (addends) {
      each_sum([&](Vec<T>& sum, int r, int i) { sum += load(addends[first_row + r] + j + i); });
    }
    SENSORSERVE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      T* const to = targets[r] + j;
      SENSORSERVE_UNROLL
      for (int v = 0; v < Vectors; ++v) store(to + v * kLanes<T>, sums[r][v]);
    }
  }

  // values: [count, vectors * kLanes]
  __attribute__((noinline)) void write_ragged(const T* values, int vectors, int last_lanes, int n,
                                              int first_row, int count) const {
    const int width = (vectors - 1) * kLanes<T> + last_lanes, first = shift + n;
    for (int r = first_row; r < first_row + count; ++r, values += vectors * kLanes<T>) {
      write_vector(y[r] + first, width, [&](int j, int lanes) {
        const Vec<T> sum = load(values + j);
        return addend ? sum + load_lanes(addend[r] + first + j, lanes) : sum;
      });
    }
  }
};

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
