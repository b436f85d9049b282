// Takes a tile of rows at a time through every step, so that activations never leave the cache.
#include "cpu/kernels.h"
#include "cpu/program_linear.h"
#include "cpu/program_steps.h"

namespace sensorserve::cpu {
namespace {

constexpr int64_t kTaskRows = 12;  // So that each thread's share is made of whole register blocks.

// Runs a step that is not linear, or what is left of one that is.
template <typename T>
void finish_step(const Step& step, const Tile<T>& tile) {
  using V = Vec<T>;
  switch (step.kind) {
    case StepKind::copy:
      if (step.activation == kNoActivation) Steps<T>::copy(step, tile);
      break;
    case StepKind::linear:
      if (LinearStep<T>::applies(step.activation)) return;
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
  const int whole = (width - 1) / kLanes<T> * kLanes<T>, lanes = width - whole;
  for (int r = 0; r < rows; ++r, from.data += from.stride, to.data += to.stride) {
    for (int j = 0; j < whole; j += kLanes<T>) store(to.data + j, load(from.data + j));
    store_lanes(to.data + whole, load_lanes(from.data + whole, lanes), lanes);
  }
}

// Whether only a linear first step reads the inputs, which can then stay where they are.
bool inputs_are_read_once(const Program& job) {
  for (int i = 1; i < job.step_count; ++i) {
    const Step& step = job.steps[i];
    auto was_written = [&](int first) {
      for (int j = i - 1; j >= 0; --j) {
        const Step& earlier = job.steps[j];
        if (earlier.to <= first && first + step.inputs <= earlier.to + earlier.width) return true;
      }
      return false;
    };
    if (!was_written(step.from) || (step.is_binary() && !was_written(step.other))) return false;
  }
  const Step& first = job.steps[0];
  return first.kind == StepKind::linear && first.from + first.inputs <= job.inputs;
}

template <typename T>
void run_rows(const Program& job, int64_t first, int64_t end) {
  const int inputs = job.inputs, outputs = job.last().width;
  const int64_t most_rows = smaller(kTileRows, end - first);
  // An odd number of cache lines spreads the rows over the cache's sets.
  const int64_t stride = (ceil_div(job.slots, 16) | 1) * 16, size = most_rows * stride + 16;
  const int64_t converted = job.x.dtype == kDType<T> ? 0 : most_rows * stride;
  const int64_t staged = job.packed ? 0 : LinearStep<T>::staging_size(job.slots);
  alignas(64) T small[4096];  // For a few rows, allocating would take as long as the work.
  const int64_t needed = size + 2 * converted + staged;
  const Scratch<T> large(needed > 4096 ? needed : 0);
  T* const slots = large.get() ? large.get() : small;
  T *const x_buffer = slots + size, *const y_buffer = x_buffer + converted;  // For 16 bits.
  T* const staging = staged ? y_buffer + converted : nullptr;
  // Lanes past a step's last slot are computed too, and stray bits there could be slow subnormals.
  std::memset(slots, 0, size * sizeof(T));
  // For a narrow network, moving rows into the slots and out again would be half of the work.
  const bool direct_in = inputs_are_read_once(job);
  const bool direct_out =
      job.last().kind == StepKind::linear && LinearStep<T>::applies(job.last().activation);
  for (; first < end; first += kTileRows) {
    const Tile<T> tile{slots, stride, static_cast<int>(smaller(kTileRows, end - first))};
    const Output result = job.y + first * outputs;
    const Lines<const T> x{readable(job.x + first * inputs, tile.rows * inputs, x_buffer), inputs};
    const Lines<T> y{writable(result, y_buffer), outputs};
    if (!direct_in) move_rows<T>(x, {slots, stride}, tile.rows, inputs);
    for (int i = 0; i < job.step_count; ++i) {
      const Step& step = job.steps[i];
      if (step.kind == StepKind::linear) {
        typename LinearStep<T>::Operands operands{{slots + step.from, stride},
                                                  {slots + step.to, stride},
                                                  tile.rows,
                                                  true,
                                                  job.x.dtype,
                                                  staging};
        if (direct_in && i == 0)
          operands.in = {x.data + step.from, inputs}, operands.in_slots = false;
        if (direct_out && i + 1 == job.step_count) operands.out = y;
        LinearStep<T>::run(step, operands);
      }
      finish_step(step, tile);
    }
    if (!direct_out) move_rows<T>({slots + job.last().to, stride}, y, tile.rows, outputs);
    commit(y_buffer, tile.rows * outputs, result);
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
