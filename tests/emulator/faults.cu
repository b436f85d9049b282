// One correct kernel with a switch for each fault that the emulator must catch.
#include "cuda/device.cuh"
#include "cuda/launch.cuh"
#include "ops/backend.h"

namespace sensorserve::cuda {
namespace {

// In the order of FAULTS in test_emulator.py.
enum Fault {
  kNone,
  kSkippedShuffle,
  kSkippedBarrier,
  kSharedOverrun,
  kReadOverrun,
  kInputWrite,
  kMisaligned,
  kHugeBlock,
  kHugeShared,
  kWrongStream,
  kUnwrittenShared,
  kUnwrittenOutput,
  kOrderDependent,
  kBankConflict,
};

// y[0] is the sum of the 64 values of x.
__global__ void sum_kernel(const float* x, float* y, int fault) {
  float* partial = reinterpret_cast<float*>(shared_memory);
  const int t = threadIdx.x;
  float sum = x[t + (fault == kReadOverrun)];
  if (fault == kMisaligned) sum += load_pack<4>(x + 1).values[0];
  if (fault == kInputWrite) const_cast<float*>(x)[t] = 0;
  for (int distance = 16; distance > 0; distance /= 2) {
    if (fault != kSkippedShuffle || t != 5) sum += __shfl_xor_sync(0xffffffffu, sum, distance);
  }
  if (t % 32 == 0 && fault != kUnwrittenShared) partial[t / 32 + (fault == kSharedOverrun)] = sum;
  if (fault != kSkippedBarrier || t != 5) __syncthreads();
  if (t == 0 && fault != kUnwrittenOutput) y[0] = partial[0] + partial[1];
  if (fault == kOrderDependent) y[0] = t;
  if (fault == kBankConflict && t < 2) partial[32 + 32 * t] = 0;
}

ops::Tensor faulty_sum(const ops::Tensor& x, int64_t fault) {
  const ops::Tensor y = ops::new_output(x, {1});
  const ops::Backend scope(x);
  const size_t shared = fault == kHugeShared ? 65 * 1024 : fault == kBankConflict ? 512 : 8;
  launch(sum_kernel, 1, fault == kHugeBlock ? 1025 : 64, shared,
         fault == kWrongStream ? Stream{} : scope.stream(),
         static_cast<const float*>(ops::input(x).data), static_cast<float*>(ops::output(y).data),
         static_cast<int>(fault));
  return y;
}

}  // namespace

SENSORSERVE_REGISTER(m) { m.impl("faulty_sum", TORCH_BOX(&faulty_sum)); }

}  // namespace sensorserve::cuda
