// The linker's --wrap sends the op layer's calls into torch through here. So csrc/ops is built
// unchanged, as for CUDA, and yet runs on CPU tensors under a namespace of its own. The 16-bit
// conversions are torch's.
#include <torch/csrc/stable/tensor.h>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstdlib>

#include "emulator.h"

namespace {

size_t span_bytes(AtenTensorHandle handle) {
  AtenTensorHandle copy;
  aoti_torch_new_tensor_handle(handle, &copy);
  const torch::stable::Tensor tensor(copy);
  if (tensor.numel() == 0) return 0;
  int64_t elements = 1;
  for (int d = 0; d < tensor.dim(); ++d) elements += (tensor.size(d) - 1) * tensor.stride(d);
  return elements * tensor.element_size();
}

}  // namespace

float __half2float(__half x) { return c10::Half(x.bits, c10::Half::from_bits()); }
__half __float2half(float x) { return {c10::Half(x).x}; }
float __bfloat162float(__nv_bfloat16 x) {
  return c10::BFloat16(x.bits, c10::BFloat16::from_bits());
}
__nv_bfloat16 __float2bfloat16(float x) { return {c10::BFloat16(x).x}; }

extern "C" {

decltype(aoti_torch_library_init_impl) __real_aoti_torch_library_init_impl;
decltype(torch_get_const_data_ptr) __real_torch_get_const_data_ptr;
decltype(torch_get_mutable_data_ptr) __real_torch_get_mutable_data_ptr;

AOTITorchError __wrap_aoti_torch_library_init_impl(const char*, const char*, const char* file,
                                                   uint32_t line, TorchLibraryHandle* library) {
  const char* name = strdup(std::getenv("EMULATOR_NAMESPACE"));
  return __real_aoti_torch_library_init_impl(name, "CPU", file, line, library);
}

// A kernel may read the tensors that the op took a pointer to.
AOTITorchError __wrap_torch_get_const_data_ptr(AtenTensorHandle tensor, const void** data) {
  const AOTITorchError status = __real_torch_get_const_data_ptr(tensor, data);
  emulator::allow(*data, span_bytes(tensor), false);
  return status;
}

// It may write to outputs, which start as NaN so that an element left out shows.
AOTITorchError __wrap_torch_get_mutable_data_ptr(AtenTensorHandle tensor, void** data) {
  const AOTITorchError status = __real_torch_get_mutable_data_ptr(tensor, data);
  emulator::allow(*data, span_bytes(tensor), true);
  std::memset(*data, 0xff, span_bytes(tensor));
  return status;
}
}
