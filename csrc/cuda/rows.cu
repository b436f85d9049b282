// The row kernel. A warp takes a short row and reduces with shuffles alone; a block takes a long
// one. A formula's later passes find the row in the cache.
#include "cuda/device.cuh"
#include "cuda/launch.cuh"

namespace sensorserve::cuda {
namespace {

constexpr int64_t kLongestWarpRow = 1024;

// The `row` of math/rows.h, as one of the threads that share it sees it.
template <typename T>
struct Row {
  const Rows& job;
  int64_t index, width;
  int thread, threads;
  int64_t part;

  SENSORSERVE_INLINE T first(int i) const { return at(0)(i); }
  SENSORSERVE_INLINE bool has(int i) const { return job.inputs[i].array.data != nullptr; }

  template <typename F>
  SENSORSERVE_INLINE T max(F f) const {
    return reduce(f, -INFINITY, Larger{});
  }

  template <typename F>
  SENSORSERVE_INLINE T sum(F f) const {
    return reduce(f, 0, Plus{});
  }

  template <typename F>
  SENSORSERVE_INLINE void write(F f) const {
    for (int64_t i = thread; i < width; i += threads)
      store<T>(job.output, index * width + i, f(at(i)));
  }

  // A thread has the same columns in every row of the part.
  template <typename F, typename G, typename H>
  SENSORSERVE_INLINE void write_and_sum(F f, G g, H h) const {
    write(f);
    if (!job.column_sums[0].data) return;
    T* const first = static_cast<T*>(job.column_sums[0].data) + part * width;
    T* const second = static_cast<T*>(job.column_sums[1].data) + part * width;
    const bool starts = index == part * job.part_rows;
    for (int64_t i = thread; i < width; i += threads) {
      first[i] = (starts ? 0 : first[i]) + g(at(i));
      second[i] = (starts ? 0 : second[i]) + h(at(i));
    }
  }

  // It evaluates f twice, since a 16-bit output could not hold it in between.
  template <typename F>
  SENSORSERVE_INLINE void write_shares(F f, T total) const {
    const T factor = total / sum(f);
    write([=](auto at) { return f(at) * factor; });
  }

  SENSORSERVE_INLINE void write_result(T value) const {
    if (thread == 0) store(job.output, index, value);
  }

  struct Place {
    const Rows& job;
    int64_t row, column;
    SENSORSERVE_INLINE T operator()(int i) const {
      return load<T>(job.inputs[i].array, row * job.inputs[i].stride + column);
    }
  };
  SENSORSERVE_INLINE Place at(int64_t column) const { return {job, index, column}; }

  template <typename F, typename Combine>
  SENSORSERVE_INLINE T reduce(F f, T identity, Combine combine) const {
    // Runs of values are combined in double, so that a long row does not swamp its last terms.
    double total = identity;
    for (int64_t i = thread; i < width;) {
      T run = identity;
      for (const int64_t end = smaller(width, i + 32 * threads); i < end; i += threads)
        run = combine(run, f(at(i)));
      total = combine(total, double{run});
    }
    T value = across_lanes(T(total), 1, kWarp, combine);
    if (threads == kWarp) return value;
    T* const warps = reinterpret_cast<T*>(shared_memory);
    if (thread % kWarp == 0) warps[thread / kWarp] = value;
    __syncthreads();  // Every warp's value is there.
    value = warps[0];
    for (int w = 1; w < kThreads / kWarp; ++w) value = combine(value, warps[w]);
    __syncthreads();  // The next reduction may overwrite them.
    return value;
  }
};

template <typename Formula, typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    rows_kernel(const __grid_constant__ Rows job, int row_threads) {
  const int block_parts = kThreads / row_threads;
  const int64_t first = int64_t{blockIdx.x} * block_parts + threadIdx.x / row_threads;
  Row<T> row{job, 0, job.width, static_cast<int>(threadIdx.x % row_threads), row_threads, first};
  for (; row.part * job.part_rows < job.rows; row.part += int64_t{gridDim.x} * block_parts) {
    row.index = row.part * job.part_rows;
    for (; row.index < smaller(job.rows, (row.part + 1) * job.part_rows); ++row.index) {
      Formula::run(DeviceMath<T>{{T(job.scalar)}}, row);
    }
  }
}

}  // namespace

void run(const Rows& job, Stream stream) {
  const int row_threads = job.width <= kLongestWarpRow ? kWarp : kThreads;
  with_compute_type(job.output.dtype, [&](auto zero) {
    using T = decltype(zero);
    job.with_formula([&](auto formula) {
      launch(rows_kernel<decltype(formula), T>, ceil_div(job.parts(), kThreads / row_threads),
             kThreads, kThreads / kWarp * sizeof(T), stream, job, row_threads);
    });
  });
}

}  // namespace sensorserve::cuda
