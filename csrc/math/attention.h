// softmax(scale * q k^T) v, one block of scores at a time.
//
// The forward pass keeps a running maximum and sum for each query, and rescales what it has so far
// when the maximum grows. It saves each query's log-sum-exp, from which the backward pass works out
// any block of probabilities again. So the whole score matrix never exists.
#pragma once

#include <cmath>

#include "math/array.h"

namespace sensorserve {

struct AttentionInputs {
  Input q;  // [batches, queries, depth]
  Input k;  // [batches, keys, depth]
  Input v;  // [batches, keys, value_depth]
  int64_t batches, queries, keys, depth, value_depth;
  double scale;
  bool causal;  // Query i sees keys 0 to i.

  // How many keys the queries before `end` can see.
  SENSORSERVE_ANYWHERE int64_t visible_keys(int64_t end) const {
    return causal ? smaller(keys, end) : keys;
  }
};

struct Attention : AttentionInputs {
  Output out;  // [batches, queries, value_depth]
  Output lse;  // [batches, queries], in the compute type
};

struct AttentionBackward : AttentionInputs {
  Input grad;   // Like out.
  Input lse;    // From the forward pass.
  Input delta;  // Like lse: each query's dot product of grad and out.
  Output q_grad, k_grad, v_grad;
};

// One query's running softmax. A query whose scores are all -inf gets zeros, as in PyTorch.
template <typename V>
struct RunningSoftmax {
  V maximum, total;

  template <typename M>
  SENSORSERVE_INLINE V shift(M m) const {
    return maximum == m.all(-INFINITY) ? V{} : maximum;
  }

  // Takes in a new block's maximum. Returns the factor for everything summed so far.
  template <typename M>
  SENSORSERVE_INLINE V raise(M m, V block_maximum) {
    const V before = maximum;
    maximum = m.at_least(maximum, block_maximum);
    const V factor = m.exp_of_negative(before - shift(m));
    total = total * factor;
    return factor;
  }

  SENSORSERVE_INLINE V inverse_total() const { return total == 0 ? V{} : 1 / total; }

  template <typename M>
  SENSORSERVE_INLINE V log_sum_exp(M m) const {
    return total == 0 ? m.all(INFINITY) : shift(m) + m.log(total);
  }
};

}  // namespace sensorserve
