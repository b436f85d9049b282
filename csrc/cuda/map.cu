// The elementwise kernel. A thread takes four neighbouring elements, in one access per operand
// where that operand is dense and aligned.
#include "cuda/device.cuh"
#include "cuda/launch.cuh"

namespace sensorserve::cuda {
namespace {

constexpr int kPack = 4;

template <typename E>
SENSORSERVE_INLINE bool packs(const E* elements, int count) {
  return count == kPack && reinterpret_cast<uintptr_t>(elements) % alignof(Pack<E, kPack>) == 0;
}

template <typename T>
SENSORSERVE_INLINE void gather(const Map& job, const Map::Operand& operand, int64_t first,
                               int count, T (&values)[kPack]) {
  if (operand.strided) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      values[i] = i < count ? load<T>(operand.array, job.offset(operand, first + i)) : T(0);
    }
    return;
  }
  with_elements<T>(operand.array + first, [&](auto* elements) {
    if (packs(elements, count)) {
      const auto pack = load_pack<kPack>(elements);
#pragma unroll
      for (int i = 0; i < kPack; ++i) values[i] = widen(pack.values[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kPack; ++i) values[i] = i < count ? widen(elements[i]) : T(0);
    }
  });
}

template <typename T>
SENSORSERVE_INLINE void scatter(Output to, int count, const T (&values)[kPack]) {
  with_elements<T>(to, [&](auto* elements) {
    Pack<std::remove_pointer_t<decltype(elements)>, kPack> pack;
#pragma unroll
    for (int i = 0; i < kPack; ++i) narrow(values[i], pack.values[i]);
    if (packs(elements, count)) return store_pack(elements, pack);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < count) elements[i] = pack.values[i];
    }
  });
}

template <typename D, typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    map_kernel(const __grid_constant__ Map job) {
  const DeviceMath<T> m{{T(job.scalars[0]), T(job.scalars[1])}};
  const int64_t stride = int64_t{gridDim.x} * kThreads * kPack;
  int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kPack;
  for (; first < job.count; first += stride) {
    const int count = smaller(kPack, job.count - first);
    T values[D::kArity][kPack], results[kPack];
#pragma unroll
    for (int j = 0; j < D::kArity; ++j) gather(job, job.inputs[j], first, count, values[j]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      T in[D::kArity];
#pragma unroll
      for (int j = 0; j < D::kArity; ++j) in[j] = values[j][i];
      results[i] = D::apply(m, in);
    }
    scatter(job.output + first, count, results);
  }
}

}  // namespace

void run(const Map& job, Stream stream) {
  with_compute_type(job.output.dtype, [&](auto zero) {
    using T = decltype(zero);
    job.with_direction([&](auto direction) {
      launch(map_kernel<decltype(direction), T>, ceil_div(job.count, kThreads * kPack), kThreads, 0,
             stream, job);
    });
  });
}

}  // namespace sensorserve::cuda
