// A whole row program in one launch. The blocks are persistent: each takes one tile of rows after
// another through every step, with the slots in shared memory, and the constants too where they
// fit.
#include "cuda/launch.cuh"
#include "cuda/program_linear.cuh"
#include "cuda/program_steps.cuh"

namespace sensorserve::cuda {
namespace {

// Packs the constants of a job that is not packed. Its `threads` share the work.
template <typename T>
SENSORSERVE_INLINE void pack_constants(const Program& job, T* to, int thread, int threads) {
  for (int s = 0; s < job.step_count; to += job.steps[s++].constant_count()) {
    const Step& step = job.steps[s];
    const int weights = step.packed_weights(), count = step.constant_count();
#pragma unroll 4
    for (int i = thread; i < count; i += threads) {
      const int line = i / kPanel, k = line % step.inputs;
      const int n = i < weights ? line / step.inputs * kPanel + i % kPanel : i - weights;
      const Input from{i < weights ? step.constants : step.bias, job.x.dtype};
      to[i] = n < step.width ? load<T>(from, i < weights ? n * step.inputs + k : n) : T(0);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ Program job) {
  pack_constants(job, static_cast<T*>(job.room), blockIdx.x * kThreads + threadIdx.x,
                 gridDim.x * kThreads);
}

// `resident` is the number of constants, if they are to be kept in shared memory.
template <typename T, bool Resident>
__global__ void __launch_bounds__(kTileThreads, 2)
    program_kernel(const __grid_constant__ Program job, int log_rows, int resident) {
  T* const shared = reinterpret_cast<T*>(shared_memory);
  const T* const global = static_cast<const T*>(job.packed ? job.steps[0].constants : job.room);
  if (Resident && job.packed) {
#pragma unroll 4
    for (int i = threadIdx.x * kVector<T>; i < resident; i += kTileThreads * kVector<T>) {
      store_pack(shared + i, load_pack<kVector<T>>(global + i));
    }
  } else if (Resident) {
    pack_constants(job, shared, threadIdx.x, kTileThreads);
  }
  const Tile<T> tile{shared + resident, log_rows};
  const int64_t stride = int64_t{gridDim.x} << log_rows;
  for (int64_t first = int64_t{blockIdx.x} << log_rows; first < job.rows; first += stride) {
    const int count = smaller(tile.rows(), job.rows - first), outputs = job.last().width;
    tile.read(job.x + first * job.inputs, count, job.inputs);
    const T* constants = Resident ? shared : global;
    for (int i = 0; i < job.step_count; constants += job.steps[i++].constant_count()) {
      __syncthreads();  // The slots that this step reads are complete.
      if (job.steps[i].kind == StepKind::linear) {
        run_linear(job.steps[i], constants, tile);
      } else {
        Steps<T>::run(job.steps[i], constants, tile);
      }
    }
    __syncthreads();  // The last step's outputs are complete.
    tile.write(job.last().to, count, outputs, job.y + first * outputs);
    __syncthreads();  // The next tile may overwrite them.
  }
}

template <typename T>
void forward(const Program& job, Stream stream) {
  const int64_t processors = multiprocessors(), constants = job.constant_count();
  // Two blocks fit on a multiprocessor with this much each. CUDA keeps 1 KiB for every block.
  const size_t whole = max_shared_bytes(), half = whole / 2 - 1024;
  auto bytes = [&](int rows) { return sizeof(T) * job.slots * slot_stride<T>(rows); };
  int widest = 1;
  for (int i = 0; i < job.step_count; ++i) {
    if (job.steps[i].kind == StepKind::linear) widest = std::max<int>(widest, job.steps[i].width);
  }
  // A taller tile reuses each weight more often, until the largest patches fill the block. It must
  // also fit, and leave a tile for half of the multiprocessors.
  int log_rows = 7;
  for (; 1 << log_rows > kVector<T>; --log_rows) {
    const int rows = 1 << log_rows;
    const bool needed = rows <= 32 || rows / 2 * widest < 48 * kTileThreads;
    if (needed && bytes(rows) <= half && 2 * job.rows >= rows * processors) break;
  }
  const int64_t tiles = ceil_div(job.rows, 1 << log_rows);
  auto run = [&](auto kernel, int resident) {
    const size_t shared = bytes(1 << log_rows) + sizeof(T) * resident;
    const int64_t blocks =
        tiles <= processors ? tiles : processors * resident_blocks(kernel, kTileThreads, shared);
    launch(kernel, smaller(tiles, blocks), kTileThreads, shared, stream, job, log_rows, resident);
  };
  if constexpr (sizeof(T) == 4) {  // float64 is for checking, so it has one kernel.
    if (bytes(1 << log_rows) + sizeof(T) * constants <= (tiles <= processors ? whole : half)) {
      return run(program_kernel<T, true>, constants);
    }
  }
  if (!job.packed) launch(pack_kernel<T>, 4 * processors, kThreads, 0, stream, job);
  run(program_kernel<T, false>, 0);
}

}  // namespace

void run(const Program& job, Stream stream) {
  with_compute_type(job.x.dtype, [&](auto zero) { forward<decltype(zero)>(job, stream); });
}

}  // namespace sensorserve::cuda
