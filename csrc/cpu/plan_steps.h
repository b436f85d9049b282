// The steps of a plan that take each position by itself, other than the linear one.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/plan_tile.h"
#include "cpu/vector_math.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

// Combines f(j, lanes) along a vector, by the partial sums of math/plan.h.
template <typename T, typename F, typename Combine>
SENSORSERVE_INLINE T along(int length, T identity, F f, Combine combine) {
  constexpr int kVectors = kPartialSums / kLanes<T>;
  Vec<T> partial[kVectors];
  SENSORSERVE_UNROLL
  for (Vec<T>& each : partial) each = broadcast(identity);
  int j = 0;
  for (; j + kPartialSums <= length; j += kPartialSums) {
    SENSORSERVE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      partial[v] = combine(partial[v], f(j + v * kLanes<T>, kLanes<T>));
    }
  }
  SENSORSERVE_UNROLL
  for (int v = 0; v < kVectors; ++v, j += kLanes<T>) {
    if (j >= length) break;
    const Vec<T> more = combine(partial[v], f(j, smaller(kLanes<T>, length - j)));
    partial[v] = lane_numbers<T>() < T(length - j) ? more : partial[v];
  }
  SENSORSERVE_UNROLL
  for (int half = kVectors / 2; half >= 1; half /= 2) {
    SENSORSERVE_UNROLL
    for (int v = 0; v < half; ++v) partial[v] = combine(partial[v], partial[v + half]);
  }
  return across_lanes<T>(partial[0], combine);
}

template <typename T, typename F>
SENSORSERVE_INLINE T sum_along(int length, F f) {
  return along<T>(length, 0, f, [](Vec<T> a, Vec<T> b) { return a + b; });
}

// It passes over NaN.
template <typename T, typename F>
SENSORSERVE_INLINE T largest_along(int length, F f) {
  return along<T>(length, -INFINITY, f, [](Vec<T> a, Vec<T> b) { return at_least(a, b); });
}

// Some positions of a tile's rows. at[i][r] is the address of operand i for item r.
template <typename T>
struct Chunk {
  const Step& step;
  const Operand* operands;
  const Addresses<T>* at;
  int items;
};

template <typename T>
struct Steps {
  using V = Vec<T>;

  SENSORSERVE_STEP copy(const Chunk<T> chunk) {
    const int width = chunk.operands[0].length, length = chunk.operands[1].length;
    for (int r = 0; r < chunk.items; ++r) {
      T *const y = chunk.at[0][r], *const x = chunk.at[1][r];
      if (width == 1) {
        *y = *x;
      } else if (length == 1) {
        write_vector(y, width, [value = broadcast(*x)](int, int) { return value; });
      } else {
        write_vector(y, width, reader(x));
      }
    }
  }

  template <typename Function>
  SENSORSERVE_INTERLEAVED SENSORSERVE_STEP map(T* const* y, const Addresses<T>* arguments,
                                               int items, int width) {
    constexpr int kCount = kArity<Function>;
    // An activation's formula is a long chain, so it takes several vectors at a time.
    constexpr int kPosition = Functions::position<Function>();
    constexpr bool kIsLong = kPosition > Functions::position<Relu>() &&
                             kPosition < Activations::kSize && sizeof(T) == 4 && kLanes<T> >= 8;
    constexpr int kAtOnce = 32 / kLanes<float>;
    for (int r = 0; r < items; ++r) {
      const T* x[kCount];
      SENSORSERVE_UNROLL
      for (int i = 0; i < kCount; ++i) x[i] = arguments[i][r];
      auto value = [&](int j, int lanes) {
        return apply<Function>(VectorMath<T>{}, [&](int i) { return load_lanes(x[i] + j, lanes); });
      };
      T* const to = y[r];
      int j = 0;
      for (; kIsLong && j + kAtOnce * kLanes<T> <= width; j += kAtOnce * kLanes<T>) {
        V results[kAtOnce];
        SENSORSERVE_UNROLL
        for (int v = 0; v < kAtOnce; ++v) results[v] = value(j + v * kLanes<T>, kLanes<T>);
        SENSORSERVE_UNROLL
        for (int v = 0; v < kAtOnce; ++v) store(to + j + v * kLanes<T>, results[v]);
      }
      write_vector(to + j, width - j,
                   [&](int later, int lanes) { return value(j + later, lanes); });
    }
  }

