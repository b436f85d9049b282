// A block's product of two matrices into a 64 x 64 tile, which bmm and attention are built on.
//
// Slices of both operands pass through shared memory while the next ones are on their way to
// registers. Each thread sums a 4 x 4 patch of the tile.
#pragma once

#include "cuda/device.cuh"
#include "math/gemm.h"

namespace sensorserve::cuda {

constexpr int kTile = 64;
constexpr int kPatch = 4;
constexpr int kRowThreads = kTile / kPatch;  // Neighbouring lanes that share the same rows.

// The first `lines` rows of a matrix [lines, depth]. Whatever lies past them counts as zero.
struct Panel {
  Matrix matrix;
  int64_t lines;
};

template <typename T>
struct Patch {
  Pack<T, kPatch> rows[kPatch] = {};

  // Where this thread's patch starts in the tile.
  static SENSORSERVE_INLINE int row() { return threadIdx.x / kRowThreads * kPatch; }
  static SENSORSERVE_INLINE int column() { return threadIdx.x % kRowThreads * kPatch; }

  // Calls body(value, i, j) for each value, where (i, j) is its place in the patch.
  template <typename Body>
  SENSORSERVE_INLINE void each(Body body) {
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
#pragma unroll
      for (int j = 0; j < kPatch; ++j) body(rows[i].values[j], i, j);
    }
  }

  // Stores the tile's first [height, width] values to rows `stride` apart.
  SENSORSERVE_INLINE void write(Output to, int64_t stride, int64_t height, int64_t width) {
    with_elements<T>(to + (row() * stride + column()), [&](auto* elements) {
      each([&](T value, int i, int j) {
        if (row() + i < height && column() + j < width) narrow(value, elements[i * stride + j]);
      });
    });
  }
};

template <typename T>
class Product {
 public:
  static constexpr int kDepth = 64 / sizeof(T);
  // The padding spreads transposing writes over the banks, and keeps packs aligned.
  static constexpr int kStride = kTile + 16 / sizeof(T);
  static constexpr int kSharedValues = 2 * kDepth * kStride;  // At the start of shared memory.

  // sums += a b^T. The whole block must call it. It reads a and b before its first barrier, and
  // ends with one.
  static SENSORSERVE_INLINE void add(const Panel& a, const Panel& b, int64_t depth,
                                     Patch<T>& sums) {
    T* const a_slice = reinterpret_cast<T*>(shared_memory);  // [kDepth][kStride]
    T* const b_slice = a_slice + kDepth * kStride;
    Share a_share(a), b_share(b);
    a_share.fetch(a, 0, depth);
    b_share.fetch(b, 0, depth);
    for (int64_t k0 = 0; k0 < depth; k0 += kDepth) {
      a_share.stage(a_slice);
      b_share.stage(b_slice);
      __syncthreads();  // The slices are complete.
      if (k0 + kDepth < depth) {
        a_share.fetch(a, k0 + kDepth, depth);
        b_share.fetch(b, k0 + kDepth, depth);
      }
      const int count = sums.row() < a.lines ? smaller(kDepth, depth - k0) : 0;
#pragma unroll 4
      for (int k = 0; k < count; ++k) {
        const auto left = load_pack<kPatch>(a_slice + k * kStride + sums.row());
        const auto right = load_pack<kPatch>(b_slice + k * kStride + sums.column());
        sums.each([&](T& sum, int i, int j) {
          sum = DeviceMath<T>::fma(left.values[i], right.values[j], sum);
        });
      }
      __syncthreads();  // The slices may be overwritten.
    }
  }

 private:
  // One thread's values of a slice. Neighbouring threads take neighbours in memory.
  struct Share {
    static constexpr int kCount = kTile * kDepth / kThreads;
    bool along_depth;
    T values[kCount];

    explicit SENSORSERVE_INLINE Share(const Panel& panel) : along_depth(panel.matrix.column == 1) {}

    SENSORSERVE_INLINE int line(int i) const {
      return along_depth ? (i * kThreads + threadIdx.x) / kDepth : threadIdx.x % kTile;
    }
    SENSORSERVE_INLINE int step(int i) const {
      return along_depth ? threadIdx.x % kDepth : (i * kThreads + threadIdx.x) / kTile;
    }

    SENSORSERVE_INLINE void fetch(const Panel& panel, int64_t k0, int64_t depth) {
      with_elements<T>(panel.matrix.array, [&](auto* elements) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const int64_t k = k0 + step(i), at = line(i) * panel.matrix.row + k * panel.matrix.column;
          values[i] = line(i) < panel.lines && k < depth ? widen(elements[at]) : T(0);
        }
      });
    }

    SENSORSERVE_INLINE void stage(T* slice) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) slice[step(i) * kStride + line(i)] = values[i];
    }
  };
};

}  // namespace sensorserve::cuda
