// The CUDA runtime's calls, with a real device's launch limits, and the controls for Python.
//
// A launch on PyTorch's stream runs at once. On a lane's stream, work waits until the host does, so
// that code which touches a buffer too early gets a wrong answer.
#include <algorithm>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

int multiprocessors = 2, max_shared_bytes = 64 * 1024, launches = 0, guards = 0;
bool reverse = false;
char stream_marker;
std::map<const void*, size_t> shared_allowed;
std::string last_error;
cudaLaunchConfig_t last_launch;

// Each piece of work returns its fault, or nothing.
using Queue = std::vector<std::function<std::string()> >;
Queue lanes[2];
int overlaps = 0;  // Copies to the device that were queued while the other lane had work.

Queue* lane_of(cudaStream_t stream) {
  const auto queue = reinterpret_cast<Queue*>(stream);
  return queue == lanes || queue == lanes + 1 ? queue : nullptr;
}

cudaError_t fail(std::string message) {
  last_error = std::move(message);
  return cudaErrorLaunchFailure;
}

}  // namespace

cudaError_t allow_shared(const void* kernel, int bytes) {
  if (bytes > max_shared_bytes) return fail("the device has less shared memory");
  shared_allowed[kernel] = bytes;
  return cudaSuccess;
}

// As far as shared memory limits them. A block takes 1 KiB more than it asks for.
int resident_blocks(size_t shared_bytes) {
  return std::min<int>(4, (max_shared_bytes + 1024) / (shared_bytes + 1024));
}

cudaError_t launch(const cudaLaunchConfig_t& config, const Call& call) {
  ++launches, last_launch = config;
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.y * grid.z * block.y * block.z != 1) return fail("only one dimension is emulated");
  if (grid.x < 1 || grid.x > 0x7fffffffu) return fail("invalid grid size");
  if (block.x < 1 || block.x > kMaxThreads) return fail("invalid block size");
  const auto allowed = shared_allowed.find(call.kernel);
  if (config.dynamicSmemBytes > (allowed == shared_allowed.end() ? 48 * 1024 : allowed->second)) {
    return fail("too much shared memory");
  }
  if (Queue* const lane = lane_of(config.stream)) {
    std::vector<uint64_t> closure(call.closure_bytes / 8 + 1);
    std::memcpy(closure.data(), call.closure, call.closure_bytes);
    lane->push_back([=] {
      return run_grid(config, {call.kernel, call.run, closure.data(), call.closure_bytes}, reverse);
    });
    return cudaSuccess;
  }
  if (guards == 0) return fail("launched without a device guard");
  if (config.stream != reinterpret_cast<cudaStream_t>(&stream_marker)) {
    return fail("not launched on PyTorch's current stream");
  }
  std::string problem = run_grid(config, call, reverse);
  return problem.empty() ? cudaSuccess : fail(problem);
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? multiprocessors : max_shared_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  Queue* const lane = lane_of(stream);
  if (!lane) return fail("not copied on a lane's stream");
  overlaps += kind == cudaMemcpyHostToDevice && !lanes[lane == lanes].empty();
  lane->push_back([=] { return std::memcpy(to, from, bytes), std::string(); });
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  for (const auto& work : std::exchange(*lane_of(stream), {})) {
    if (std::string problem = work(); !problem.empty()) return fail(problem);
  }
  return cudaSuccess;
}

extern "C" {

// The part of torch's C interface that a CPU build lacks.
int32_t aoti_torch_create_cuda_guard(int32_t, void**) { return ++guards, 0; }
int32_t aoti_torch_delete_cuda_guard(void*) { return --guards, 0; }
int32_t aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  return *stream = &stream_marker, 0;
}

#pragma GCC visibility push(default)
void emulator_configure(int multiprocessor_count, int shared_bytes, int reversed) {
  multiprocessors = multiprocessor_count;
  max_shared_bytes = shared_bytes;
  reverse = reversed;
  shared_allowed.clear();
}
int emulator_launches() { return launches; }
int emulator_last_blocks() { return last_launch.gridDim.x; }
int emulator_last_shared_bytes() { return last_launch.dynamicSmemBytes; }
int emulator_overlaps() { return overlaps; }
void* emulator_lane(int index) { return lanes + index; }
void emulator_allow(const void* begin, size_t bytes, int writable) {
  allow(begin, bytes, writable);
}
void emulator_end_op() { forget_allowed(); }
#pragma GCC visibility pop
}
