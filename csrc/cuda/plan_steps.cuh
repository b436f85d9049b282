// The steps of a plan that take each position by itself, other than the linear one.
#pragma once

#include "cuda/plan_tile.cuh"

namespace sensorserve::cuda {

// The eight threads that reduce one vector. Each has two of the partial sums of math/plan.h.
struct Team {
  static constexpr int kSize = kPartialSums / 2;
  int lane, length;

  // Calls visit(item, lane, is_real). Whole warps take part in the shuffles, so some teams get the
  // last item again, and must then leave its values alone.
  template <typename T, typename Visit>
  static SENSORSERVE_INLINE void each(const Tile<T>& tile, int positions, Visit visit) {
    const int items = positions << tile.layout.log_rows, thread = threadIdx.x;
#pragma unroll 1
    for (int i = thread / kSize; i < whole_quads(items); i += tile.layout.threads / kSize) {
      visit(tile.item(i < items ? i : items - 1), thread % kSize, i < items);
    }
  }

  // Combines f(j) along the vector. Every lane gets the result, and lane 0 in the CPU's order.
  template <typename T, typename Combine, typename F>
  SENSORSERVE_INLINE T along(T identity, Combine combine, F f) const {
    T low = identity, high = identity;
#pragma unroll 1
    for (int j = lane; j < length; j += kPartialSums) {
      low = combine(low, f(j));
      if (j + kSize < length) high = combine(high, f(j + kSize));
    }
    return across_lanes(combine(low, high), 1, kSize, combine);
  }
};

template <typename T>
struct Steps {
  using Math = DeviceMath<T>;

  // y = the function of a and the operands from `others` on. Each thread takes a few values at
  // once, which hides the formula's latency.
  static SENSORSERVE_INLINE void map(int function, const Operand& y, const Operand& a,
                                     const Operand* others, const Tile<T>& tile) {
    constexpr int kAtOnce = sizeof(T) == 4 ? 4 : 1;
    const int width = y.length, count = arity(function);
    tile.each_vector(y.count, width, [&](Item item, Share share) {
      T* const to = tile.at(y, item);
      const T* from[3] = {tile.at(a, item)};
#pragma unroll
      for (int i = 1; i < 3; ++i) from[i] = i < count ? tile.at(others[i - 1], item) : nullptr;
#pragma unroll 1
      for (int first = share.first; first < width; first += kAtOnce * share.stride) {
        T x[kAtOnce][3];
#pragma unroll
        for (int v = 0, j = first; v < kAtOnce; ++v, j += share.stride) {
#pragma unroll
          for (int i = 0; i < 3; ++i) x[v][i] = i < count && j < width ? from[i][j] : T(1);
        }
        Functions::visit(function, [&](auto formula) {
#pragma unroll
          for (int v = 0; v < kAtOnce; ++v) {
            x[v][0] = apply<decltype(formula)>(Math{}, [&](int i) { return x[v][i]; });
          }
        });
#pragma unroll
        for (int v = 0, j = first; v < kAtOnce; ++v, j += share.stride) {
          if (j < width) to[j] = x[v][0];
        }
      }
    });
  }

  // Runs a copy, encode, dot, reduce or gather.
  static SENSORSERVE_INLINE void by_values(const Step step, const Operand* operands,
                                           const Tile<T>& tile) {
    const int width = operands[0].length;
    tile.each_vector(operands[0].count, width, [&](Item item, Share share) {
      T* const y = tile.at(operands[0], item);
      const T* const x = tile.at(operands[1], item);
      auto write = [&](auto value) {
#pragma unroll 1
        for (int j = share.first; j < width; j += share.stride) y[j] = value(j);
      };
      if (step.kind == StepKind::copy && operands[1].length == 1) {
        write([value = *x](int) { return value; });
      } else if (step.kind == StepKind::copy) {
        write([&](int j) { return x[j]; });
      } else if (step.kind == StepKind::encode) {
        const T* const constants = tile.at(operands[2], item);
        write([&](int j) {
          auto constant = [&](int i) { return constants[i * width + j]; };
          const T scaled = Math::fma(x[j] + constant(0), constant(1), constant(2));
          return Math::at_most(Math::at_least(scaled, constant(3)), constant(4));
        });
      } else if (step.kind == StepKind::gather) {
        const T *const table = tile.at(operands[2], {0, item.row}), index = *x;
        const bool inside = index >= 0 && index < T(operands[2].length / width);
        write([&](int j) { return inside ? table[int(index) * width + j] : T(NAN); });
      } else {
        write([&](int j) {
          return in_turn(step, x[j], [&](int i) { return tile.at(operands[i], item)[j]; });
        });
      }
    });
  }

