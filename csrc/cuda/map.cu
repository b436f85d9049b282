// The elementwise kernel. A thread takes four neighbouring elements, in one access per operand
// where that operand is dense and aligned.
#include "cuda/device.cuh"
#include "cuda/launch.cuh"

namespace sensorserve::cuda {
namespace {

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
  load_values(operand.array + first, count, values);
}

template <typename D, typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    map_kernel(const __grid_constant__ Map job) {
  const DeviceMath<T> m{{}, {T(job.scalars[0]), T(job.scalars[1])}};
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
    store_values(job.output + first, count, results);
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
