// The tables of a plan's `trees` step. ops/plan/forests.py packs them.
//
// They lie among the plan's constants, so their whole numbers are in the compute type too. The
// plan's check cannot read constants on a GPU, and so every index is bounded where it is used.
#pragma once

#include "math/inline.h"
#include "math/plan.h"

namespace sensorserve {

// A node is [column, threshold, first, second]. A row goes on to `second` if x[column] > threshold,
// and otherwise to `first`. The leaves' numbers follow those of the nodes.
constexpr int kNodeFields = 4;
// A tree is [root, first leaf, tests]. Its leaves are in order, from the one that is always
// `first`.
constexpr int kTreeFields = 3;
// The CPU's tables for a sweep. A ranking is [column, half, 255 ascending thresholds], and a test
// is two numbers of three bytes each; see cpu/plan_trees.h.
constexpr int kRankingFields = 257, kTestFields = 2;

// The positions of the step's operands, after y and x.
enum TreeOperand { kTrees = 2, kNodes, kLeaves, kRankings, kTests, kTreeOperands };

template <typename T>
struct Forest {
  const T *trees, *nodes, *leaves;
  uint32_t tree_count, node_count, leaf_count, columns, width;

  // constant(i) is the address of operand i.
  template <typename Constant>
  SENSORSERVE_INLINE Forest(const Operand* operands, Constant constant)
      : trees(constant(kTrees)),
        nodes(constant(kNodes)),
        leaves(constant(kLeaves)),
        tree_count(operands[kTrees].length / kTreeFields),
        node_count(operands[kNodes].length / kNodeFields),
        leaf_count(operands[kLeaves].length / operands[0].length),
        columns(operands[1].length),
        width(operands[0].length) {}

  static SENSORSERVE_INLINE uint32_t whole(T value) { return static_cast<int32_t>(value); }
  static SENSORSERVE_INLINE uint32_t below(uint32_t i, uint32_t end) { return i < end ? i : 0; }

  SENSORSERVE_INLINE uint32_t root(int tree) const { return whole(trees[kTreeFields * tree]); }

  // Takes one step from a node that is not a leaf.
  SENSORSERVE_INLINE uint32_t next(uint32_t node, const T* x) const {
    const T* const fields = nodes + size_t{kNodeFields} * node;
    return whole(fields[2 + (x[below(whole(fields[0]), columns)] > fields[1])]);
  }

  SENSORSERVE_INLINE const T* leaf(uint32_t node) const {
    return leaves + size_t{below(node - node_count, leaf_count)} * width;
  }
};

}  // namespace sensorserve
