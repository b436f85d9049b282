// The schemas and the CPU kernel, on torch's stable ABI.
#include "snake.h"

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

namespace {

template <typename T>
void on_cpu(const Tensor& x, const Tensor& y, bool slope) {
  const T* from = x.const_data_ptr<T>();
  T* to = y.mutable_data_ptr<T>();
  for (int64_t i = 0, count = x.numel(); i < count; ++i) to[i] = snake_at(from[i], slope);
}

using Kernel = void(const Tensor&, const Tensor&, bool);

template <Kernel Float, Kernel Double, bool Slope>
Tensor snake(const Tensor& input) {
  const bool wide = input.scalar_type() == ScalarType::Double;
  STD_TORCH_CHECK(wide || input.scalar_type() == ScalarType::Float, "x must be float32 or float64");
  const Tensor x = torch::stable::contiguous(input), y = torch::stable::empty_like(x);
  if (x.numel() > 0) (wide ? Double : Float)(x, y, Slope);
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY(myops, m) {
  m.def("snake(Tensor x) -> Tensor");
  m.def("snake_slope(Tensor x) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(myops, CPU, m) {
  m.impl("snake", TORCH_BOX((&snake<on_cpu<float>, on_cpu<double>, false>)));
  m.impl("snake_slope", TORCH_BOX((&snake<on_cpu<float>, on_cpu<double>, true>)));
}

#ifdef USE_CUDA  // It is defined where snake.cu is built.
template <typename T>
static void on_gpu(const Tensor& x, const Tensor& y, bool slope) {
  const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));
  const char* error =
      snake_on_gpu(x.const_data_ptr<T>(), y.mutable_data_ptr<T>(), x.numel(), slope, stream);
  STD_TORCH_CHECK(error == nullptr, error);
}

STABLE_TORCH_LIBRARY_IMPL(myops, CUDA, m) {
  m.impl("snake", TORCH_BOX((&snake<on_gpu<float>, on_gpu<double>, false>)));
  m.impl("snake_slope", TORCH_BOX((&snake<on_gpu<float>, on_gpu<double>, true>)));
}
#endif
