// A plan's `trees` step, in two ways that find the same leaves and add them in the same order.
//
// A walk follows each row down each tree. Many walks advance together, with no branch that depends
// on the data, so that their loads overlap.
//
// A sweep suits many rows and trees of up to 256 leaves. It replaces each reading by its rank among
// its column's thresholds, which is one byte. Then it makes every test of a tree for all the rows
// at once, as QuickScorer does. A row's state is a byte too: the first leaf that it may still
// reach. The tests come parents first, so a row is at a node just if that is the node's first leaf.
#pragma once

#include "cpu/plan_steps.h"
#include "math/trees.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

template <typename T>
class TreeSteps {
 public:
  static void run(const Chunk<T>& chunk, const Tile<T>& tile, Workspace& workspace) {
    const auto constant = [&](int i) { return tile.at(chunk.operands[i], 0); };
    const Forest<T> forest(chunk.operands, constant);
    // With one output, the sums are kept side by side until the end.
    T sums[kItems] = {};
    for (int item = 0; item < chunk.items && forest.width > 1; ++item) {
      std::fill_n(chunk.at[0][item], forest.width, T(0));
    }
    if (chunk.operands[kTests].count && chunk.items >= chunk.step.function) {
      const int rankings = chunk.operands[kRankings].length / kRankingFields;
      const Tables tables{constant(kRankings), constant(kTests), uint32_t(rankings),
                          uint32_t(chunk.operands[kTests].length / kTestFields),
                          workspace.reserve<uint8_t>(int64_t{rankings} * kItems)};
      rank(forest, tables, chunk);
      const int blocks = ceil_div(chunk.items, kBlock);
      (blocks == 1 ? sweep<1> : blocks == 2 ? sweep<2> : sweep<3>)(forest, tables, chunk, sums);
    } else {
      walk(forest, chunk, sums);
    }
    for (int item = 0; item < chunk.items && forest.width == 1; ++item) {
      *chunk.at[0][item] = sums[item];
    }
  }

 private:
  static constexpr int kBlock = kItems / 3;  // Rows.
  static constexpr int kByteLanes = kVectorBytes < kBlock ? kVectorBytes : kBlock;
  static constexpr int kWalks = 192, kTestsAtOnce = 256;
  typedef int8_t Signed __attribute__((vector_size(kByteLanes)));
  typedef uint8_t Bytes __attribute__((vector_size(kByteLanes)));

  struct Tables {
    const T *rankings, *tests;
    uint32_t ranking_count, test_count;
    uint8_t* ranks;  // [rankings, kItems]
  };

  // The rank counts from 0 to 255. A row takes the node's second branch, and so goes from the leaf
  // `from` to the leaf `to`, if rank + shift < bound as signed bytes: if its rank is in a range.
  struct Test {
    uint16_t ranking;
    uint8_t shift, unused, bound, from, to, unused_too;
  };

  SENSORSERVE_STEP walk(const Forest<T> forest, const Chunk<T>& chunk, T* sums) {
    struct Walk {
      const T* x;
      uint32_t node, number;
    } walks[kWalks + 1];
    uint32_t reached[kWalks];
    const uint32_t items = chunk.items, at_once = kWalks / items;
    for (uint32_t first = 0; first < forest.tree_count; first += at_once) {
      const uint32_t trees = smaller(at_once, forest.tree_count - first);
      int going = 0;
      const auto go = [&](const T* x, uint32_t node, uint32_t number) {
        walks[going] = {x, reached[number] = node, number};
        going += node < forest.node_count;
        prefetch(forest.nodes, int64_t{kNodeFields} * node);  // Deep forests outgrow the cache.
      };
      for (uint32_t item = 0; item < items; ++item) {
        for (uint32_t tree = 0; tree < trees; ++tree) {
          go(chunk.at[1][item], forest.root(first + tree), item * trees + tree);
        }
      }
      for (int levels = chunk.step.size; going && levels > 0; --levels) {
        for (int i = 0, count = std::exchange(going, 0); i < count; ++i) {
          const Walk each = walks[i];
          go(each.x, forest.next(each.node, each.x), each.number);
        }
      }
      for (uint32_t item = 0; item < items; ++item) {
        const uint32_t* const own = reached + item * trees;
        if (forest.width == 1) {
          T sum = sums[item];
          for (uint32_t tree = 0; tree < trees; ++tree) sum += *forest.leaf(own[tree]);
          sums[item] = sum;
        } else {
          for (uint32_t tree = 0; tree < trees; ++tree) {
            add(forest.leaf(own[tree]), forest.width, chunk.at[0][item]);
          }
        }
      }
    }
  }

