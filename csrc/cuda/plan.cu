// A whole plan in one launch. The blocks are persistent: each takes one tile of rows after another
// through every step. plan_layout.cuh says where a block keeps its values.
#include "cuda/plan_sequence.cuh"
#include "cuda/plan_trees.cuh"
#include "math/mlp_plan.h"

namespace sensorserve::cuda {
namespace {

// Code travels among a kernel's parameters. A launch takes its own copy of those, as does a CUDA
// graph, so the host neither waits nor has to keep anything.
template <int Size>
struct Words {
  static constexpr int kSize = Size;
  int count;
  int32_t values[Size];
};
using ShortCode = Words<kShortCode>;
using CodePiece = Words<1000>;

// The layers of a plan whose constants are not packed.
struct StoredLayers {
  int count;
  DType dtype;
  struct {
    const void *weight, *bias;
    int inputs, width, first;  // `first` is its place among the constants.
  } layers[kMaxLayers];

  // Its `threads` share the work.
  template <typename T>
  SENSORSERVE_INLINE void pack(T* constants, int thread, int threads) const {
#pragma unroll 1
    for (int number = 0; number < count; ++number) {
      const auto& layer = layers[number];
      const unsigned inputs = layer.inputs, weights = padded(layer.width) * inputs;
#pragma unroll 2
      for (unsigned i = thread; i < weights + padded(layer.width); i += threads) {
        const int line = i / kPanel, k = line % inputs;
        const int n = i < weights ? line / inputs * kPanel + i % kPanel : i - weights;
        const Input from{i < weights ? layer.weight : layer.bias, dtype};
        constants[layer.first + i] =
            n < layer.width ? load<T>(from, i < weights ? n * inputs + k : n) : T(0);
      }
    }
  }
};

struct Job {
  Plan plan;  // With its code on the device, unless that is short.
  Layout layout;
  void* tiles;  // Each block's global values.
  StoredLayers stored;
  ShortCode code;
};

__global__ void __launch_bounds__(kThreads)
    code_kernel(const __grid_constant__ CodePiece piece, int32_t* to) {
  for (int i = threadIdx.x; i < piece.count; i += kThreads) to[i] = piece.values[i];
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    pack_kernel(const __grid_constant__ StoredLayers stored, T* constants) {
  stored.pack(constants, blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
}

template <typename T>
SENSORSERVE_INLINE void copy_constants(const Plan& plan, T* to, int thread, int threads) {
  const T* const from = static_cast<const T*>(plan.constants);
  const int count = plan.constant_count, whole = count & -kQuad;
#pragma unroll 4
  for (int i = thread * kQuad; i < whole; i += threads * kQuad) {
    store_pack(to + i, load_pack<kQuad>(from + i));
  }
  if (whole + thread < count) to[whole + thread] = from[whole + thread];
}

// Returns this block's tile, after copying the code and the constants that it keeps.
template <typename T>
SENSORSERVE_INLINE Tile<T> set_up(const Job& job) {
  const Layout& layout = job.layout;
  T* const shared =
      reinterpret_cast<T*>(shared_memory) + (layout.code + layout.weights + layout.constants);
  T* const global = static_cast<T*>(job.tiles) + blockIdx.x * layout.global_values();
  Tile<T> tile{job.plan, layout,
               layout.shared_slots ? shared + (layout.shared_states ? layout.states : 0)
                                   : global + (layout.shared_states ? 0 : layout.states),
               layout.shared_states ? shared : global};
  if (layout.code) {
    int32_t* const code = reinterpret_cast<int32_t*>(shared_memory);
    for (int i = threadIdx.x; i < job.plan.code_size; i += layout.threads) {
      code[i] = job.code.count ? job.code.values[i] : job.plan.code[i];
    }
    tile.plan.code = code;
  }
  if (layout.constants) {
    T* const constants = tile.weights() + layout.weights;
    job.stored.count ? job.stored.pack(constants, threadIdx.x, layout.threads)
                     : copy_constants(job.plan, constants, threadIdx.x, layout.threads);
    tile.plan.constants = constants;
  }
  return tile;
}

constexpr int kRelu = Activations::position<Relu>(), kAdd = Functions::position<function::Add>();

// Runs a linear step up to its ReLU, or a scan. They share one copy of the product's long code.
template <typename T>
SENSORSERVE_INLINE void run_products(const Step& step, const Tile<T>& tile) {
  const bool is_scan = step.kind == StepKind::scan;
  auto scan = [&] { return Scan<T>{step, tile.plan.operands(step), tile}; };
  auto layer = [&]() -> Linear<T> {
    const Operand* const operands = tile.plan.operands(step);
    return {tile.at(operands[1]),
            operands[0].length,
            step.size,
            step.size,
            operands[0].count << tile.layout.log_rows,
            step.function == kRelu ? T(0) : T(-INFINITY),
            operands,
            step.operand_count - 3};
  };
  if (is_scan) scan().start();
#pragma unroll 1
  for (int time = 0; time < (is_scan ? scan().times() : 1); ++time) {
    if (is_scan) __syncthreads();  // Each row's h is complete.
    multiply(is_scan ? scan().linear() : layer(), tile);
    if (!is_scan) break;
    __syncthreads();  // So are the sums of its gates.
    scan().advance(time);
  }
}

template <typename T>
SENSORSERVE_INLINE void run_step(const Step& step, const Tile<T>& tile) {
  const StepKind kind = step.kind;
  if (kind == StepKind::linear || kind == StepKind::scan) run_products(step, tile);
  const Operand* const operands = tile.plan.operands(step);
  int function = step.function;
  switch (kind) {
    case StepKind::scan:
      return;
    case StepKind::linear:  // An addend, or any other activation, is a map in place.
      if (operands[2].count) function = kAdd;
      if (function == kNoActivation || function == kRelu) return;
      __syncthreads();  // The sums are complete.
      [[fallthrough]];
    case StepKind::map:
      return Steps<T>::map(function, operands[0], operands[kind == StepKind::map], operands + 2,
                           tile);
    case StepKind::fold:
    case StepKind::layer_norm:
    case StepKind::softmax:
      return Steps<T>::by_teams(step, operands, tile);
    case StepKind::product:
      return MatrixSteps<T>::product(step, operands, tile);
    case StepKind::attention:
      return MatrixSteps<T>::attention(step, operands, tile);
    case StepKind::trees:
      return walk_trees(step, operands, tile);
    default:
      return Steps<T>::by_values(step, operands, tile);
  }
}

// The bound leaves registers for three of the smaller blocks.
template <typename T>
__global__ void __launch_bounds__(3 * kTileThreads, 1)
    plan_kernel(const __grid_constant__ Job job) {
  const Tile<T> tile = set_up<T>(job);
  const Plan& plan = job.plan;
  for (int64_t first = int64_t{blockIdx.x} * tile.rows(); first < plan.rows;
       first += int64_t{gridDim.x} * tile.rows()) {
    tile.read(plan.x + first * plan.inputs, smaller(tile.rows(), plan.rows - first));
#pragma unroll 1
    for (int i = 0;; ++i) {
      __syncthreads();  // What has been written so far is complete.
      if (i == plan.step_count) break;
      run_step(tile.plan.steps()[i], tile);
    }
    tile.write(plan.y + first * plan.outputs, smaller(tile.rows(), plan.rows - first));
  }
}

// The bytes of each part of the workspace, in order.
struct Workspace {
  int64_t tiles, constants, code;

  Workspace(const Plan& plan, const Planner& planner, bool has_code)
      : tiles(planner.global_bytes()),
        constants(plan.layers && !planner.layout().constants
                      ? plan.constant_count * element_bytes(compute_dtype(plan.x.dtype))
                      : 0),
        code(has_code || plan.code_size <= kShortCode ? 0 : plan.code_size * 4) {}
};

// Returns the plan's code from `first` on, as far as it fits.
template <typename Piece>
Piece piece_of(const Plan& plan, int64_t first) {
  Piece piece{static_cast<int>(smaller(Piece::kSize, plan.code_size - first))};
  std::copy_n(plan.code + first, piece.count, piece.values);
  return piece;
}

StoredLayers stored_layers(const Plan& plan) {
  StoredLayers stored{0, plan.x.dtype};
  for (const Step* step = plan.steps(); step != plan.steps() + plan.step_count; ++step) {
    if (!plan.layers || step->kind != StepKind::linear) continue;
    const Operand* const operands = plan.operands(*step);
    const Layer& layer = plan.layers[stored.count];
    stored.layers[stored.count++] = {layer.weight.data, layer.bias.data, step->size,
                                     operands[0].length, ~plan.code[operands[1].first]};
  }
  return stored;
}

template <typename T>
void forward(const Plan& plan, PlanMemory memory, Stream stream) {
  const Planner planner(plan);
  const Workspace parts(plan, planner, memory.code);
  char* const after_tiles = static_cast<char*>(memory.workspace) + parts.tiles;
  Job job{plan, planner.layout(), memory.workspace, stored_layers(plan)};
  job.plan.code = memory.code;
  if (plan.code_size <= kShortCode) job.code = piece_of<ShortCode>(plan, 0);
  if (parts.code) {
    int32_t* const code = reinterpret_cast<int32_t*>(after_tiles + parts.constants);
    for (int64_t first = 0; first < plan.code_size; first += CodePiece::kSize) {
      launch(code_kernel, 1, kThreads, 0, stream, piece_of<CodePiece>(plan, first), code + first);
    }
    job.plan.code = code;
  }
  if (parts.constants) {
    T* const constants = reinterpret_cast<T*>(after_tiles);
    launch(pack_kernel<T>, 4 * multiprocessors(), kThreads, 0, stream, job.stored, constants);
    job.plan.constants = constants;
  }
  launch(plan_kernel<T>, planner.blocks(plan_kernel<T>), job.layout.threads, planner.shared_bytes(),
         stream, job);
}

}  // namespace

int64_t workspace_bytes(const Plan& plan, bool has_code) {
  const Workspace parts(plan, Planner(plan), has_code);
  return parts.tiles + parts.constants + parts.code;
}

void run(const Plan& plan, PlanMemory memory, Stream stream) {
  with_compute_type(plan.x.dtype,
                    [&](auto zero) { forward<decltype(zero)>(plan, memory, stream); });
}

}  // namespace sensorserve::cuda
