// Takes a tile of rows at a time through every step, so that activations never leave the cache.
#include "cpu/kernels.h"
#include "cpu/program_linear.h"
#include "cpu/program_steps.h"

namespace sensorserve::cpu {
namespace {

constexpr int64_t kTaskRows = 12;  // So that each thread's share is made of whole register blocks.

template <typename T>
void run_step(const Program& job, const Step& step, const Tile<T>& tile, T* staging) {
  using V = Vec<T>;
  switch (step.kind) {
    case StepKind::copy:
      if (step.activation == kNoActivation) Steps<T>::copy(step, tile);
      break;
    case StepKind::linear:
      LinearStep<T>::run(step, tile, job.x.dtype, staging);
      break;
    case StepKind::encode:
      Steps<T>::encode(step, tile);
      break;
    case StepKind::add:
      Steps<T>::combine(step, tile, [](V a, V b) { return a + b; });
      break;
    case StepKind::multiply:
      Steps<T>::combine(step, tile, [](V a, V b) { return a * b; });
      break;
    case StepKind::mean:
      Steps<T>::mean(step, tile);
      break;
    case StepKind::layer_norm:
      Steps<T>::layer_norm(step, tile);
      break;
    case StepKind::softmax:
      Steps<T>::softmax(step, tile);
  }
  Activations::visit(step.activation, [&](auto formula) {
    const int from = step.kind == StepKind::copy ? step.from : step.to;
    Steps<T>::template activate<decltype(formula)>(step, tile, from);
  });
}

template <typename T>
void move_rows(Lines<const T> from, Lines<T> to, int rows, int width) {
  if (width <= 2) {  // A masked access that straddles two cache lines costs more than these.
    for (int r = 0; r < rows; ++r, from.data += from.stride, to.data += to.stride) {
      to.data[0] = from.data[0], to.data[width - 1] = from.data[width - 1];
    }
    return;
  }
  const int whole = (width - 1) / kLanes<T> * kLanes<T>, lanes = width - whole;
  for (int r = 0; r < rows; ++r, from.data += from.stride, to.data += to.stride) {
    for (int j = 0; j < whole; j += kLanes<T>) store(to.data + j, load(from.data + j));
    store_lanes(to.data + whole, load_lanes(from.data + whole, lanes), lanes);
  }
}

template <typename T>
void run_rows(const Program& job, int64_t first, int64_t end) {
  const int inputs = job.inputs, outputs = job.last().width;
  const int64_t most_rows = smaller(kTileRows, end - first);
  // An odd number of cache lines spreads the rows over the cache's sets.
  const int64_t stride = (ceil_div(job.slots, 16) | 1) * 16, size = most_rows * stride + 16;
  const int64_t converted = job.x.dtype == kDType<T> ? 0 : most_rows * stride;
  const int64_t staged = job.packed ? 0 : LinearStep<T>::staging_size(job.slots);
  const Scratch<T> scratch(size + converted + staged);
  T* const buffer = scratch.get() + size;  // For 16-bit inputs and outputs.
  // Lanes past a step's last slot are computed too, and stray bits there could be slow subnormals.
  std::memset(scratch.get(), 0, size * sizeof(T));
  for (; first < end; first += kTileRows) {
    const Tile<T> tile{scratch.get(), stride, static_cast<int>(smaller(kTileRows, end - first))};
    const T* x = readable(job.x + first * inputs, tile.rows * inputs, buffer);
    move_rows<T>({x, inputs}, {tile.slots, stride}, tile.rows, inputs);
    for (int i = 0; i < job.step_count; ++i) {
      run_step(job, job.steps[i], tile, staged ? buffer + converted : nullptr);
    }
    const Output y = job.y + first * outputs;
    move_rows<T>({tile.at(0, job.last().to), stride}, {writable(y, buffer), outputs}, tile.rows,
                 outputs);
    commit(buffer, tile.rows * outputs, y);
  }
}

}  // namespace

template <>
Tasks Kernel<kVariant, Program>::tasks(const Program& job) {
  int64_t row_cost = 0;
  for (int i = 0; i < job.step_count; ++i) {
    const Step& step = job.steps[i];
    row_cost += step.width * (16 + (step.kind == StepKind::linear ? step.inputs : 0));
  }
  return {ceil_div(job.rows, kTaskRows), kTaskRows * row_cost};
}

template <>
void Kernel<kVariant, Program>::run(const Program& job, int64_t begin, int64_t end) {
  with_compute_type(job.x.dtype, [&](auto zero) {
    run_rows<decltype(zero)>(job, begin * kTaskRows, smaller(end * kTaskRows, job.rows));
  });
}

}  // namespace sensorserve::cpu
