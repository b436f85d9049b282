// The CUDA runtime's calls, with a real device's launch limits, and the controls for Python.
#include <map>

#include "emulator.h"

namespace emulator {
namespace {

int multiprocessors = 2, max_shared_bytes = 64 * 1024, launches = 0, guards = 0;
bool reverse = false;
char stream_marker;
std::map<const void*, size_t> shared_allowed;
std::string last_error;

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

cudaError_t launch(const cudaLaunchConfig_t& config, const Call& call) {
  ++launches;
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.y * grid.z * block.y * block.z != 1) return fail("only one dimension is emulated");
  if (grid.x < 1 || grid.x > 0x7fffffffu) return fail("invalid grid size");
  if (block.x < 1 || block.x > kMaxThreads) return fail("invalid block size");
  const auto allowed = shared_allowed.find(call.kernel);
  if (config.dynamicSmemBytes > (allowed == shared_allowed.end() ? 48 * 1024 : allowed->second)) {
    return fail("too much shared memory");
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
void emulator_end_op() { forget_allowed(); }
#pragma GCC visibility pop
}
