// A row program's linear step. Each thread keeps a patch of sums in registers, and reads its
// weights a few inputs ahead of their use. No two threads share a sum, so the step needs no barrier
// and each sum is the chain that math/program.h sets.
//
// It uses FP32 FMA, not tensor cores: TF32 keeps only three decimal digits of a reading.
#pragma once

#include "cuda/program_tile.cuh"

namespace sensorserve::cuda {

// Parts x Parts blocks, each of Rows x Outputs sums. The blocks lie half a tile and half a layer
// apart, so that neighbouring threads touch neighbouring vectors.
template <typename T, int Parts, int Rows, int Outputs>
class Patch {
 public:
  // Whether at least three threads in four get a patch.
  static SENSORSERVE_INLINE bool fills_block(const Step& step, Tile<T> tile) {
    return 4 * (tile.rows() / (Parts * Rows)) * output_groups(step) >= 3 * kTileThreads;
  }

  // `constants` are the step's, packed, in shared or in global memory.
  static SENSORSERVE_INLINE void run(const Step& step, const T* constants, Tile<T> tile) {
    const int log_groups = tile.log_rows - kLogRows, groups = output_groups(step);
    for (int i = threadIdx.x; i < groups << log_groups; i += kTileThreads) {
      Patch patch;
      for (int p = 0; p < Parts; ++p) {
        patch.rows_[p] = ((i & ((1 << log_groups) - 1)) + (p << log_groups)) * Rows;
        patch.outputs_[p] = ((i >> log_groups) + p * groups) * Outputs;
      }
      patch.start(constants + step.packed_weights());
      patch.accumulate(step, constants, tile);
      patch.finish(step, tile);
    }
  }

 private:
  static constexpr int kLogRows = Parts * Rows == 8 ? 3 : Parts * Rows / 2;
  static constexpr int kAhead = Parts > 1 ? 4 : 8;  // Enough inputs to cover a trip to L2.
  using Weights = Pack<T, Outputs>[Parts];

  static SENSORSERVE_INLINE int output_groups(const Step& step) {
    return (step.width + Parts * Outputs - 1) / (Parts * Outputs);
  }

  // Constants are padded to whole panels, so outputs past the last may be read.
  SENSORSERVE_INLINE void start(const T* bias) {
#pragma unroll
    for (int q = 0; q < Parts; ++q) {
      const auto values = load_pack<Outputs>(bias + outputs_[q]);
      each_sum(q, [&](T& sum, int n, int, int) { sum = values.values[n]; });
    }
  }

  SENSORSERVE_INLINE void accumulate(const Step& step, const T* constants, Tile<T> tile) {
    const int inputs = step.inputs, stride = tile.stride();
    const T *weights[Parts], *features[Parts];  // At input k.
    for (int p = 0; p < Parts; ++p) {
      weights[p] = constants + step.packed_index(outputs_[p], 0);
      features[p] = tile.at(step.from, rows_[p]);
    }
    Weights ahead[kAhead] = {};
    auto fetch = [&](int i) {
      for (int q = 0; q < Parts; ++q) {
        ahead[i % kAhead][q] = load_pack<Outputs>(weights[q] + i * kPanel);
      }
    };
    // Adds the next kAhead inputs, as far as there are `left`.
    auto advance = [&](int left) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (i < left) add(ahead[i], features, i * stride);
        if (i + kAhead < left) fetch(i + kAhead);
      }
      for (int p = 0; p < Parts; ++p) weights[p] += kAhead * kPanel, features[p] += kAhead * stride;
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (i < inputs) fetch(i);
    }
    int left = inputs;
#pragma unroll 1
    for (; left >= 2 * kAhead; left -= kAhead) advance(2 * kAhead);
#pragma unroll 1
    for (; left > 0; left -= kAhead) advance(left);
  }

  SENSORSERVE_INLINE void add(const Weights& weights, const T* const (&features)[Parts], int at) {
    Pack<T, Rows> x[Parts];
    for (int p = 0; p < Parts; ++p) x[p] = load_pack<Rows>(features[p] + at);
#pragma unroll
    for (int q = 0; q < Parts; ++q) {
      each_sum(q, [&](T& sum, int n, int p, int r) {
        sum = DeviceMath<T>::fma(weights[q].values[n], x[p].values[r], sum);
      });
    }
  }

  // The activation reads back what this thread stored. Applied to the registers, its code would be
  // repeated for every sum.
  SENSORSERVE_INLINE void finish(const Step& step, Tile<T> tile) {
#pragma unroll
    for (int q = 0; q < Parts; ++q) {
#pragma unroll
      for (int n = 0; n < Outputs; ++n) {
        if (outputs_[q] + n >= step.width) continue;
        for (int p = 0; p < Parts; ++p) {
          store_pack(tile.at(step.to + outputs_[q] + n, rows_[p]), sums_[q][n][p]);
        }
      }
    }
    Activations::visit(step.activation, [&](auto formula) {
#pragma unroll 1
      for (int i = 0; i < Parts * Outputs; ++i) {
        const int output = (i < Outputs ? outputs_[0] : outputs_[Parts - 1]) + i % Outputs;
        if (output >= step.width) continue;
        Pack<T, Rows> y[Parts];
        for (int p = 0; p < Parts; ++p) y[p] = load_pack<Rows>(tile.at(step.to + output, rows_[p]));
#pragma unroll
        for (int p = 0; p < Parts; ++p) {
#pragma unroll
          for (T& value : y[p].values) value = formula.forward(DeviceMath<T>{}, value);
          store_pack(tile.at(step.to + output, rows_[p]), y[p]);
        }
      }
    });
  }

  template <typename Visit>
  SENSORSERVE_INLINE void each_sum(int q, Visit visit) {
#pragma unroll
    for (int n = 0; n < Outputs; ++n) {
#pragma unroll
      for (int p = 0; p < Parts; ++p) {
#pragma unroll
        for (int r = 0; r < Rows; ++r) visit(sums_[q][n][p].values[r], n, p, r);
      }
    }
  }

  int rows_[Parts], outputs_[Parts];  // Where each block starts.
  Pack<T, Rows> sums_[Parts][Outputs][Parts];
};

// Takes the largest patch that keeps the block busy: in float32, 8 x 8, 4 x 4, 4 x 1, or one sum.
template <typename T>
SENSORSERVE_INLINE void run_linear(const Step& step, const T* constants, Tile<T> tile) {
  constexpr int V = kVector<T>;
  if (Patch<T, 2, V, V>::fills_block(step, tile)) {
    Patch<T, 2, V, V>::run(step, constants, tile);
  } else if (Patch<T, 1, V, V>::fills_block(step, tile)) {
    Patch<T, 1, V, V>::run(step, constants, tile);
  } else if (Patch<T, 1, V, 1>::fills_block(step, tile)) {
    Patch<T, 1, V, 1>::run(step, constants, tile);
  } else {
    Patch<T, 1, 1, 1>::run(step, constants, tile);
  }
}

}  // namespace sensorserve::cuda
