// One time step of a recurrent layer, as PyTorch defines it. See activation.h for M and V.
//
// x[g] and h[g] are gate g's shares from the input and from the last hidden state, with their
// biases. `kept` is what the cell carries forward unmixed: c in an LSTM, and otherwise h.
#pragma once

#include "math/activation.h"

namespace sensorserve {

template <typename Activation>
struct PlainCell {
  static constexpr int kGates = 1;

  template <typename M, typename V>
  static SENSORSERVE_INLINE V next(M m, const V* x, const V* h, V& kept) {
    return kept = Activation::forward(m, x[0] + h[0]);
  }
};

struct GruCell {
  static constexpr int kGates = 3;

  template <typename M, typename V>
  static SENSORSERVE_INLINE V next(M m, const V* x, const V* h, V& kept) {
    const V reset = Sigmoid::forward(m, x[0] + h[0]), update = Sigmoid::forward(m, x[1] + h[1]);
    const V fresh = Tanh::forward(m, m.fma(reset, h[2], x[2]));
    return kept = m.fma(update, kept - fresh, fresh);
  }
};

struct LstmCell {
  static constexpr int kGates = 4;

  template <typename M, typename V>
  static SENSORSERVE_INLINE V next(M m, const V* x, const V* h, V& kept) {
    const V added = Sigmoid::forward(m, x[0] + h[0]) * Tanh::forward(m, x[2] + h[2]);
    kept = m.fma(Sigmoid::forward(m, x[1] + h[1]), kept, added);
    return Sigmoid::forward(m, x[3] + h[3]) * Tanh::forward(m, kept);
  }
};

// In the order of Cell in ops/plan/steps.py.
using Cells = List<PlainCell<Tanh>, PlainCell<Relu>, GruCell, LstmCell>;

}  // namespace sensorserve
