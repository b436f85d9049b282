// The steps of a plan that combine a window's positions: products, attention and scans.
#pragma once

#include "cuda/plan_linear.cuh"
#include "cuda/plan_steps.cuh"

namespace sensorserve::cuda {

// These first copy their matrices into each row's spare values. There the vectors are evenly spaced
// and aligned, and neighbouring threads read neighbouring quads.
template <typename T>
struct MatrixSteps {
  using Math = DeviceMath<T>;
  using Quad = Pack<T, kQuad>;

  static SENSORSERVE_INLINE void product(const Step step, const Operand* operands,
                                         const Tile<T>& tile) {
    const int width = operands[0].length, depth = operands[1].length, line = matrix_line(width);
    step.function ? copy_as_columns(operands[2], tile)
                  : copy_as_rows(operands[2], 1, 0, line, tile);
    __syncthreads();  // The matrix is complete.
    each_quad(operands[0].count, width, tile, [&](Item item, int j) {
      const Quad sums = chains(tile.at(operands[1], item), depth, tile.spare(item.row) + j, line);
      write(sums, 1, tile.at(operands[0], item) + j, width - j);
    });
  }

  // The spare values hold the keys as columns, the values as rows, and a few lines of scores. Each
  // of those is for one head of one query, and has the factor of its weights after the last key.
  static SENSORSERVE_INLINE void attention(const Step step, const Operand* operands,
                                           const Tile<T>& tile) {
    const int heads = step.size, keys = operands[3].count, queries = operands[0].count * heads;
    const int depth = operands[1].length / heads, width = operands[0].length / heads;
    const int key_line = matrix_line(keys), value_line = heads * whole_quads(width);
    const int values = heads * depth * key_line, block = score_lines(queries, keys);
    copy_as_columns(operands[3], tile);
    copy_as_rows(operands[4], heads, values, value_line, tile);
#pragma unroll 1
    for (int first = 0; first < queries; first += block) {
      const int count = queries - first < block ? queries - first : block;
      auto query_of = [&](Item item) {
        const unsigned number = first + item.position;
        const int position = number / heads, line = item.position * matrix_line(keys + 1);
        return Query{{position, item.row},
                     int(number % heads),
                     tile.plan.code[operands[5].first + position],
                     tile.spare(item.row) + (values + keys * value_line + line)};
      };
      __syncthreads();  // The matrices are complete, and the last scores have been used.
      each_quad(count, keys, tile, [&](Item item, int j) {
        const Query query = query_of(item);
        if (j >= query.visible) return;
        const T* const q = tile.at(operands[1], query.item) + query.head * depth;
        const T* const columns = tile.spare(item.row) + (query.head * depth * key_line + j);
        store_pack(query.scores + j, chains(q, depth, columns, key_line));
      });
      __syncthreads();  // The scores are complete.
      Team::each(tile, count, [&](Item item, int lane, bool is_real) {
        const Query query = query_of(item);
        const T factor = weigh(Team{lane, is_real ? query.visible : 0}, query, operands, tile);
        if (is_real && lane == 0) query.scores[keys] = factor;
      });
      __syncthreads();  // They are weights now.
      each_quad(count, width, tile, [&](Item item, int j) {
        const Query query = query_of(item);
        const T* const rows = tile.spare(item.row) + (values + query.head * whole_quads(width) + j);
        write(chains(query.scores, query.visible, rows, value_line), query.scores[keys],
              tile.at(operands[0], query.item) + (query.head * width + j), width - j);
      });
    }
  }

 private:
  struct Query {
    Item item;
    int head, visible;
    T* scores;
  };

  // Turns a query's scores into weights, up to the factor that it returns.
  static SENSORSERVE_INLINE T weigh(Team team, const Query& query, const Operand* operands,
                                    const Tile<T>& tile) {
    const Operand masks = operands[6];
    const int keys = operands[3].count, offset = masks.length > keys ? query.head * keys : 0;
    const T* const mask = masks.count ? tile.at(masks, query.item) + offset : nullptr;
    const T scale = *tile.at(operands[2]);
    T* const scores = query.scores;
    T most = team.along(T(-INFINITY), Larger{}, [&](int j) {
      return scores[j] = mask ? scores[j] * scale + mask[j] : scores[j] * scale;
    });
    if (most == -INFINITY) most = 0;  // A query that sees nothing gets zeros.
    const T total = team.along(
        T(0), Plus{}, [&](int j) { return scores[j] = Math::exp_of_negative(scores[j] - most); });
    return total == 0 ? 0 : 1 / total;
  }

  template <typename Visit>
  static SENSORSERVE_INLINE void each_quad(int positions, int width, const Tile<T>& tile,
                                           Visit visit) {
    tile.each_vector(positions, whole_quads(width) / kQuad, [&](Item item, Share share) {
#pragma unroll 1
      for (int j = share.first * kQuad; j < width; j += share.stride * kQuad) visit(item, j);
    });
  }

