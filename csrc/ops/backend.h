// The files in this folder are compiled twice: into the CPU library, and with USE_CUDA into the
// CUDA library. This header holds what differs: how a job is run.
//
// The libraries register kernels only. The schemas are defined in Python, so that the ops exist,
// and fall back to the reference, where no library can be had.
#pragma once

#include "ops/tensors.h"

namespace sensorserve::ops {

// Registers a kernel for both of an op's overloads; see ops/registry.py.
template <typename Library>
void implement(Library& library, const std::string& name,
               void (*kernel)(StableIValue*, uint64_t, uint64_t)) {
  library.impl(name.c_str(), kernel);
  library.impl((name + ".untracked").c_str(), kernel);
}

}  // namespace sensorserve::ops

#ifdef USE_CUDA

#include "cuda/kernels.h"

#define SENSORSERVE_REGISTER(m) STABLE_TORCH_LIBRARY_IMPL(sensorserve, CUDA, m)

namespace sensorserve::ops {

// Makes a tensor's device current for as long as it lives, and runs jobs on PyTorch's stream there.
class Backend {
 public:
  explicit Backend(const Tensor& tensor) {
    TORCH_ERROR_CODE_CHECK(
        aoti_torch_get_current_cuda_stream(tensor.get_device_index(), &stream_.handle));
    TORCH_ERROR_CODE_CHECK(aoti_torch_create_cuda_guard(tensor.get_device_index(), &guard_));
  }
  ~Backend() { aoti_torch_delete_cuda_guard(guard_); }
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  cuda::Stream stream() const { return stream_; }

  template <typename Job>
  void run(const Job& job) const {
    cuda::run(job, stream_);
  }

 private:
  cuda::Stream stream_{};
  CUDAGuardHandle guard_ = nullptr;
};

}  // namespace sensorserve::ops

#else

#include "cpu/kernels.h"

#define SENSORSERVE_REGISTER(m) STABLE_TORCH_LIBRARY_IMPL(sensorserve, CPU, m)

namespace sensorserve::ops {

cpu::Variant current_variant();

// Runs jobs in the current variant, on PyTorch's threads if they are worth waking.
class Backend {
 public:
  Backend() = default;
  explicit Backend(const Tensor&) {}

  template <typename Job>
  void run(const Job& job) const {
    using cpu::Variant;
#if defined(__x86_64__)
    if (current_variant() == Variant::avx512) return run<cpu::Kernel<Variant::avx512, Job> >(job);
    if (current_variant() == Variant::avx2) return run<cpu::Kernel<Variant::avx2, Job> >(job);
#endif
    run<cpu::Kernel<Variant::portable, Job> >(job);
  }

 private:
  template <typename Kernel, typename Job>
  static void run(const Job& job) {
    constexpr int64_t kShareCost = 400000;  // About ten microseconds.
    const cpu::Tasks tasks = Kernel::tasks(job);
    const int64_t grain = tasks.cost < kShareCost ? kShareCost / tasks.cost : 1;
    if (tasks.count < 2 * grain) return Kernel::run(job, 0, tasks.count);
    torch::stable::parallel_for(0, tasks.count, grain,
                                [&](int64_t begin, int64_t end) { Kernel::run(job, begin, end); });
  }
};

}  // namespace sensorserve::ops

#endif
