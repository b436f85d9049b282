// A row program's linear step, as a tiled matrix product.
//
// A slice of the weights is staged in shared memory while the next slice is already on its way to
// registers, and each thread keeps a small block of sums in registers. It uses FP32 FMA, not tensor
// cores: TF32 keeps only three decimal digits of a reading.
#pragma once

#include "cuda/device.cuh"
#include "math/program.h"

namespace sensorserve::cuda {

template <typename T, int Rows, int ThreadRows, int ThreadOutputs>
struct LinearStep {
  static constexpr int kRowGroups = Rows / ThreadRows;
  // A weight slice: the outputs that the block computes at once, by 64 bytes of inputs.
  static constexpr int kSliceOutputs = kThreads / kRowGroups * ThreadOutputs;
  static constexpr int kSliceInputs = 64 / sizeof(T);
  static constexpr int kFetches = kSliceOutputs * kSliceInputs / kThreads;
  static constexpr int kFetchOutputs = kThreads / kSliceInputs;
  // Shared arrays are stored transposed. The padding spreads the transposing writes over the banks
  // and keeps packs aligned.
  static constexpr int kPadding = 16 / sizeof(T);
  static constexpr int kSliceStride = kSliceOutputs + kPadding;
  static constexpr int kRowStride = Rows + (kRowGroups > 1 ? kPadding : 0);
  static constexpr int kSliceSize = kSliceInputs * kSliceStride;

  // slots: [slots][kRowStride]. Its first barrier comes before it touches them.
  static SENSORSERVE_INLINE void run(const Program& job, const Step& step, T* slice, T* slots) {
    const DType dtype = job.packed ? kDType<T> : job.x.dtype;
    const int row = threadIdx.x % kRowGroups * ThreadRows;
    const int column = threadIdx.x / kRowGroups * ThreadOutputs;
    const Place mine = place(job.packed);
    for (int n0 = 0; n0 < step.width; n0 += kSliceOutputs) {
      const int owned = step.width - (n0 + column);  // Whole warps rest in a narrow layer.
      T share[kFetches];
      fetch(step, dtype, job.packed, {n0 + mine.n, mine.k}, share);
      Sums sums;
#pragma unroll
      for (int n = 0; n < ThreadOutputs; ++n) {
        const T bias = n < owned ? load<T>({step.bias, dtype}, n0 + column + n) : T(0);
#pragma unroll
        for (int r = 0; r < ThreadRows; ++r) sums[n].values[r] = bias;
      }
      for (int k0 = 0; k0 < step.inputs; k0 += kSliceInputs) {
        const int left = step.inputs - k0;
#pragma unroll
        for (int i = 0; i < kFetches; ++i) {
          slice[mine.k * kSliceStride + mine.n + i * kFetchOutputs] = share[i];
        }
        __syncthreads();  // The slice is complete.
        if (left > kSliceInputs) {
          fetch(step, dtype, job.packed, {n0 + mine.n, k0 + kSliceInputs + mine.k}, share);
        }
        if (owned > 0) {
          const int count = left < kSliceInputs ? left : kSliceInputs;
          accumulate(slots + (step.from + k0) * kRowStride + row, slice + column, count, sums);
        }
        __syncthreads();  // The slice may be overwritten.
      }
      if (owned > 0) activate(step.activation, sums);
#pragma unroll
      for (int n = 0; n < ThreadOutputs; ++n) {
        if (n < owned) store_pack(slots + (step.to + n0 + column + n) * kRowStride + row, sums[n]);
      }
    }
  }

 private:
  using Sums = Pack<T, ThreadRows>[ThreadOutputs];

  struct Place {
    int n, k;  // An output and an input.
  };

  // The first weight of a slice that this thread fetches. Neighbours take neighbouring addresses.
  static SENSORSERVE_INLINE Place place(bool packed) {
    const int thread = threadIdx.x;
    if (packed) return {thread % kFetchOutputs, thread / kFetchOutputs};
    return {thread / kSliceInputs, thread % kSliceInputs};
  }

  static SENSORSERVE_INLINE void fetch(const Step& step, DType dtype, bool packed, Place first,
                                       T (&share)[kFetches]) {
    const int index =
        packed ? step.packed_index(first.n, first.k) : first.n * step.inputs + first.k;
    with_elements<T>(Input{step.constants, dtype}, [&](auto* weight) {
#pragma unroll
      for (int i = 0; i < kFetches; ++i) {
        const bool inside = first.n + i * kFetchOutputs < step.width && first.k < step.inputs;
        // kFetchOutputs is whole panels, so it is equally far in both layouts.
        share[i] = inside ? widen(weight[index + i * kFetchOutputs * step.inputs]) : T(0);
      }
    });
  }

  // Adds `count` inputs to the sums. `in` and `slice` point at this thread's rows and outputs.
  static SENSORSERVE_INLINE void accumulate(const T* in, const T* slice, int count, Sums& sums) {
#pragma unroll 4
    for (int k = 0; k < count; ++k) {
      const auto feature = load_pack<ThreadRows>(in + k * kRowStride);
      const auto weight = load_pack<ThreadOutputs>(slice + k * kSliceStride);
#pragma unroll
      for (int n = 0; n < ThreadOutputs; ++n) {
#pragma unroll
        for (int r = 0; r < ThreadRows; ++r) {
          T& sum = sums[n].values[r];
          sum = DeviceMath<T>::fma(weight.values[n], feature.values[r], sum);
        }
      }
    }
  }

  static SENSORSERVE_INLINE void activate(int activation, Sums& sums) {
    Activations::visit(activation, [&](auto formula) {
#pragma unroll
      for (int n = 0; n < ThreadOutputs; ++n) {
#pragma unroll
        for (int r = 0; r < ThreadRows; ++r)
          sums[n].values[r] = formula.forward(DeviceMath<T>{}, sums[n].values[r]);
      }
    });
  }
};

}  // namespace sensorserve::cuda
