// Batched matrix products, one tile of one product to a block, with the bias and the activation
// applied in registers.
#include "cuda/launch.cuh"
#include "cuda/product.cuh"

namespace sensorserve::cuda {
namespace {

template <typename T>
__global__ void __launch_bounds__(kThreads)
    gemm_kernel(const __grid_constant__ Gemm job, int64_t tasks) {
  const int64_t across = ceil_div(job.n, kTile), down = ceil_div(job.m, kTile), parts = job.parts();
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    const int64_t j = task % across * kTile, i = task / across % down * kTile;
    const int64_t slice = task / across / down, batch = slice / parts,
                  k = slice % parts * job.part_depth;
    Patch<T> sums;
    Product<T>::add({job.a.from(batch, i, k), job.m - i},
                    {job.b.from(batch, k, j).transposed(), job.n - j},
                    smaller(job.part_depth, job.k - k), sums);
    if (job.bias.data) {
      sums.each([&](T& sum, int, int c) {
        if (j + sums.column() + c < job.n) sum += load<T>(job.bias, j + sums.column() + c);
      });
    }
    Activations::visit(job.activation, [&](auto formula) {
      sums.each([&](T& sum, int, int) { sum = formula.forward(DeviceMath<T>{}, sum); });
    });
    sums.write(job.c + ((slice * job.m + i) * job.n + j), job.n, job.m - i, job.n - j);
  }
}

}  // namespace

void run(const Gemm& job, Stream stream) {
  const int64_t tasks = job.batches * job.parts() * ceil_div(job.m, kTile) * ceil_div(job.n, kTile);
  with_compute_type(job.c.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(gemm_kernel<T>, tasks, kThreads, Product<T>::kSharedValues * sizeof(T), stream, job,
           tasks);
  });
}

}  // namespace sensorserve::cuda
