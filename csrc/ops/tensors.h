// Argument checks and allocation that every op shares. A check's message names the argument.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <sys/mman.h>

#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "math/array.h"

// Raises a RuntimeError in Python. Unlike STD_TORCH_CHECK, it adds no path of the build machine.
#define SENSORSERVE_CHECK(condition, ...) \
  ((condition) ? void() : sensorserve::ops::fail(__VA_ARGS__))

namespace sensorserve::ops {

template <typename... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = std::vector<int64_t>;
using SizesView = torch::headeronly::IntHeaderOnlyArrayRef;

// An argument's name, or that of one element of a list. It becomes text only for an error.
struct Name {
  const char* name;
  int index = -1;

  Name(const char* name, int index = -1) : name(name), index(index) {}
  friend std::ostream& operator<<(std::ostream& out, Name n) {
    return n.index < 0 ? out << n.name : out << n.name << '[' << n.index << ']';
  }
};

inline std::string text(SizesView sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline DType dtype_of(const Tensor& tensor, Name name = "a tensor") {
  SENSORSERVE_CHECK(tensor.defined(), name, " must be a tensor");
  // scalar_type() looks the code up with a call into torch for each type that it tries.
  static const int32_t kFloat = aoti_torch_dtype_float32();
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  if (code == kFloat) return DType::f32;
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Double) return DType::f64;
  if (type == ScalarType::Half) return DType::f16;
  SENSORSERVE_CHECK(type == ScalarType::BFloat16, name,
                    " must be float32, float64, float16 or bfloat16, not ", toString(type));
  return DType::bf16;
}

// The argument whose dtype and device the others must share.
class Lead {
 public:
  const DType dtype;

  Lead(const Tensor& tensor, Name name)
      : dtype(dtype_of(tensor, name)), tensor_(tensor), name_(name) {}

  void check(const Tensor& other, Name name) const { check(other, name, dtype); }

  void check(const Tensor& other, Name name, DType expected) const {
    SENSORSERVE_CHECK(dtype_of(other, name) == expected, name, " must have the dtype of ", name_,
                      ", ", toString(tensor_.scalar_type()), ", not ",
                      toString(other.scalar_type()));
    SENSORSERVE_CHECK(other.device() == tensor_.device(), name, " must be on the same device as ",
                      name_);
  }

  void check(const Tensor& other, Name name, SizesView sizes) const {
    check(other, name);
    SENSORSERVE_CHECK(other.sizes().equals(sizes), name, " must have shape ", text(sizes), ", not ",
                      text(other.sizes()));
  }

 private:
  const Tensor& tensor_;
  Name name_;
};

inline Tensor dense(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

inline Input input(const Tensor& tensor) { return {tensor.const_data_ptr(), dtype_of(tensor)}; }
inline Output output(const Tensor& tensor) { return {tensor.mutable_data_ptr(), dtype_of(tensor)}; }

// The product of all sizes but the last `skipped`.
inline int64_t leading_count(const Tensor& tensor, int skipped = 1) {
  int64_t count = 1;
  const auto sizes = tensor.sizes();
  for (size_t d = 0; d + skipped < sizes.size(); ++d) count *= sizes[d];
  return count;
}

// The sizes of a tensor with at least one dimension, with another last one.
inline Sizes with_last(const Tensor& tensor, int64_t last) {
  Sizes sizes = tensor.sizes().vec();
  sizes.back() = last;
  return sizes;
}

// malloc maps a block this large afresh on every call, and faulting it in 4 KiB at a time takes
// longer than most kernels. The system may ignore the advice.
inline void ask_for_huge_pages(const Tensor& tensor) {
  constexpr size_t kFreshlyMapped = 32 << 20, kPage = 64 << 10;  // No smaller than any base page.
  if (tensor.numel() < static_cast<int64_t>(kFreshlyMapped / 8)) return;
  const size_t bytes = tensor.numel() * tensor.element_size();
  if (bytes < kFreshlyMapped) return;
  const uintptr_t start = (reinterpret_cast<uintptr_t>(tensor.data_ptr()) / kPage + 1) * kPage;
  madvise(reinterpret_cast<void*>(start), (bytes / kPage - 1) * kPage, MADV_HUGEPAGE);
}

// A contiguous tensor on the device of `like`, with its dtype or else its compute type.
// torch::stable::new_empty does the same through a boxed call, which costs more than a small
// kernel.
inline Tensor new_output(const Tensor& like, SizesView sizes, bool compute_type = false) {
  int64_t few[8];
  Sizes many(sizes.size() > std::size(few) ? sizes.size() : 0);
  int64_t* const strides = many.empty() ? few : many.data();
  for (int64_t d = int64_t(sizes.size()) - 1, stride = 1; d >= 0; --d) {
    strides[d] = stride;
    stride *= sizes[d] > 0 ? sizes[d] : 1;
  }
  const bool widen = compute_type && dtype_of(like) != DType::f64;
  int32_t dtype = aoti_torch_dtype_float32(), device_type = 0;
  AtenTensorHandle handle = nullptr;
  if (!widen) TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &dtype));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides, dtype, device_type,
                               like.get_device_index(), &handle) != AOTI_TORCH_SUCCESS) {
    // The C interface drops the reason, such as a lack of memory. This call reports it.
    return torch::stable::new_empty(like, sizes, widen ? ScalarType::Float : like.scalar_type());
  }
  Tensor tensor(handle);
#ifndef USE_CUDA
  ask_for_huge_pages(tensor);
#endif
  return tensor;
}

// For a result that sums over nothing.
inline Tensor filled(const Tensor& tensor, double value) {
  return tensor.numel() == 0 ? tensor : torch::stable::fill_(tensor, value);
}

}  // namespace sensorserve::ops
