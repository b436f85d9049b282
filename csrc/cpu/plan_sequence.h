// The steps of a plan that combine a window's positions: products, attention and scans.
#pragma once

#include "cpu/plan_linear.h"
#include "cpu/plan_steps.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

template <typename T>
struct SequenceSteps {
  using V = Vec<T>;

  static void product(const Step& step, const Tile<T>& tile, Workspace& workspace) {
    const Operand* const operands = tile.plan.operands(step);
    const Operand &y = operands[0], &a = operands[1], &b = operands[2];
    T* const packed = workspace.reserve<T>(packed_size(y.length, a.length));
    Addresses<T> targets, sources;
    for (int row = 0; row < tile.rows; ++row) {
      pack(Lines{tile, b, row, 0}, step.function, a.length, y.length, packed);
      for (int first = 0; first < y.count; first += kItems) {
        const int count = smaller(kItems, y.count - first);
        Lines{tile, y, row, 0}.list(first, count, targets);
        Lines{tile, a, row, 0}.list(first, count, sources);
        Linear<T>{packed, nullptr, a.length, count, targets, &sources, &a}.run(0, y.length);
      }
    }
  }

  // One head at a time, with the keys across the lanes. Only one block of queries has scores.
  static void attention(const Step& step, const Tile<T>& tile, Workspace& workspace) {
    const Operand* const operands = tile.plan.operands(step);
    const Operand &y = operands[0], &q = operands[1], &k = operands[3], &v = operands[4];
    const Operand& mask = operands[6];
    const int heads = step.size, keys = k.count, line = padded(keys) | kPanel;
    const int block = keys <= 128 ? kUsualItems : 12;
    const Operand depth{q.length / heads};
    const int width = y.length / heads;
    const int64_t k_size = packed_size(keys, depth.length), v_size = packed_size(width, keys);
    T* const packed_k = workspace.reserve<T>(k_size + v_size + int64_t{block} * line);
    T* const packed_v = packed_k + k_size;
    Addresses<T> scores, targets, queries, masks;
    for (int i = 0; i < block; ++i) scores[i] = packed_v + v_size + int64_t{i} * line;
    for (int item = 0; item < tile.rows * heads; ++item) {
      const int row = item / heads, head = item % heads;
      pack(Lines{tile, k, row, head * depth.length}, true, depth.length, keys, packed_k);
      pack(Lines{tile, v, row, head * width}, false, keys, width, packed_v);
      for (int first = 0; first < y.count; first += block) {
        const int count = smaller(block, y.count - first);
        const int32_t* const visible = tile.plan.code + operands[5].first + first;
        const Operand seen{*std::max_element(visible, visible + count)};
        Lines{tile, y, row, head * width}.list(first, count, targets);
        Lines{tile, q, row, head * depth.length}.list(first, count, queries);
        if (mask.count) {
          Lines{tile, mask, row, mask.length > keys ? head * keys : 0}.list(first, count, masks);
        }
        Linear<T>{packed_k, nullptr, depth.length, count, scores, &queries, &depth}.run(
            0, round_to_lanes(seen.length));
        T factors[kItems];
        weigh(scores, mask.count ? masks : nullptr, visible, count, seen.length,
              *tile.at(operands[2], 0, row), factors);
        Linear<T>{packed_v, nullptr, keys, count, targets, &scores, &seen}.run(0, width);
        for (int i = 0; i < count; ++i) Steps<T>::scale(targets[i], width, factors[i]);
      }
    }
  }

  // All the tile's rows go through each time step together, so that they share each weight.
  static void scan(const Step& step, const Tile<T>& tile, Workspace& workspace) {
    const Operand* const operands = tile.plan.operands(step);
    const Operand &y = operands[0], &x = operands[2], &start = operands[3], hidden{step.size};
    const int width = step.size, gates = x.length, room = padded(width);
    const int64_t line = (2 * room + padded(gates) + kPanel) | kPanel;
    T* const memory = workspace.reserve<T>(tile.rows * line);
    Addresses<T> states, sums;  // A state is h, and what the cell keeps at `room`.
    for (int r = 0; r < tile.rows; ++r) {
      states[r] = memory + r * line, sums[r] = states[r] + 2 * room;
      std::memset(states[r], 0, line * sizeof(T));
      if (!start.count) continue;
      const T* const given = tile.at(start, 0, r);
      std::memcpy(states[r], given, width * sizeof(T));
      std::memcpy(states[r] + room, given + start.length - width, width * sizeof(T));
    }
    const T* const weight = tile.at(operands[1], 0);
    const T* const bias = weight + int64_t{padded(gates)} * width;
    const Linear<T> linear{weight, bias, width, tile.rows, sums, &states, &hidden};
    constexpr int kGroup = Linear<T>::kRowVectors * kLanes<float>;
    const int groups = ceil_div(gates, kGroup);
    for (int t = 0, position = y.count - x.count; t < x.count; ++t, ++position) {
      // Every other time step starts with the weights that the last one left in the cache.
      for (int i = 0; i < groups; ++i) {
        const int n = (t % 2 ? groups - 1 - i : i) * kGroup;
        linear.run(n, smaller(n + kGroup, round_to_lanes(gates)));
      }
      const auto inputs = tile.place(x, t);
      Cells::visit(step.function, [&](auto cell) {
        advance<decltype(cell)>(inputs.first, inputs.stride, memory, line, tile.rows, width);
      });
      if (position < 0) continue;
      const auto target = tile.place(y, position);
      for (int r = 0; r < tile.rows; ++r) {
        T* const to = target.first + r * target.stride;
        write_vector(to, width, Steps<T>::reader(states[r]));
        if (y.length > width) write_vector(to + width, width, Steps<T>::reader(states[r] + room));
      }
    }
  }