  // x: [depth], times four neighbouring columns of a matrix.
  static SENSORSERVE_INLINE Quad chains(const T* x, int depth, const T* columns, int line) {
    Quad sums = {};
#pragma unroll(sizeof(T) == 4 ? 4 : 1)
    for (int k = 0; k < depth; ++k, columns += line) {
      const Quad quad = load_pack<kQuad>(columns);
      const T factor = x[k];
#pragma unroll
      for (int n = 0; n < kQuad; ++n) {
        sums.values[n] = Math::fma(quad.values[n], factor, sums.values[n]);
      }
    }
    return sums;
  }

  static SENSORSERVE_INLINE void write(Quad sums, T factor, T* y, int count) {
#pragma unroll
    for (int n = 0; n < kQuad; ++n) {
      if (n < count) y[n] = sums.values[n] * factor;
    }
  }

  // Zeros fill the last quad of each line.
  static SENSORSERVE_INLINE void copy_as_columns(const Operand vectors, const Tile<T>& tile) {
    const int line = matrix_line(vectors.count);
    tile.each_vector(whole_quads(vectors.count), vectors.length, [&](Item item, Share share) {
      const T* const from = item.position < vectors.count ? tile.at(vectors, item) : nullptr;
      T* const column = tile.spare(item.row) + item.position;
#pragma unroll 1
      for (int j = share.first; j < vectors.length; j += share.stride) {
        column[j * line] = from ? from[j] : T(0);
      }
    });
  }

  // The matrix starts at `first`. Zeros fill the last quad of each head.
  static SENSORSERVE_INLINE void copy_as_rows(const Operand vectors, int heads, int first, int line,
                                              const Tile<T>& tile) {
    const unsigned width = vectors.length / heads, room = whole_quads(width);
    tile.each_vector(vectors.count, heads * room, [&](Item item, Share share) {
      const T* const from = tile.at(vectors, item);
      T* const to = tile.spare(item.row) + (first + item.position * line);
#pragma unroll 1
      for (unsigned j = share.first; j < heads * room; j += share.stride) {
        to[j] = j % room < width ? from[j / room * width + j % room] : T(0);
      }
    });
  }
};

// All the tile's rows go through each time together. Each time is the product `linear()`, and then
// `advance`.
template <typename T>
struct Scan {
  const Step& step;
  const Operand* operands;
  const Tile<T>& tile;

  SENSORSERVE_INLINE int times() const { return operands[2].count; }

  SENSORSERVE_INLINE void start() const {
    const Operand given = operands[3];
    const int width = step.size;
    if (keeps_weights()) keep_weights();
    tile.each_vector(1, width, [&](Item item, Share share) {
      const T* const from = given.count ? tile.at(given, item) : nullptr;
      T *const h = tile.state(item.row), *const kept = h + whole_quads(width);
#pragma unroll 1
      for (int j = share.first; j < width; j += share.stride) {
        h[j] = from ? from[j] : T(0);
        kept[j] = from ? from[given.length - width + j] : T(0);
      }
    });
  }

  SENSORSERVE_INLINE Linear<T> linear() const {
    const T* const weight = keeps_weights() ? tile.weights() : tile.at(operands[1]);
    const int lines = step.size | keeps_weights();
    return {weight, operands[2].length, step.size, lines, tile.rows(), T(-INFINITY), nullptr, 1};
  }

  SENSORSERVE_INLINE void advance(int time) const {
    const Operand y = operands[0];
    const int width = step.size, position = y.count - times() + time;
    tile.each_vector(1, width, [&](Item item, Share share) {
      const T* const x = tile.at(operands[2], {time, item.row});
      T* const to = position < 0 ? nullptr : tile.at(y, {position, item.row});
      T *const h = tile.state(item.row), *const kept = h + whole_quads(width);
      const T* const sums = kept + whole_quads(width);
      Cells::visit(step.function, [&](auto cell) {
        constexpr int kGates = decltype(cell)::kGates;
#pragma unroll 1
        for (int j = share.first; j < width; j += share.stride) {
          T from_x[kGates], from_h[kGates], carried = kept[j];
#pragma unroll
          for (int g = 0; g < kGates; ++g) {
            from_x[g] = x[g * width + j], from_h[g] = sums[g * width + j];
          }
          const T next = cell.next(DeviceMath<T>{}, from_x, from_h, carried);
          h[j] = next, kept[j] = carried;
          if (to) to[j] = next;
          if (to && y.length > width) to[width + j] = carried;
        }
      });
    });
  }

 private:
  SENSORSERVE_INLINE bool keeps_weights() const {
    return kept_weights(operands[2].length, step.size) <= tile.layout.weights;
  }

  // The bias follows the last panel, and moves as one more panel would.
  SENSORSERVE_INLINE void keep_weights() const {
    const T* const from = tile.at(operands[1]);
    const unsigned count = operands[1].length, panel = step.size * kPanel;
    const unsigned panels = padded(operands[2].length) / kPanel, gap = step.size % 2 ? 0 : kPanel;
#pragma unroll 2
    for (unsigned i = threadIdx.x * kQuad; i < count; i += tile.layout.threads * kQuad) {
      const unsigned gaps = i / panel < panels ? i / panel : panels;
      store_pack(tile.weights() + (i + gaps * gap), load_pack<kQuad>(from + i));
    }
  }
};

}  // namespace sensorserve::cuda
