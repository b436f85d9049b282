// Batched matrix products. A task is one block of one product's output, small enough for L2.
#include "cpu/activate.h"
#include "cpu/convert.h"
#include "cpu/kernels.h"
#include "cpu/packed_product.h"

namespace sensorserve::cpu {
namespace {

constexpr int64_t kBlockRows = 120, kBlockColumns = 256, kBlockDepth = kPanelDepth;

// The first [rows, columns] of a matrix, in the compute type.
template <typename T>
View<T> view(const Matrix& matrix, int64_t rows, int64_t columns, T* buffer) {
  if (matrix.array.dtype == kDType<T>) return {native<T>(matrix.array), matrix.row, matrix.column};
  const bool by_column = matrix.row == 1 && matrix.column != 1;  // Follow the memory.
  const Matrix lines = by_column ? matrix.transposed() : matrix;
  if (by_column) std::swap(rows, columns);
  for (int64_t i = 0; i < rows; ++i) {
    read(lines.array + i * lines.row, lines.column, columns, buffer + i * columns);
  }
  return by_column ? View<T>{buffer, 1, columns} : View<T>{buffer, columns, 1};
}

// Small products spend longer on being set up than on arithmetic, so they go in runs that fit L1.
// Returns false if the job is not of that kind.
template <typename T>
bool run_small(const Gemm& job, int64_t begin, int64_t end) {
  constexpr int64_t kRunElements = 4096;
  const int64_t run = kRunElements / (job.m * job.k + job.k * job.n + job.m * job.n);
  const bool one_task_each = job.m <= kBlockRows && job.n <= kBlockColumns && job.parts() == 1;
  const bool as_stored =
      job.a.array.dtype == kDType<T> && job.b.array.dtype == kDType<T> && job.c.dtype == kDType<T>;
  if (run < 2 || !one_task_each || !as_stored || job.bias.data || job.activation != kNoActivation)
    return false;
  for (int64_t batch = begin; batch < end; batch += run) {
    multiply<T>(job.m, job.n, job.k, view<T>(job.a.from(batch, 0, 0), job.m, job.k, nullptr),
                view<T>(job.b.from(batch, 0, 0), job.k, job.n, nullptr),
                {static_cast<T*>(job.c.data) + batch * job.m * job.n, job.n}, {},
                {smaller(run, end - batch), job.a.batch, job.b.batch, job.m * job.n});
  }
  return true;
}

template <typename T>
void run_tasks(const Gemm& job, int64_t begin, int64_t end) {
  if (run_small<T>(job, begin, end)) return;
  auto room = [](Input array, int64_t count) { return array.dtype == kDType<T> ? 0 : count; };
  const int64_t most_rows = smaller(job.m, kBlockRows),
                most_columns = smaller(job.n, kBlockColumns);
  const int64_t most_depth = smaller(job.k, kBlockDepth);
  const Scratch<T> a(room(job.a.array, most_rows * most_depth));
  const Scratch<T> b(room(job.b.array, most_depth * most_columns));
  const Scratch<T> c(room(job.c, most_rows * most_columns));
  // Tasks that lie one below the other run as one, so that b is packed once for them all.
  const int64_t most_merged = a.get() || c.get() ? 1 : 10;
  const PackedProduct<T> product(job.m, most_columns, most_depth);
  T bias[kBlockColumns];

  const int64_t across = ceil_div(job.n, kBlockColumns), down = ceil_div(job.m, kBlockRows);
  const int64_t parts = job.parts();
  for (int64_t task = begin, merged; task < end; task += merged) {
    merged = smaller(most_merged, smaller(end - task, down - task % down));
    const int64_t i = task % down * kBlockRows, j = task / down % across * kBlockColumns;
    const int64_t part = task / across / down % parts, batch = task / across / down / parts;
    const int64_t rows = smaller(merged * kBlockRows, job.m - i),
                  columns = smaller(kBlockColumns, job.n - j);
    const Output to = job.c + (((batch * parts + part) * job.m + i) * job.n + j);
    const Lines<T> sums{writable(to, c.get()), c.get() ? columns : job.n};
    Lines<const T> start{job.bias.data ? readable(job.bias + j, columns, bias) : nullptr, 0};
    const int64_t k_end = smaller(job.k, (part + 1) * job.part_depth);
    for (int64_t k = part * job.part_depth; k < k_end; k += kBlockDepth) {
      const int64_t depth = smaller(kBlockDepth, k_end - k);
      product.multiply(rows, columns, depth, view(job.a.from(batch, i, k), rows, depth, a.get()),
                       view(job.b.from(batch, k, j), depth, columns, b.get()), sums, start);
      start = {sums.data, sums.stride};
    }
    for (int64_t r = 0; r < rows && (c.get() || job.activation != kNoActivation); ++r) {
      activate(job.activation, sums.data + r * sums.stride, columns);
      commit(sums.data + r * sums.stride, columns, to + r * job.n);
    }
  }
}

}  // namespace

template <>
Tasks Kernel<kVariant, Gemm>::tasks(const Gemm& job) {
  return {job.batches * job.parts() * ceil_div(job.m, kBlockRows) * ceil_div(job.n, kBlockColumns),
          smaller(job.m, kBlockRows) * smaller(job.n, kBlockColumns) * job.part_depth + 500};
}

template <>
void Kernel<kVariant, Gemm>::run(const Gemm& job, int64_t begin, int64_t end) {
  with_compute_type(job.c.dtype, [&](auto zero) { run_tasks<decltype(zero)>(job, begin, end); });
}

}  // namespace sensorserve::cpu