 private:
  // An operand's vectors in one row, from `offset` on.
  struct Lines {
    const Tile<T>& tile;
    const Operand& operand;
    int row, offset;

    T* operator()(int i) const { return tile.at(operand, i, row) + offset; }

    __attribute__((noinline)) void list(int first, int count, T** to) const {
      for (int i = 0; i < count; ++i) to[i] = (*this)(first + i);
    }
  };

  static int round_to_lanes(int count) { return ceil_div(count, kLanes<T>) * kLanes<T>; }

  SENSORSERVE_STEP pack(const Lines lines, bool are_columns, int inputs, int width, T* packed) {
    are_columns ? Linear<T>::pack_columns(lines, inputs, width, packed)
                : Linear<T>::pack_rows(lines, inputs, width, packed);
  }

  // Turns scores into weights, up to a factor for each query. A key that it cannot see gets 0.
  SENSORSERVE_STEP weigh(T* const* scores, T* const* masks, const int32_t* visible, int count,
                         int seen, T scale, T* factors) {
    for (int i = 0; i < count; ++i) {
      T* const line = scores[i];
      const T most = largest_along<T>(visible[i], [&](int j, int lanes) {
        V score = load(line + j) * scale;
        if (masks) score += load_lanes(masks[i] + j, lanes);
        return store(line + j, score), score;
      });
      factors[i] = most == -INFINITY ? 0 : most;  // A query that sees nothing gets zeros.
    }
    for (int i = 0; i < count; ++i) {
      T* const line = scores[i];
      const T most = factors[i];
      factors[i] = sum_along<T>(visible[i], [&](int j, int lanes) {
        V weight = VectorMath<T>::exp_of_negative(load(line + j) - most);
        if (lanes < kLanes<T>) weight = lane_numbers<T>() < T(lanes) ? weight : V{};
        return store(line + j, weight), weight;
      });
      for (int j = round_to_lanes(visible[i]); j < seen; j += kLanes<T>) store(line + j, V{});
    }
    for (int i = 0; i < count; ++i) factors[i] = factors[i] == 0 ? 0 : 1 / factors[i];
  }

  // Each of `memory`'s lines has a state, and then its sums.
  template <typename Cell>
  SENSORSERVE_INTERLEAVED SENSORSERVE_STEP advance(const T* x, int64_t x_stride, T* memory,
                                                   int64_t line, int rows, int width) {
    const int room = padded(width);
    // A cell's formula is a long chain, so it takes several vectors at a time.
    auto update = [&](auto vectors, int j, int lanes) {
      constexpr int kVectors = decltype(vectors)::value;
      V h[kVectors], kept[kVectors];
      SENSORSERVE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int first = j + v * kLanes<T>;
        V from_x[Cell::kGates], from_h[Cell::kGates];
        SENSORSERVE_UNROLL
        for (int g = 0; g < Cell::kGates; ++g) {
          from_x[g] = load_lanes(x + g * width + first, lanes);
          from_h[g] = load(memory + 2 * room + g * width + first);
        }
        kept[v] = load(memory + room + first);
        h[v] = Cell::next(VectorMath<T>{}, from_x, from_h, kept[v]);
      }
      SENSORSERVE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(memory + j + v * kLanes<T>, h[v]);
        store(memory + room + j + v * kLanes<T>, kept[v]);
      }
    };
    constexpr int kAtOnce = sizeof(T) == 4 && kLanes<T> >= 8 && Cell::kGates > 1 ? 2 : 1;
    for (int r = 0; r < rows; ++r, x += x_stride, memory += line) {
      int j = 0;
      for (; kAtOnce > 1 && j + kAtOnce * kLanes<T> <= width; j += kAtOnce * kLanes<T>) {
        update(std::integral_constant<int, kAtOnce>{}, j, kLanes<T>);
      }
      for (; j < width; j += kLanes<T>) {
        update(std::integral_constant<int, 1>{}, j, smaller(kLanes<T>, width - j));
      }
    }
  }
};

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
