// The whole network in one launch. A block takes a tile of rows through every layer, with the
// activations in shared memory, so global memory sees only the input, the weights and the output.
//
// Each layer is a tiled matrix product. A slice of the weights is staged in shared memory while the
// next slice is already on its way to registers, and each thread keeps a small block of sums in
// registers. It uses FP32 FMA, not tensor cores: TF32 keeps only three decimal digits of a reading.
#include "cuda/device.cuh"
#include "cuda/launch.cuh"

namespace sensorserve::cuda {
namespace {

// A block has Rows rows, and a thread sums ThreadRows x ThreadOutputs values at a time.
template <typename T, int Rows, int ThreadRows, int ThreadOutputs>
struct Tile {
  static constexpr int kRows = Rows;
  static constexpr int kRowGroups = Rows / ThreadRows;
  // A weight slice: the outputs that the block computes at once, by 64 bytes of inputs.
  static constexpr int kSliceOutputs = kThreads / kRowGroups * ThreadOutputs;
  static constexpr int kSliceInputs = 64 / sizeof(T);
  static constexpr int kFetches = kSliceOutputs * kSliceInputs / kThreads;
  // Shared arrays are stored transposed. The padding spreads the transposing writes over the banks
  // and keeps packs aligned.
  static constexpr int kPadding = 16 / sizeof(T);
  static constexpr int kSliceStride = kSliceOutputs + kPadding;
  static constexpr int kRowStride = Rows + (kRowGroups > 1 ? kPadding : 0);
  static constexpr int kSliceSize = kSliceInputs * kSliceStride;

  using Sums = Pack<T, ThreadRows>[ThreadOutputs];

  static size_t shared_bytes(const Mlp& mlp) {
    return sizeof(T) * (kSliceSize + kRowStride * (mlp.buffer_width(0) + mlp.buffer_width(1)));
  }

  // x: [rows, inputs] -> buffer: [inputs][kRowStride]. Rows past the last are zero.
  static SENSORSERVE_INLINE void read(const Mlp& mlp, Input x, int rows, T* buffer) {
    const int width = mlp.inputs();
    for (int i = threadIdx.x; i < Rows * width; i += kThreads) {
      T value = i < rows * width ? load<T>(x, i) : T(0);
      if (mlp.activate_input) {
        value = activated(mlp.activation, value);
      }
      buffer[i % width * kRowStride + i / width] = value;
    }
  }

  // buffer: [width][kRowStride] -> y: [rows, width].
  static SENSORSERVE_INLINE void write(const T* buffer, int rows, int width, Output y) {
    for (int i = threadIdx.x; i < rows * width; i += kThreads) {
      store(y, i, buffer[i % width * kRowStride + i / width]);
    }
  }

  // This thread's share of the weight slice that starts at output n0 and input k0.
  static SENSORSERVE_INLINE void fetch(const Layer& layer, int n0, int k0, T (&share)[kFetches]) {
    const int k = k0 + threadIdx.x % kSliceInputs;
    with_elements<T>(layer.weight, [&](auto* weight) {
#pragma unroll
      for (int i = 0; i < kFetches; ++i) {
        const int n = n0 + (i * kThreads + threadIdx.x) / kSliceInputs;
        share[i] =
            n < layer.outputs && k < layer.inputs ? widen(weight[n * layer.inputs + k]) : T(0);
      }
    });
  }

