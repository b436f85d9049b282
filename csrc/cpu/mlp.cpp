// Takes a few rows at a time through every layer, so that activations never leave the cache.
#include "cpu/mlp.h"

#include <memory>

#include "cpu/mlp_rows.h"
#include "cpu/mlp_tile.h"
#include "cpu/vector_math.h"

namespace sensorserve::cpu {
namespace {

template <typename T>
void activate(Activation activation, T* buffer, int vectors) {
  with_activation<VectorMath<T>>(activation, [=](auto formula) {
    int v = 0;
    for (; v + 4 <= vectors; v += 4) {
      Vec<T> values[4];
      SENSORSERVE_UNROLL
      for (int i = 0; i < 4; ++i) values[i] = formula(load(buffer + (v + i) * kLanes<T>));
      SENSORSERVE_UNROLL
      for (int i = 0; i < 4; ++i) store(buffer + (v + i) * kLanes<T>, values[i]);
    }
    for (; v < vectors; ++v) store(buffer + v * kLanes<T>, formula(load(buffer + v * kLanes<T>)));
  });
}

// The rows still to do, and the two activation buffers.
template <typename T>
class Pass {
 public:
  Pass(const Mlp<T>& mlp, const T* x, T* y, int64_t rows) : mlp_(mlp), x_(x), y_(y), rows_(rows) {
    // Room for the widest tile; a RowsKernel needs less, but for its padding.
    auto vectors = [&](int buffer) { return (mlp.buffer_width(buffer) + 4) * kTileVectors; };
    scratch_.reset(new Slot[vectors(0) + vectors(1)]);
    buffers_[0] = scratch_[0].values;
    buffers_[1] = scratch_[vectors(0)].values;
  }

  // Runs Kernel for as long as more than `leave` rows remain.
  template <typename Kernel>
  void run(int leave) {
    while (rows_ > leave) {
      const int rows = rows_ < Kernel::kRows ? rows_ : Kernel::kRows;
      Kernel::read(x_, rows, mlp_.inputs(), buffers_[0]);
      for (int i = 0; i < mlp_.depth; ++i) {
        const Layer<T>& layer = mlp_.layers[i];
        if (i > 0 || mlp_.activate_input) {
          activate(mlp_.activation, buffers_[i % 2], Kernel::buffer_vectors(layer.inputs));
        }
        Kernel::linear(layer, buffers_[i % 2], buffers_[1 - i % 2]);
      }
      Kernel::write(buffers_[mlp_.depth % 2], rows, mlp_.outputs(), y_);
      x_ += rows * mlp_.inputs();
      y_ += rows * mlp_.outputs();
      rows_ -= rows;
    }
  }

  // Each tile shape stops where its last vector would be at most half full.
  template <int Vectors>
  void run_tiles() {
    run<TileKernel<T, Vectors>>(Vectors * kLanes<T> - kLanes<T> / 2);
    if constexpr (Vectors > 1) run_tiles<Vectors - 1>();
  }

 private:
  struct alignas(kVectorBytes) Slot {
    T values[kLanes<T>];
  };

  const Mlp<T>& mlp_;
  const T* x_;
  T* y_;
  int64_t rows_;
  std::unique_ptr<Slot[]> scratch_;
  T* buffers_[2];
};

}  // namespace

template <Variant V, typename T>
void mlp_forward(const Mlp<T>& mlp, const T* x, T* y, int64_t rows) {
  Pass<T> pass(mlp, x, y, rows);
  pass.template run_tiles<kTileVectors>();
  if constexpr (kLanes<T> >= 8) pass.template run<RowsKernel<T, 4>>(2);
  if constexpr (kLanes<T> >= 4) pass.template run<RowsKernel<T, 2>>(1);
  pass.template run<RowsKernel<T, 1>>(0);
}

template void mlp_forward<kVariant>(const Mlp<float>&, const float*, float*, int64_t);
template void mlp_forward<kVariant>(const Mlp<double>&, const double*, double*, int64_t);

}  // namespace sensorserve::cpu
