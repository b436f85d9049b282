// plan: checks a plan's code, and runs it.
#include <algorithm>

#include "host/network_call.h"
#include "math/plan_check.h"
#include "ops/device.h"

namespace sensorserve::ops {
namespace {

// The plan without its rows. It points into `code` and `constants`.
Plan read_plan(const int32_t* code, int64_t code_size, const void* constants, int64_t count) {
  Plan plan{{}, code, code_size, constants, count};
  const int problem = PlanCheck::read(plan);
  SENSORSERVE_CHECK(problem != PlanCheck::kHeader, "code must start with a valid header");
  SENSORSERVE_CHECK(problem == PlanCheck::kSound, "step ", problem, " of code is not valid, with ",
                    count, " constants");
  return plan;
}

Tensor plan(Tensor x, Tensor constants, Sizes numbers) {
  const Lead lead(x, "x");
  lead.check(constants, "constants", compute_dtype(lead.dtype));
  x = dense(x), constants = dense(constants);
  // CUDA reads them 16 bytes at a time.
  if (reinterpret_cast<uintptr_t>(constants.const_data_ptr()) % 16) {
    constants = torch::stable::clone(constants);
  }
  const std::vector<int32_t> code(numbers.begin(), numbers.end());
  SENSORSERVE_CHECK(std::equal(code.begin(), code.end(), numbers.begin()),
                    "code must be 32-bit integers");
  Plan job = read_plan(code.data(), code.size(), constants.const_data_ptr(), constants.numel());
  SENSORSERVE_CHECK(job.shared_steps == 0, "code must have no shared steps");
  SENSORSERVE_CHECK(x.dim() >= 1 && x.sizes().back() == job.inputs, "x must have shape [..., ",
                    job.inputs, "], not ", text(x.sizes()));
  const Tensor y = new_output(x, with_last(x, job.outputs));
  job.rows = leading_count(x);
  if (job.rows == 0) return y;
  bool fault = false;
  job.x = input(x), job.y = output(y), job.fault = &fault;
  Device(x).run_plan(job);
  if (fault) throw std::out_of_range("an index is out of range for its table");
  return y;
}

// A plan with float32 results, and its form for consecutive windows if that has code.
struct Prepared {
  Plan plan, shared;
};

}  // namespace

// These run such a plan on plain memory, for extension/bindings/host_code.py and device_code.py.
#pragma GCC visibility push(default)
extern "C" {

// Fills in one form of `prepared`, which starts as 512 bytes of zeros. The form for consecutive
// windows comes second. Returns a row's cost, or 0 if the arguments are not valid. `shared_cost`
// gets the part of that cost which each row of a series' history takes too.
int64_t sensorserve_prepare_plan(const int32_t* code, int64_t code_size, const void* constants,
                                 int64_t constant_count, Prepared* prepared, int64_t* shared_cost,
                                 bool is_float64) {
  static_assert(sizeof(Prepared) <= 512);
  try {
    Plan plan = read_plan(code, code_size, constants, constant_count);
    plan.x.dtype = is_float64 ? DType::f64 : DType::f32;
    (plan.time_slots ? prepared->shared : prepared->plan) = plan;
    *shared_cost = plan.shared_cost;
    return plan.cost;
  } catch (const std::exception&) {
    return 0;
  }
}

#ifdef USE_CUDA
// Returns the bytes of workspace that a lane needs for any batch, or -1 if the plan cannot run.
int64_t sensorserve_lane_workspace(const Prepared* prepared) {
  try {
    Plan job = prepared->plan;
    job.rows = INT32_MAX, job.x.dtype = DType::f32;
    return cuda::workspace_bytes(job, true);
  } catch (const std::exception&) {
    return -1;
  }
}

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
// Returns false if memory runs out, or an index is out of range.
bool sensorserve_run_plan(const NetworkCall* call) {
  try {
    Plan job = static_cast<const Prepared*>(call->network)->plan;
    bool fault = false;
    job.rows = call->rows, job.x.data = call->x, job.y = {call->y, DType::f32};
    job.fault = &fault;
    if (job.rows > 0) Backend().run(job);
    return !fault;
  } catch (const std::exception&) {
    return false;
  }
}

// Returns false if memory runs out. An index that is out of range gives NaN.
bool sensorserve_run_series(const SeriesCall* call) {
  try {
    const auto& [plan, shared] = *static_cast<const Prepared*>(call->network);
    const bool shares = shared.code && shared.inputs == call->window * shared.time_slots;
    const Series job{&plan,         shares ? &shared : nullptr,
                     call->answers, call->window,
                     call->x,       call->first,
                     call->last,    call->y};
    if (job.answers > 0) Backend().run(job);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}
#endif
}
#pragma GCC visibility pop

SENSORSERVE_REGISTER(m) { implement(m, "plan", TORCH_BOX(&plan)); }

}  // namespace sensorserve::ops