  // Runs a fold, layer norm or softmax.
  static SENSORSERVE_INLINE void by_teams(const Step step, const Operand* operands,
                                          const Tile<T>& tile) {
    Team::each(tile, operands[0].count, [&](Item item, int lane, bool is_real) {
      const Team team{lane, is_real ? operands[1].length : 0};
      const T* const x = tile.at(operands[1], item);
      T* const y = tile.at(operands[0], item);
      if (step.kind == StepKind::layer_norm) {
        layer_norm(team, x, tile.at(operands[2]), y);
      } else if (step.kind == StepKind::softmax) {
        softmax(team, x, y);
      } else {
        auto value = [&](int j) { return x[j]; };
        const T total = Reduction(step.function) == Reduction::sum
                            ? team.along(T(0), Plus{}, value) / T(step.size)
                            : team.along(T(-INFINITY), Maximum{}, value);
        if (is_real && lane == 0) *y = total;
      }
    });
  }

 private:
  // Unlike Larger, it keeps any NaN.
  struct Maximum {
    SENSORSERVE_INLINE T operator()(T a, T b) const {
      return function::Maximum::forward(Math{}, a, b);
    }
  };

  // One value of a dot or a reduce. x(i) is that of operand i.
  template <typename X>
  static SENSORSERVE_INLINE T in_turn(const Step& step, T total, X x) {
    if (step.kind == StepKind::dot) {
#pragma unroll 1
      for (int i = 2; i < step.operand_count; i += 2) total = Math::fma(x(i), x(i + 1), total);
      return total;
    }
    const bool is_sum = Reduction(step.function) == Reduction::sum;
#pragma unroll 2
    for (int i = 2; i < step.operand_count; ++i) {
      const T next = x(i);
      total = is_sum ? total + next : Maximum{}(total, next);
    }
    return is_sum ? total / T(step.size) : total;
  }

  // Values are taken relative to the vector's first, so that a large common offset costs no digits.
  static SENSORSERVE_INLINE void layer_norm(Team team, const T* x, const T* constants, T* y) {
    const int width = team.length;
    const T first = *x, share = T(1) / width;
    const T mean = team.along(T(0), Plus{}, [&](int j) { return x[j] - first; }) * share;
    auto centred = [&](int j) { return x[j] - first - mean; };
    const T squares = team.along(T(0), Plus{}, [&](int j) { return centred(j) * centred(j); });
    const T factor = 1 / Math::sqrt(squares * share + constants[2 * width]);
#pragma unroll 1
    for (int j = team.lane; j < width; j += Team::kSize) {
      y[j] = Math::fma(centred(j) * factor, constants[j], constants[width + j]);
    }
  }

  static SENSORSERVE_INLINE void softmax(Team team, const T* x, T* y) {
    const T most = team.along(T(-INFINITY), Larger{}, [&](int j) { return x[j]; });
    const T total = team.along(T(0), Plus{}, [&](int j) { return y[j] = Math::exp(x[j] - most); });
    const T factor = 1 / total;
#pragma unroll 1
    for (int j = team.lane; j < team.length; j += Team::kSize) y[j] *= factor;
  }
};

}  // namespace sensorserve::cuda
