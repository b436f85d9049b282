// A plan's `trees` step. A thread takes one row down several trees at a time, so that their loads
// overlap, and adds the leaves in the trees' order, as the CPU does.
#pragma once

#include "cuda/plan_tile.cuh"
#include "math/trees.h"

namespace sensorserve::cuda {

template <typename T>
SENSORSERVE_INLINE void walk_trees(const Step step, const Operand* operands, const Tile<T>& tile) {
  constexpr uint32_t kAtOnce = 4;
  const Forest<T> forest(operands, [&](int i) { return tile.at(operands[i]); });
  const int items = operands[0].count << tile.layout.log_rows;
#pragma unroll 1
  for (int i = threadIdx.x; i < items; i += tile.layout.threads) {
    T* const y = tile.at(operands[0], tile.item(i));
    const T* const x = tile.at(operands[1], tile.item(i));
#pragma unroll 1
    for (uint32_t first = 0; first < forest.tree_count; first += kAtOnce) {
      uint32_t node[kAtOnce];
#pragma unroll
      for (uint32_t k = 0; k < kAtOnce; ++k) {
        node[k] = first + k < forest.tree_count ? forest.root(first + k) : forest.node_count;
      }
      bool going = true;
#pragma unroll 1
      for (int levels = step.size; going && levels > 0; --levels) {
        going = false;
#pragma unroll
        for (uint32_t k = 0; k < kAtOnce; ++k) {
          if (node[k] < forest.node_count) node[k] = forest.next(node[k], x);
          going |= node[k] < forest.node_count;
        }
      }
#pragma unroll 1
      for (uint32_t j = 0; j < forest.width; ++j) {
        T sum = first ? y[j] : T(0);
#pragma unroll
        for (uint32_t k = 0; k < kAtOnce; ++k) {
          if (first + k < forest.tree_count) sum += forest.leaf(node[k])[j];
        }
        y[j] = sum;
      }
    }
  }
}

}  // namespace sensorserve::cuda
