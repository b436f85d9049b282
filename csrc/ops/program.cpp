// row_program: checks a program's steps, and runs them.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "host/network_call.h"
#include "ops/backend.h"

namespace sensorserve::ops {
namespace {

// A step's integers, as ops/program/steps.py lists them.
struct Fields {
  int64_t kind, activation, to, from, other, inputs, width;
};
constexpr int64_t kFields = sizeof(Fields) / sizeof(int64_t);

// Whether it keeps within the slots, and overwrites nothing that it has yet to read. An elementwise
// step may work in place.
bool is_sound(const Fields& step) {
  if (step.kind < 0 || step.kind >= kStepKinds) return false;
  if (step.activation < kNoActivation || step.activation >= Activations::kSize) return false;
  auto within = [](int64_t first, int64_t count) {
    return first >= 0 && count >= 1 && count <= kMaxSlots && first <= kMaxSlots - count;
  };
  if (!within(step.to, step.width) || !within(step.from, step.inputs)) return false;
  const auto kind = static_cast<StepKind>(step.kind);
  const bool same_width = step.inputs == step.width;
  const bool binary = kind == StepKind::add || kind == StepKind::multiply;
  const bool elementwise =
      same_width && (binary || kind == StepKind::copy || kind == StepKind::encode);
  auto apart = [&](int64_t first) {
    return first + step.inputs <= step.to || step.to + step.width <= first ||
           (elementwise && first == step.to);
  };
  if (!apart(step.from)) return false;
  if (binary ? !within(step.other, step.inputs) || !apart(step.other) : step.other != 0)
    return false;
  if (kind == StepKind::encode) return step.width % step.inputs == 0;
  if (kind == StepKind::mean) return step.inputs % step.width == 0;
  return kind == StepKind::linear || same_width;
}

// The program without its rows.
Program read_program(const int64_t* fields, int64_t field_count, int64_t inputs, Input constants,
                     int64_t available) {
  const int64_t count = field_count / kFields;
  SENSORSERVE_CHECK(field_count % kFields == 0 && count >= 1 && count <= kMaxSteps,
                    "steps must hold 1 to ", kMaxSteps, " steps of ", kFields, " integers");
  SENSORSERVE_CHECK(inputs >= 1 && inputs <= kMaxSlots, "inputs must be 1 to ", kMaxSlots);
  Program job{
      {}, static_cast<int>(count), static_cast<int>(inputs), static_cast<int>(inputs), true};
  int64_t used = 0;
  for (int i = 0; i < count; ++i) {
    Fields given;
    std::memcpy(&given, fields + i * kFields, sizeof given);
    SENSORSERVE_CHECK(is_sound(given), Name("steps", i), " is not a valid step");
    Step& step = job.steps[i];
    step.kind = static_cast<StepKind>(given.kind), step.activation = given.activation;
    step.to = given.to, step.from = given.from, step.other = given.other;
    step.inputs = given.inputs, step.width = given.width;
    job.slots = std::max(
        {job.slots, step.to + step.width, step.from + step.inputs, step.other + step.inputs});
    const int64_t first = std::exchange(used, used + step.constant_count());
    if (used > available) continue;
    step.constants = (constants + first).data;
    if (step.kind == StepKind::linear)
      step.bias = (constants + (first + step.packed_weights())).data;
  }
  SENSORSERVE_CHECK(used == available, "constants must have shape [", used, "], not [", available,
                    "]");
  return job;
}

Tensor row_program(Tensor x, Tensor constants, Sizes steps, int64_t inputs) {
  const Lead lead(x, "x");
  SENSORSERVE_CHECK(x.dim() >= 1 && x.sizes().back() == inputs, "x must have shape [..., ", inputs,
                    "], not ", text(x.sizes()));
  lead.check(constants, "constants", compute_dtype(lead.dtype));
  x = dense(x), constants = dense(constants);
  // CUDA reads them 16 bytes at a time.
  if (reinterpret_cast<uintptr_t>(constants.const_data_ptr()) % 16) {
    constants = torch::stable::clone(constants);
  }
  Program job =
      read_program(steps.data(), steps.size(), inputs, input(constants), constants.numel());
  const Tensor y = new_output(x, with_last(x, job.last().width));
  job.rows = leading_count(x);
  if (job.rows == 0) return y;
  job.x = input(x), job.y = output(y);
  Backend(x).run(job);
  return y;
}

}  // namespace

// These run a float32 program on plain memory, for extension/bindings/host_code.py and
// device_code.py.
#pragma GCC visibility push(default)
extern "C" {

// Fills in `prepared`, which has room for 4 KiB. Returns false if the arguments are not valid.
bool sensorserve_prepare_program(const int64_t* fields, int64_t field_count, int64_t inputs,
                                 const float* constants, int64_t constant_count,
                                 Program* prepared) {
  static_assert(sizeof(Program) <= 4096);
  try {
    *prepared = read_program(fields, field_count, inputs, {constants, DType::f32}, constant_count);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

#ifdef USE_CUDA
// Returns null, or what went wrong. That text lasts until this thread's next call.
const char* sensorserve_run_batch(const cuda::Batch* batch) {
  thread_local std::string problem;
  try {
    if (batch->rows > 0) cuda::run(*batch);
    return nullptr;
  } catch (const std::exception& error) {
    return (problem = error.what()).c_str();
  }
}
#else
// Returns false if memory runs out.
bool sensorserve_run_program(const NetworkCall* call) {
  try {
    Program job = *static_cast<const Program*>(call->network);
    job.rows = call->rows, job.x = {call->x, DType::f32}, job.y = {call->y, DType::f32};
    if (job.rows > 0) Backend().run(job);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// Gathers a tile of windows at a time, and runs the program on each. Returns false if memory runs
// out.
bool sensorserve_run_series(const SeriesCall* call) {
  constexpr int64_t kTileValues = 1 << 16;
  try {
    const Program& program = *static_cast<const Program*>(call->network);
    const int64_t window = call->window, inputs = program.inputs / window;
    const int64_t tile = std::min(call->answers, kTileValues / program.inputs);
    std::vector<float> windows(tile * program.inputs);
    for (int64_t begin = 0; begin < call->answers; begin += tile) {
      const int64_t end = std::min(begin + tile, call->answers);
      float* to = windows.data();
      for (int64_t i = begin; i < end; ++i) {
        for (int64_t t = call->last[i] - window + 1; t <= call->last[i]; ++t) {
          to = std::copy_n(call->x + std::max(t, call->first[i]) * inputs, inputs, to);
        }
      }
      float* const y = call->y + begin * program.last().width;
      const NetworkCall part{call->network, end - begin, windows.data(), y};
      if (!sensorserve_run_program(&part)) return false;
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}
#endif
}
#pragma GCC visibility pop

SENSORSERVE_REGISTER(m) { implement(m, "row_program", TORCH_BOX(&row_program)); }

}  // namespace sensorserve::ops