  static void map(int function, T* const* y, const Addresses<T>* arguments, int items, int width) {
    Functions::visit(function, [&](auto f) { map<decltype(f)>(y, arguments, items, width); });
  }

  SENSORSERVE_STEP encode(const Chunk<T> chunk) {
    const int width = chunk.operands[0].length;
    for (int j = 0; j < width; j += kLanes<T>) {
      const int lanes = smaller(kLanes<T>, width - j);
      for (int r = 0; r < chunk.items;) {
        const T* const constants = chunk.at[2][r];
        auto constant = [&](int i) { return load_lanes(constants + i * width + j, lanes); };
        const V shift = constant(0), scale = constant(1), offset = constant(2);
        const V low = constant(3), high = constant(4);
        do {
          const V y = fma(load_lanes(chunk.at[1][r] + j, lanes) + shift, scale, offset);
          store_lanes(chunk.at[0][r] + j, at_most(at_least(y, low), high), lanes);
        } while (++r < chunk.items && chunk.at[2][r] == constants);
      }
    }
  }

  SENSORSERVE_STEP dot(const Chunk<T> chunk) {
    in_turn(chunk, 2, [](V sum, auto x, int i) { return fma(x(i), x(i + 1), sum); });
  }

  SENSORSERVE_STEP sum(const Chunk<T> chunk) {
    in_turn(chunk, 1, [](V sum, auto x, int i) { return sum + x(i); }, chunk.step.size);
  }

  SENSORSERVE_STEP maximum(const Chunk<T> chunk) {
    in_turn(chunk, 1, [](V most, auto x, int i) { return larger(most, x(i)); });
  }

  SENSORSERVE_STEP fold(const Chunk<T> chunk) {
    const int length = chunk.operands[1].length;
    for (int r = 0; r < chunk.items; ++r) {
      const auto x = reader(chunk.at[1][r]);
      *chunk.at[0][r] = Reduction(chunk.step.function) == Reduction::sum
                            ? sum_along<T>(length, x) / T(chunk.step.size)
                            : along<T>(length, -INFINITY, x, [](V a, V b) { return larger(a, b); });
    }
  }

  // Values are taken relative to the vector's first, so that a large common offset costs no digits.
  // Each pass goes over all the items, whose long chains of instructions can then overlap.
  SENSORSERVE_STEP layer_norm(const Chunk<T> chunk, const T* constants) {
    const int width = chunk.operands[0].length;
    const T share = T(1) / width, eps = constants[2 * width];
    T first[kItems], mean[kItems];
    alignas(64) T factor[kItems] = {};
    auto centred = [&](int r, T centre) {
      return [x = reader(chunk.at[1][r]), origin = first[r], centre](int j, int lanes) {
        return x(j, lanes) - origin - centre;
      };
    };
    for (int r = 0; r < chunk.items; ++r) {
      first[r] = *chunk.at[1][r];
      mean[r] = sum_along<T>(width, centred(r, 0)) * share;
    }
    for (int r = 0; r < chunk.items; ++r) {
      const auto x = centred(r, mean[r]);
      factor[r] = sum_along<T>(width, [&](int j, int lanes) { return x(j, lanes) * x(j, lanes); });
    }
    for (int r = 0; r < chunk.items; r += kLanes<T>) {
      store(factor + r, 1 / square_root(load(factor + r) * share + eps));
    }
    const auto weight = reader(constants), bias = reader(constants + width);
    for (int r = 0; r < chunk.items; ++r) {
      write_vector(chunk.at[0][r], width,
                   [&, x = centred(r, mean[r]), scale = factor[r]](int j, int lanes) {
                     return fma(x(j, lanes) * scale, weight(j, lanes), bias(j, lanes));
                   });
    }
  }

