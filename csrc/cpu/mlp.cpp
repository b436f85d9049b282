// Takes a few rows at a time through every layer, so that activations never leave the cache.
#include "cpu/activate.h"
#include "cpu/kernels.h"
#include "cpu/mlp_rows.h"
#include "cpu/mlp_tile.h"

namespace sensorserve::cpu {
namespace {

constexpr int64_t kTaskRows = 16;  // So that each thread's share starts on a whole vector.

int64_t parameter_count(const Mlp& job) {
  int64_t count = 0;
  for (int i = 0; i < job.depth; ++i) count += (job.layers[i].inputs + 1) * job.layers[i].outputs;
  return count;
}

// The rows still to do, and the working memory for them.
template <typename T>
class Pass {
 public:
  Pass(const Mlp& job, int64_t first, int64_t end)
      : job_(job),
        next_(first),
        end_(end),
        converts_(job.x.dtype != kDType<T>),
        scratch_(room(0) + room(1) + (converts_ ? room(0) + room(1) + parameter_count(job) : 0)),
        buffers_{scratch_.get(), scratch_.get() + room(0)},
        staging_(buffers_[1] + room(1)) {
    T* free = converts_ ? staging_ + room(0) + room(1) : nullptr;
    auto widened = [&](Input array, int64_t count) {
      if (!converts_) return array;
      read(array, 1, count, free);
      return Input{std::exchange(free, free + count), kDType<T>};
    };
    for (int i = 0; i < job.depth; ++i) {
      Layer& layer = layers_[i] = job.layers[i];
      layer.weight = widened(layer.weight, layer.outputs * layer.inputs);
      layer.bias = widened(layer.bias, layer.outputs);
    }
  }

  void run() {
    run_tiles<kTileVectors>();
    if constexpr (kLanes<T> >= 8) run<RowsKernel<T, 4>>(2);
    if constexpr (kLanes<T> >= 4) run<RowsKernel<T, 2>>(1);
    run<RowsKernel<T, 1>>(0);
  }

 private:
  // A buffer's size for the widest tile. A RowsKernel needs less, but for its padding.
  int64_t room(int buffer) const {
    return (job_.buffer_width(buffer) + 4) * kTileVectors * kLanes<T>;
  }

  // Each tile shape stops where its last vector would be at most half full.
  template <int Vectors>
  void run_tiles() {
    run<TileKernel<T, Vectors>>(Vectors * kLanes<T> - kLanes<T> / 2);
    if constexpr (Vectors > 1) run_tiles<Vectors - 1>();
  }

  // Runs Shape for as long as more than `leave` rows remain.
  template <typename Shape>
  void run(int leave) {
    const int inputs = job_.inputs(), outputs = job_.outputs();
    while (end_ - next_ > leave) {
      const int rows = smaller(Shape::kRows, end_ - next_);
      Shape::read(readable(job_.x + next_ * inputs, rows * inputs, staging_), rows, inputs,
                  buffers_[0]);
      for (int i = 0; i < job_.depth; ++i) {
        if (i > 0 || job_.activate_input) {
          activate(job_.activation, buffers_[i % 2],
                   Shape::buffer_vectors(layers_[i].inputs) * kLanes<T>);
        }
        Shape::linear(layers_[i], buffers_[i % 2], buffers_[1 - i % 2]);
      }
      const Output y = job_.y + next_ * outputs;
      Shape::write(buffers_[job_.depth % 2], rows, outputs, writable(y, staging_));
      commit(staging_, rows * outputs, y);
      next_ += rows;
    }
  }

  const Mlp& job_;
  int64_t next_, end_;
  bool converts_;
  Scratch<T> scratch_;
  T* buffers_[2];
  T* staging_;                // For 16-bit inputs and outputs.
  Layer layers_[kMaxLayers];  // In the compute type.
};

}  // namespace

template <>
Tasks Kernel<kVariant, Mlp>::tasks(const Mlp& job) {
  int64_t row_cost = parameter_count(job);
  for (int i = 0; i < job.depth; ++i) row_cost += 16 * job.layers[i].outputs;
  return {ceil_div(job.rows, kTaskRows), kTaskRows * row_cost};
}

template <>
void Kernel<kVariant, Mlp>::run(const Mlp& job, int64_t begin, int64_t end) {
  with_compute_type(job.x.dtype, [&](auto zero) {
    Pass<decltype(zero)>(job, begin * kTaskRows, smaller(end * kTaskRows, job.rows)).run();
  });
}

}  // namespace sensorserve::cpu
