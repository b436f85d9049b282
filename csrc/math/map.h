// The elementwise family: one output element from the same element of each input.
#pragma once

#include "math/activation.h"
#include "math/array.h"
#include "math/focal.h"

namespace sensorserve {

struct Add {
  static constexpr const char* kName = "add";
  static constexpr const char* kInputs[] = {"x", "y"};

  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M, V x, V y) {
    return x + y;
  }
};

// A formula in this list has CPU and CUDA kernels, registered as kName(inputs..., scalars...).
// Except for Add, it also has kName_backward(grad, inputs..., scalars...), which gives the gradient
// of its first input.
using Maps = Activations::With<Add, FocalLoss, FocalLossWithLogits>;

// One direction of a formula.
template <typename F, bool Backward>
struct Direction {
  using Formula = F;
  static constexpr bool kBackward = Backward;
  static constexpr int kArity = std::extent_v<decltype(F::kInputs)> + Backward;

  template <typename M, typename V>
  static SENSORSERVE_INLINE V apply(M m, const V (&in)[kArity]) {
    if constexpr (kArity == 1) {
      return F::forward(m, in[0]);
    } else if constexpr (!Backward) {
      return F::forward(m, in[0], in[1]);
    } else if constexpr (kArity == 2) {
      return F::backward(m, in[0], in[1]);
    } else {
      return F::backward(m, in[0], in[1], in[2]);
    }
  }
};

// Calls body(direction, position of its formula) for every direction of every formula.
template <typename Body>
void each_direction(Body body) {
  Maps::each([&](auto formula) {
    using F = decltype(formula);
    body(Direction<F, false>{}, Maps::position<F>());
    if constexpr (!std::is_same_v<F, Add>) body(Direction<F, true>{}, Maps::position<F>());
  });
}

struct Map {
  static constexpr int kMaxInputs = 3;
  static constexpr int kMaxDims = 6;

  struct Operand {
    Input array;
    bool strided;               // If not, it is laid out like the output.
    int64_t strides[kMaxDims];  // Zero where it is broadcast.
  };

  int formula;
  bool backward;
  double scalars[2];
  int64_t count;
  Operand inputs[kMaxInputs];
  Output output;  // Contiguous. It may be one of the inputs, if that is not strided.
  int dims;
  int64_t sizes[kMaxDims];  // Innermost first.

  // Where a strided operand holds the output's element number `index`.
  SENSORSERVE_ANYWHERE int64_t offset(const Operand& operand, int64_t index) const {
    int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // Each 64-bit division is a hundred instructions.
#endif
    for (int d = 0; d + 1 < dims; ++d) {
      offset += index % sizes[d] * operand.strides[d];
      index /= sizes[d];
    }
    return offset + index * operand.strides[dims - 1];
  }

  // Calls body(direction) with this job's.
  template <typename Body>
  void with_direction(Body body) const {
    each_direction([&](auto direction, int position) {
      if (position == formula && direction.kBackward == backward) body(direction);
    });
  }
};

}  // namespace sensorserve
