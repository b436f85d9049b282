// A whole row program in one launch. A block takes a tile of rows through every step, with the
// slots in shared memory, so global memory sees only the input, the constants and the output.
#include "cuda/launch.cuh"
#include "cuda/program_linear.cuh"
#include "cuda/program_steps.cuh"

namespace sensorserve::cuda {
namespace {

// A block has Rows rows. In a linear step, a thread sums ThreadRows x ThreadOutputs values at once.
template <typename T, int Rows, int ThreadRows, int ThreadOutputs>
struct Tile {
  static constexpr int kRows = Rows;
  using Linear = LinearStep<T, Rows, ThreadRows, ThreadOutputs>;
  static constexpr int kRowStride = Linear::kRowStride;

  static size_t shared_bytes(const Program& job) {
    return sizeof(T) * (Linear::kSliceSize + kRowStride * job.slots);
  }

  // x: [rows, width] -> slots: [width][kRowStride]. Rows past the last are zero.
  static SENSORSERVE_INLINE void read(Input x, int rows, int width, T* slots) {
    for (int i = threadIdx.x; i < Rows * width; i += kThreads) {
      slots[i % width * kRowStride + i / width] = i < rows * width ? load<T>(x, i) : T(0);
    }
  }

  // slots: [width][kRowStride] -> y: [rows, width].
  static SENSORSERVE_INLINE void write(const T* slots, int rows, int width, Output y) {
    for (int i = threadIdx.x; i < rows * width; i += kThreads) {
      store(y, i, slots[i % width * kRowStride + i / width]);
    }
  }

  // Each kind of step has a barrier before it touches the slots.
  static SENSORSERVE_INLINE void run(const Program& job, const Step& step, T* slice, T* slots) {
    if (step.kind == StepKind::linear) return Linear::run(job, step, slice, slots);
    __syncthreads();  // The step before is complete.
    Steps<T, Rows, kRowStride>::run(step, slots);
  }
};

template <typename Shape, typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 2 : 1)
    program_kernel(const __grid_constant__ Program job) {
  T* const slice = reinterpret_cast<T*>(shared_memory);
  T* const slots = slice + Shape::Linear::kSliceSize;
  const int64_t rows = job.rows, stride = int64_t{gridDim.x} * Shape::kRows;
  for (int64_t first = int64_t{blockIdx.x} * Shape::kRows; first < rows; first += stride) {
    const int count = smaller(Shape::kRows, rows - first), outputs = job.last().width;
    Shape::read(job.x + first * job.inputs, count, job.inputs, slots);
    for (int i = 0; i < job.step_count; ++i) Shape::run(job, job.steps[i], slice, slots);
    __syncthreads();  // The last step's outputs are complete.
    Shape::write(slots + job.last().to * Shape::kRowStride, count, outputs,
                 job.y + first * outputs);
    __syncthreads();  // The next tile may overwrite them.
  }
}

template <typename T>
void forward(const Program& job, Stream stream) {
  // A taller tile reuses each weight more often. Take the tallest that fits in shared memory and
  // still gives half of the multiprocessors a block.
  auto suits = [&](auto shape) {
    return shape.shared_bytes(job) <= max_shared_bytes() &&
           2 * job.rows >= int64_t{shape.kRows} * multiprocessors();
  };
  auto run = [&](auto shape) {
    launch(program_kernel<decltype(shape), T>, ceil_div(job.rows, shape.kRows), kThreads,
           shape.shared_bytes(job), stream, job);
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

void run(const Program& job, Stream stream) {
  with_compute_type(job.x.dtype, [&](auto zero) { forward<decltype(zero)>(job, stream); });
}

}  // namespace sensorserve::cuda