  // slice: [kSliceInputs][kSliceStride].
  static SENSORSERVE_INLINE void stage(const T (&share)[kFetches], T* slice) {
#pragma unroll
    for (int i = 0; i < kFetches; ++i) {
      const int n = (i * kThreads + threadIdx.x) / kSliceInputs;
      slice[threadIdx.x % kSliceInputs * kSliceStride + n] = share[i];
    }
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

  // in: [inputs][kRowStride] -> out: [outputs][kRowStride]. Its first barrier comes before it reads
  // `in` or writes `out`, so the caller needs none between layers.
  static SENSORSERVE_INLINE void layer_forward(const Mlp& mlp, int index, const T* in, T* slice,
                                               T* out) {
    const Layer layer = mlp.layers[index];
    const int row = threadIdx.x % kRowGroups * ThreadRows;
    const int column = threadIdx.x / kRowGroups * ThreadOutputs;
    for (int n0 = 0; n0 < layer.outputs; n0 += kSliceOutputs) {
      const int owned = layer.outputs - (n0 + column);  // Whole warps rest in a narrow layer.
      T share[kFetches];
      fetch(layer, n0, 0, share);
      Sums sums;
#pragma unroll
      for (int n = 0; n < ThreadOutputs; ++n) {
        const T bias = n < owned ? load<T>(layer.bias, n0 + column + n) : T(0);
#pragma unroll
        for (int r = 0; r < ThreadRows; ++r) sums[n].values[r] = bias;
      }
      for (int k0 = 0; k0 < layer.inputs; k0 += kSliceInputs) {
        const int left = layer.inputs - k0;
        stage(share, slice);
        __syncthreads();  // The slice is complete.
        if (left > kSliceInputs) fetch(layer, n0, k0 + kSliceInputs, share);
        if (owned > 0) {
          const int count = left < kSliceInputs ? left : kSliceInputs;
          accumulate(in + k0 * kRowStride + row, slice + column, count, sums);
        }
        __syncthreads();  // The slice may be overwritten.
      }
      if (owned > 0 && index + 1 < mlp.depth) activate(mlp.activation, sums);
#pragma unroll
      for (int n = 0; n < ThreadOutputs; ++n) {
        if (n < owned) store_pack(out + (n0 + column + n) * kRowStride + row, sums[n]);
      }
    }
  }
};

template <typename Shape, typename T>
__global__ void __launch_bounds__(kThreads)
    mlp_kernel(const __grid_constant__ Mlp mlp, int first_buffer_width) {
  T* const slice = reinterpret_cast<T*>(shared_memory);
  const int64_t rows = mlp.rows, stride = int64_t{gridDim.x} * Shape::kRows;
  for (int64_t first = int64_t{blockIdx.x} * Shape::kRows; first < rows; first += stride) {
    const int count = smaller(Shape::kRows, rows - first);
    T* in = slice + Shape::kSliceSize;
    T* out = in + first_buffer_width * Shape::kRowStride;
    Shape::read(mlp, mlp.x + first * mlp.inputs(), count, in);
    for (int i = 0; i < mlp.depth; ++i) {
      Shape::layer_forward(mlp, i, in, slice, out);
      T* const spent = in;
      in = out;
      out = spent;
    }
    __syncthreads();  // The last layer's outputs are complete.
    Shape::write(in, count, mlp.outputs(), mlp.y + first * mlp.outputs());
    __syncthreads();  // The next tile may overwrite them.
  }
}

template <typename T>
void forward(const Mlp& mlp, Stream stream) {
  // A taller tile reuses each weight more often. Take the tallest that fits in shared memory and
  // still gives half of the multiprocessors a block.
  auto suits = [&](auto shape) {
    return shape.shared_bytes(mlp) <= max_shared_bytes() &&
           2 * mlp.rows >= int64_t{shape.kRows} * multiprocessors();
  };
  auto run = [&](auto shape) {
    launch(mlp_kernel<decltype(shape), T>, ceil_div(mlp.rows, shape.kRows), kThreads,
           shape.shared_bytes(mlp), stream, mlp, mlp.buffer_width(0));
  };
  constexpr int kFewRows = 16 / sizeof(T);
  if (Tile<T, 64, 4, 4> tall; suits(tall)) {
    run(tall);
  } else if (Tile<T, 16, 4, 2> medium; suits(medium)) {
    run(medium);
  } else {
    run(Tile<T, kFewRows, kFewRows, 1>{});
  }
}

}  // namespace

void run(const Mlp& job, Stream stream) {
  with_compute_type(job.x.dtype, [&](auto zero) { forward<decltype(zero)>(job, stream); });
}

}  // namespace sensorserve::cuda
