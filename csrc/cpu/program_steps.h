// A row program's steps, other than the linear one.
#pragma once

#include <cmath>

#include "cpu/program_tile.h"
#include "cpu/vector_math.h"

// Each step is a function of its own, with everything inlined into it.
#define SENSORSERVE_STEP static __attribute__((flatten, noinline)) void

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

template <typename T>
struct Steps {
  using V = Vec<T>;

  // Writes the step's output from the slots at `from`.
  template <typename Formula>
  SENSORSERVE_STEP activate(const Step& step, const Tile<T> tile, int from) {
    tile.write(step, [&](int j, int) {
      return [=](int r) { return Formula::forward(VectorMath<T>{}, load(tile.at(r, from + j))); };
    });
  }

  SENSORSERVE_STEP copy(const Step& step, const Tile<T> tile) {
    tile.write(step, [&](int j, int) {
      return [=, from = step.from + j](int r) { return load(tile.at(r, from)); };
    });
  }

  template <typename Combine>
  SENSORSERVE_STEP combine(const Step& step, const Tile<T> tile, Combine combine) {
    tile.write(step, [&](int j, int) {
      return [=, from = step.from + j, other = step.other + j](int r) {
        return combine(load(tile.at(r, from)), load(tile.at(r, other)));
      };
    });
  }

  SENSORSERVE_STEP encode(const Step& step, const Tile<T> tile) {
    const int repeat = step.repeat();
    if (repeat > 1) spread(step, tile, repeat);
    tile.write(step, [&](int j, int lanes) {
      auto constant = [&](int i) { return constants(step, i * step.width + j, lanes); };
      const V shift = constant(0), scale = constant(1), offset = constant(2);
      const V low = constant(3), high = constant(4);
      return [=, from = (repeat > 1 ? step.to : step.from) + j](int r) {
        return at_most(at_least(fma(load(tile.at(r, from)) + shift, scale, offset), low), high);
      };
    });
  }

  SENSORSERVE_STEP mean(const Step& step, const Tile<T> tile) {
    tile.write(step, [&](int j, int) {
      return [=, from = step.from + j, width = step.width, members = step.members()](int r) {
        V sum = load(tile.at(r, from));
        for (int i = 1; i < members; ++i) sum += load(tile.at(r, from + i * width));
        return sum / T(members);
      };
    });
  }

  // Values are taken relative to the row's first, so that a large common offset costs no digits.
  // Each pass goes over all the rows, whose long chains of instructions can then overlap.
  SENSORSERVE_STEP layer_norm(const Step& step, const Tile<T> tile) {
    const int from = step.from, width = step.width;
    const T share = T(1) / width, eps = static_cast<const T*>(step.constants)[2 * width];
    T first[kTileRows], mean[kTileRows], factor[kTileRows];
    for (int r = 0; r < tile.rows; ++r) {
      first[r] = *tile.at(r, from);
      mean[r] = sum(tile.at(r, from), width, [&](V x) { return x - first[r]; }) * share;
    }
    auto centred = [&](int r, V x) { return x - first[r] - mean[r]; };
    for (int r = 0; r < tile.rows; ++r) {
      factor[r] = sum(tile.at(r, from), width, [&](V x) { return centred(r, x) * centred(r, x); });
    }
    for (int r = 0; r < tile.rows; ++r) factor[r] = 1 / std::sqrt(factor[r] * share + eps);
    tile.write(step, [&](int j, int lanes) {
      const V weight = constants(step, j, lanes), bias = constants(step, width + j, lanes);
      return [&, j, weight, bias](int r) {
        return fma(centred(r, load(tile.at(r, from + j))) * factor[r], weight, bias);
      };
    });
  }

  SENSORSERVE_STEP softmax(const Step& step, const Tile<T> tile) {
    const int from = step.from, to = step.to, width = step.width;
    T each[kTileRows];
    for (int r = 0; r < tile.rows; ++r) {
      each[r] = reduce(
          tile.at(r, from), width, -INFINITY, [](V x) { return x; },
          [](V most, V x) { return at_least(most, x); });
    }
    tile.write(step, [&](int j, int) {
      return [&, j](int r) { return VectorMath<T>::exp(load(tile.at(r, from + j)) - each[r]); };
    });
    for (int r = 0; r < tile.rows; ++r)
      each[r] = 1 / sum(tile.at(r, to), width, [](V x) { return x; });
    tile.write(step, [&](int j, int) {
      return [&, j](int r) { return load(tile.at(r, to + j)) * each[r]; };
    });
  }

 private:
  static V constants(const Step& step, int first, int lanes) {
    return load_lanes(static_cast<const T*>(step.constants) + first, lanes);
  }

  // Writes each input `repeat` times over.
  static void spread(const Step& step, const Tile<T> tile, int repeat) {
    for (int i = 0; i < step.inputs; ++i) {
      Step part = step;
      part.to += i * repeat, part.width = repeat;
      tile.write(part, [&](int, int) {
        return [=, from = step.from + i](int r) { return broadcast(*tile.at(r, from)); };
      });
    }
  }

  template <typename F>
  static T sum(const T* x, int width, F f) {
    return reduce(x, width, 0, f, [](V a, V b) { return a + b; });
  }

  // Combines f(x) along a row, in the order that math/program.h sets for every vector width.
  template <typename F, typename Combine>
  static T reduce(const T* x, int width, T identity, F f, Combine combine) {
    constexpr int kVectors = kPartialSums / kLanes<T>;
    V partial[kVectors];
    SENSORSERVE_UNROLL
    for (V& each : partial) each = broadcast(identity);
    int j = 0;
    for (; j + kPartialSums <= width; j += kPartialSums) {
      SENSORSERVE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        partial[v] = combine(partial[v], f(load(x + j + v * kLanes<T>)));
      }
    }
    SENSORSERVE_UNROLL
    for (int v = 0; v < kVectors; ++v, j += kLanes<T>) {
      if (j >= width) break;
      const auto inside = lane_numbers<T>() < T(width - j);
      partial[v] = inside ? combine(partial[v], f(load(x + j))) : partial[v];
    }
    SENSORSERVE_UNROLL
    for (int half = kVectors / 2; half >= 1; half /= 2) {
      SENSORSERVE_UNROLL
      for (int v = 0; v < half; ++v) partial[v] = combine(partial[v], partial[v + half]);
    }
    return across_lanes<T>(partial[0], combine);
  }
};

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