  SENSORSERVE_STEP softmax(const Chunk<T> chunk) {
    const int width = chunk.operands[0].length;
    T* const* const y = chunk.at[0];
    T each[kItems];
    for (int r = 0; r < chunk.items; ++r) each[r] = largest_along<T>(width, reader(chunk.at[1][r]));
    for (int r = 0; r < chunk.items; ++r) {
      write_vector(y[r], width, [x = reader(chunk.at[1][r]), most = each[r]](int j, int lanes) {
        return VectorMath<T>::exp(x(j, lanes) - most);
      });
    }
    for (int r = 0; r < chunk.items; ++r) each[r] = 1 / sum_along<T>(width, reader(y[r]));
    for (int r = 0; r < chunk.items; ++r) scale(y[r], width, each[r]);
  }

  SENSORSERVE_STEP gather(const Chunk<T> chunk, const Addresses<T> table, int rows, bool* fault) {
    const int width = chunk.operands[0].length, entries = chunk.operands[2].length / width;
    for (int r = 0; r < chunk.items; ++r) {
      if (const T index = *chunk.at[1][r]; index >= 0 && index < entries) {
        write_vector(chunk.at[0][r], width, reader(table[r % rows] + int(index) * width));
      } else {
        write_vector(chunk.at[0][r], width, [](int, int) { return broadcast<T>(NAN); });
        if (fault) __atomic_store_n(fault, true, __ATOMIC_RELAXED);
      }
    }
  }

  static SENSORSERVE_INLINE auto reader(const T* x) {
    return [x](int j, int lanes) { return load_lanes(x + j, lanes); };
  }

  static SENSORSERVE_INLINE void scale(T* y, int width, T factor) {
    write_vector(y, width, [&](int j, int lanes) { return load_lanes(y + j, lanes) * factor; });
  }

 private:
  static SENSORSERVE_INLINE V larger(V a, V b) {
    return function::Maximum::forward(VectorMath<T>{}, a, b);
  }

  // Starts from operand 1, and takes the others in groups. join(total, x, i) adds the group from i.
  template <typename Join>
  static SENSORSERVE_INLINE void in_turn(const Chunk<T> chunk, int group, Join join,
                                         T divisor = 1) {
    const int width = chunk.operands[0].length, count = chunk.step.operand_count;
    // Computes `vectors` vectors from j, each with this many lanes.
    auto columns = [&](auto vectors, int r, int j, int lanes) {
      constexpr int kVectors = decltype(vectors)::value;
      V totals[kVectors];
      auto x = [&](int v) {
        return [&, v](int i) { return load_lanes(chunk.at[i][r] + j + v * kLanes<T>, lanes); };
      };
      SENSORSERVE_UNROLL
      for (int v = 0; v < kVectors; ++v) totals[v] = x(v)(1);
      for (int i = 2; i < count; i += group) {
        SENSORSERVE_UNROLL
        for (int v = 0; v < kVectors; ++v) totals[v] = join(totals[v], x(v), i);
      }
      T* const y = chunk.at[0][r] + j;
      SENSORSERVE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store_lanes(y + v * kLanes<T>, divisor == 1 ? totals[v] : totals[v] / divisor, lanes);
      }
    };
    constexpr int kWide = sizeof(T) == 4 ? std::min(4, 32 / kLanes<T>) : 1;
    for (int r = 0; r < chunk.items; ++r) {
      int j = 0;
      for (; kWide > 1 && j + kWide * kLanes<T> <= width; j += kWide * kLanes<T>) {
        columns(std::integral_constant<int, kWide>{}, r, j, kLanes<T>);
      }
      for (; j < width; j += kLanes<T>) {
        columns(std::integral_constant<int, 1>{}, r, j, smaller(kLanes<T>, width - j));
      }
    }
  }
};

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