  static SENSORSERVE_INLINE void add(const T* leaf, int width, T* y) {
    write_vector(y, width, [&](int j, int lanes) {
      return load_lanes(y + j, lanes) + load_lanes(leaf + j, lanes);
    });
  }

  // Counts the thresholds that each reading exceeds, by halving. NaN exceeds none.
  SENSORSERVE_STEP rank(const Forest<T> forest, const Tables tables, const Chunk<T>& chunk) {
    constexpr int kAtOnce = 8;
    for (uint32_t i = 0; i < tables.ranking_count; ++i) {
      const T* const fields = tables.rankings + size_t{kRankingFields} * i;
      const uint32_t column = forest.below(forest.whole(fields[0]), forest.columns);
      const uint32_t most = forest.below(forest.whole(fields[1]), 129);
      uint8_t* const ranks = tables.ranks + size_t{kItems} * i;
      std::memset(ranks, 0, kItems);
      for (int first = 0; first < chunk.items; first += kAtOnce) {
        T x[kAtOnce];
        size_t count[kAtOnce] = {};
        SENSORSERVE_UNROLL
        for (int r = 0; r < kAtOnce; ++r) {
          x[r] = chunk.at[1][smaller(first + r, chunk.items - 1)][column];
        }
        for (size_t half = most; half; half /= 2) {
          SENSORSERVE_UNROLL
          for (int r = 0; r < kAtOnce; ++r) {
            count[r] += half & -size_t(x[r] > (fields + 1 + half)[count[r]]);
          }
        }
        SENSORSERVE_UNROLL
        for (int r = 0; r < kAtOnce; ++r) ranks[first + r] = count[r];
      }
    }
  }

  static SENSORSERVE_INLINE void unpack(const T* from, int count, Test* tests) {
    typedef int32_t Words __attribute__((vector_size(4 * kLanes<T>)));
    for (int j = 0; j < kTestFields * count; j += kLanes<T>) {
      const Vec<T> numbers = load_lanes(from + j, smaller(kLanes<T>, kTestFields * count - j));
      const Words words = __builtin_convertvector(numbers, Words);
      std::memcpy(tests + j / kTestFields, &words, sizeof words);
    }
  }

  template <int Blocks>
  SENSORSERVE_STEP sweep(const Forest<T> forest, const Tables tables, const Chunk<T>& chunk,
                         T* __restrict sums) {
    constexpr int kVectors = Blocks * kBlock / kByteLanes;
    const int items = chunk.items;
    Test tests[kTestsAtOnce + kLanes<T>];
    for (uint32_t tree = 0, first = 0; tree < forest.tree_count; ++tree) {
      const T* const fields = forest.trees + kTreeFields * tree;
      const uint32_t end = first + std::min(forest.whole(fields[2]), tables.test_count - first);
      Bytes state[kVectors] = {};
      for (int count; first < end; first += count) {
        count = smaller(kTestsAtOnce, end - first);
        unpack(tables.tests + size_t{kTestFields} * first, count, tests);
        for (const Test* test = tests; test != tests + count; ++test) {
          const uint8_t* const ranks =
              tables.ranks + size_t{kItems} * forest.below(test->ranking, tables.ranking_count);
          const Bytes shift = Bytes{} + test->shift, bound = Bytes{} + test->bound;
          const Bytes from = Bytes{} + test->from, to = Bytes{} + test->to;
          SENSORSERVE_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            Bytes rank;
            std::memcpy(&rank, ranks + v * kByteLanes, sizeof rank);
            const Bytes offered = Bytes(Signed(rank + shift) < Signed(bound)) & to;
            const Bytes taken = Bytes(state[v] == from) & offered;
            state[v] = taken > state[v] ? taken : state[v];
          }
        }
      }
      uint8_t reached[kVectors * kByteLanes];
      std::memcpy(reached, state, sizeof reached);
      const uint32_t first_leaf = forest.whole(fields[1]);
      if (forest.width == 1 && first_leaf + uint64_t{255} < forest.leaf_count) {
        const T* const leaves = forest.leaves + first_leaf;
        for (int item = 0; item < items; item += 4) {
          SENSORSERVE_UNROLL
          for (int r = 0; r < 4; ++r) sums[item + r] += leaves[reached[item + r]];
        }
        continue;
      }
      for (int item = 0; item < items; ++item) {
        const T* const leaf = forest.leaf(forest.node_count + first_leaf + reached[item]);
        forest.width == 1 ? void(sums[item] += *leaf) : add(leaf, forest.width, chunk.at[0][item]);
      }
    }
  }
};

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
