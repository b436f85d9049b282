// Sums over the middle dimension. A block takes one part of up to 32 neighbouring columns, so that
// a warp's loads are contiguous, and its other threads spread down the rows.
#include "cuda/device.cuh"
#include "cuda/launch.cuh"

namespace sensorserve::cuda {
namespace {

template <typename T>
__global__ void __launch_bounds__(kThreads)
    sum_kernel(const __grid_constant__ Sum job, int columns, int64_t tasks) {
  T* const warps = reinterpret_cast<T*>(shared_memory);  // [warp][lane]
  const int64_t across = ceil_div(job.inner, columns), parts = job.parts();
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    const int64_t slice = task / across, column = task % across * columns + threadIdx.x % columns;
    const int64_t first = slice % parts * job.part_length;
    const int64_t end = column < job.inner ? smaller(job.length, first + job.part_length) : 0;
    const int64_t origin = slice / parts * job.length * job.inner + column;
    T sum = 0;
    with_elements<T>(job.x, [&](auto* x) {
      for (int64_t j = first + threadIdx.x / columns; j < end; j += kThreads / columns) {
        sum += widen(x[origin + j * job.inner]);
      }
    });
    warps[threadIdx.x] = sum = across_lanes(sum, columns, kWarp, Plus{});
    __syncthreads();  // Every warp's sums are there.
    if (threadIdx.x < columns && column < job.inner) {
      for (int w = 1; w < kThreads / kWarp; ++w) sum += warps[w * kWarp + threadIdx.x];
      store(job.y, slice * job.inner + column, sum * T(job.scale));
    }
    __syncthreads();  // The next task may overwrite them.
  }
}

}  // namespace

void run(const Sum& job, Stream stream) {
  int columns = 1;
  while (columns < smaller(job.inner, kWarp)) columns *= 2;
  const int64_t tasks = job.outer * job.parts() * ceil_div(job.inner, columns);
  with_compute_type(job.y.dtype, [&](auto zero) {
    launch(sum_kernel<decltype(zero)>, tasks, kThreads, kThreads * sizeof zero, stream, job,
           columns, tasks);
  });
}

}  // namespace sensorserve::cuda
