// The row kernel. A warp takes a short row and reduces with shuffles alone; a block takes a long
// one. A thread takes four neighbouring values at a time, and a formula's later passes find the row
// in the cache.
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

  SENSORSERVE_INLINE T first(int i) const { return load<T>(start(i), 0); }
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
    for (int64_t column = thread * kPack; column < width; column += threads * kPack) {
      T results[kPack];
      const int count = each_place(column, [&](int j, Place at) { results[j] = f(at); });
      store_values(job.output + (index * width + column), count, results);
    }
  }

  // A thread has the same columns in every row of the part.
  template <typename F, typename G, typename H>
  SENSORSERVE_INLINE void write_and_sum(F f, G g, H h) const {
    write(f);
    if (!job.column_sums[0].data) return;
    T* const first = static_cast<T*>(job.column_sums[0].data) + part * width;
    T* const second = static_cast<T*>(job.column_sums[1].data) + part * width;
    const bool starts = index == part * job.part_rows;
    for (int64_t column = thread * kPack; column < width; column += threads * kPack) {
      each_place(column, [&](int j, Place at) {
        if (const int64_t i = column + j; i < width) {
          first[i] = (starts ? 0 : first[i]) + g(at);
          second[i] = (starts ? 0 : second[i]) + h(at);
        }
      });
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

  SENSORSERVE_INLINE Input start(int i) const {
    return job.inputs[i].array + index * job.inputs[i].stride;
  }

  struct Place {
    T values[Rows::kMaxInputs];
    SENSORSERVE_INLINE T operator()(int i) const { return values[i]; }
  };

  // Calls visit(j, at) for a pack of columns, and returns how many of them lie in the row. The
  // compiler drops the loads of inputs that the formula does not read.
  template <typename Visit>
  SENSORSERVE_INLINE int each_place(int64_t column, Visit visit) const {
    const int count = smaller(kPack, width - column);
    T values[Rows::kMaxInputs][kPack] = {};
#pragma unroll
    for (int i = 0; i < Rows::kMaxInputs; ++i) {
      if (has(i) && job.inputs[i].width == width) load_values(start(i) + column, count, values[i]);
    }
#pragma unroll
    for (int j = 0; j < kPack; ++j) visit(j, Place{{values[0][j], values[1][j], values[2][j]}});
    return count;
  }

  template <typename F, typename Combine>
  SENSORSERVE_INLINE T reduce(F f, T identity, Combine combine) const {
    // Runs of values are combined in double, so that a long row does not swamp its last terms.
    double total = identity;
    for (int64_t column = thread * kPack; column < width;) {
      T run = identity;
      const int64_t end = smaller(width, column + 32 * threads);
#pragma unroll 1
      for (; column < end; column += threads * kPack) {
        each_place(column,
                   [&](int j, Place at) { run = column + j < width ? combine(run, f(at)) : run; });
      }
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
      Formula::run(DeviceMath<T>{{}, {T(job.scalar)}}, row);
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
