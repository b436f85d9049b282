// The files in this folder are compiled twice: into the CPU library, and with USE_CUDA into the
// CUDA library. This header holds what differs.
//
// The libraries register kernels only. The schemas are defined in Python, so that the ops exist,
// and fall back to the reference, where no library can be had.
#pragma once

#include "ops/tensors.h"

#ifdef USE_CUDA

#include "cuda/stream.h"

#define SENSORSERVE_REGISTER(m) STABLE_TORCH_LIBRARY_IMPL(sensorserve, CUDA, m)

namespace sensorserve::ops {

// Makes a tensor's device current for as long as it lives.
class DeviceScope {
 public:
  explicit DeviceScope(const Tensor& tensor) : device_(tensor.get_device_index()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_create_cuda_guard(device_, &guard_));
  }
  ~DeviceScope() { aoti_torch_delete_cuda_guard(guard_); }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  // PyTorch's current stream on that device.
  cuda::Stream stream() const {
    void* handle = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_, &handle));
    return {handle};
  }

 private:
  int32_t device_;
  CUDAGuardHandle guard_ = nullptr;
};

}  // namespace sensorserve::ops

#else

#include <algorithm>
#include <type_traits>

#include "cpu/variant.h"

#define SENSORSERVE_REGISTER(m) STABLE_TORCH_LIBRARY_IMPL(sensorserve, CPU, m)

namespace sensorserve::ops {

cpu::Variant current_variant();

// Calls body(variant) with the current variant as a compile-time constant.
template <typename Body>
void with_variant(Body body) {
  using cpu::Variant;
  switch (current_variant()) {
#if defined(__x86_64__)
    case Variant::avx512:
      return body(std::integral_constant<Variant, Variant::avx512>{});
    case Variant::avx2:
      return body(std::integral_constant<Variant, Variant::avx2>{});
#endif
    default:
      return body(std::integral_constant<Variant, Variant::portable>{});
  }
}

// Calls body(first, count) over [0, rows) on PyTorch's threads, or on this thread alone if the work
// would not repay waking another. row_cost counts multiply-adds.
template <typename Body>
void parallel_rows(int64_t rows, int64_t row_cost, Body body) {
  constexpr int64_t kGroup = 16;          // Shares start on whole vectors.
  constexpr int64_t kShareCost = 400000;  // About ten microseconds.
  const int64_t groups = (rows + kGroup - 1) / kGroup;
  const int64_t grain = std::max<int64_t>(1, kShareCost / (kGroup * row_cost));
  if (groups < 2 * grain) return body(0, rows);
  torch::stable::parallel_for(0, groups, grain, [&](int64_t begin, int64_t end) {
    body(begin * kGroup, std::min(end * kGroup, rows) - begin * kGroup);
  });
}

}  // namespace sensorserve::ops

#endif
