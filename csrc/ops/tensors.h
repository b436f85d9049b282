// Argument checks and allocation that every op shares.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <string>
#include <vector>

namespace sensorserve::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

inline std::string shape_text(const Tensor& tensor) {
  std::string text;
  for (const int64_t size : tensor.sizes()) {
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  }
  return "[" + text + "]";
}

// name() gives the argument's name. It is called only to report an error.
template <typename Name>
void check_like_x(const Tensor& tensor, const Tensor& x, Name name) {
  STD_TORCH_CHECK(tensor.scalar_type() == x.scalar_type(), name(), " must have the dtype of x, ",
                  toString(x.scalar_type()), ", not ", toString(tensor.scalar_type()));
  STD_TORCH_CHECK(tensor.device() == x.device(), name(), " must be on the same device as x");
}

// Calls body(T{}) with the element type of x.
template <typename Body>
Tensor with_dtype(const Tensor& x, Body body) {
  const ScalarType dtype = x.scalar_type();
  if (dtype == ScalarType::Float) return body(float{});
  STD_TORCH_CHECK(dtype == ScalarType::Double, "x must be float32 or float64, not ",
                  toString(dtype));
  return body(double{});
}

inline Tensor dense(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

template <typename T>
const T* input_data(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <typename T>
T* output_data(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

// A contiguous tensor with the dtype and device of `like`. torch::stable::new_empty does the same
// through a boxed call, which costs more than a small kernel.
inline Tensor new_output(const Tensor& like, const std::vector<int64_t>& sizes) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i) {
    strides[i - 2] = strides[i - 1] * (sizes[i - 1] > 0 ? sizes[i - 1] : 1);
  }
  int32_t dtype = 0, device_type = 0;
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &dtype));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype, device_type,
                               like.get_device_index(), &handle) != AOTI_TORCH_SUCCESS) {
    // The C interface drops the reason, such as a lack of memory. This call reports it.
    return torch::stable::new_empty(like, {sizes.data(), sizes.size()});
  }
  return Tensor(handle);
}

}  // namespace sensorserve::ops
