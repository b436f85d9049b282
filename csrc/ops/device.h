// Steps that several ops are made of, some of which take more than one job.
#pragma once

#include <algorithm>

#include "ops/backend.h"

namespace sensorserve::ops {

class Device : public Backend {
 public:
  explicit Device(const Tensor& like) : Backend(like), like_(like) {}

  // Memory in the compute type, for as long as this object lives. On CUDA the allocator does not
  // reuse it ahead of work already on the stream.
  Output scratch(int64_t count) {
    return output(scratch_.emplace_back(new_output(like_, {count}, true)));
  }

  void run_plan(const Plan& plan) {
#ifdef USE_CUDA
    const int64_t bytes = cuda::workspace_bytes(plan, false);
    const int64_t values = ceil_div(bytes, element_bytes(compute_dtype(plan.x.dtype)));
    cuda::run(plan, {nullptr, values ? scratch(values).data : nullptr}, stream());
#else
    run(plan);
#endif
  }

  // y: [outer, inner] = scale * the sum over the middle of x: [outer, length, inner]. None is zero.
  void sum(Input x, Output y, int64_t outer, int64_t length, int64_t inner, double scale = 1) {
    const int64_t part_length = inner < 16 ? 8192 / inner : 512;
    while (length > part_length) {
      const int64_t parts = ceil_div(length, part_length);
      const Output partial = scratch(outer * parts * inner);
      run(Sum{x, partial, outer, length, inner, part_length, 1});
      x = partial;
      length = parts;
    }
    run(Sum{x, y, outer, length, inner, length, scale});
  }

  // Runs a product with no bias or activation. A small but deep one, such as a weight's gradient
  // over a long batch, is taken in parts so that it fills the device.
  void multiply(Gemm job) {
    if (job.k < 2048 || job.batches * job.m * job.n > 65536) return run(job);
    const Output result = job.c;
    job.part_depth = 512 * ceil_div(job.k, 512 * 64);
    job.c = scratch(job.batches * job.parts() * job.m * job.n);
    run(job);
    sum(job.c, result, job.batches, job.parts(), job.m * job.n);
  }

  // Runs a row job, and gives its column sums over all the rows. Each total is [width].
  void run_with_column_sums(Rows job, const Output (&totals)[Rows::kColumnSums]) {
    job.part_rows = std::clamp<int64_t>(job.rows / 2048, kFewestPartRows, 512);
    for (Output& each : job.column_sums) each = scratch(job.parts() * job.width);
    run(job);
    for (int j = 0; j < Rows::kColumnSums; ++j) {
      sum(job.column_sums[j], totals[j], 1, job.parts(), job.width);
    }
  }

 private:
#ifdef USE_CUDA
  static constexpr int64_t kFewestPartRows = 4;  // It takes many warps to fill a GPU.
#else
  static constexpr int64_t kFewestPartRows = 32;
#endif

  const Tensor& like_;
  std::vector<Tensor> scratch_;
};

}  // namespace sensorserve::ops
