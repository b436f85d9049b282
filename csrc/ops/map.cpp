// Registers every elementwise formula, forward and backward. The inputs broadcast.
#include <algorithm>
#include <array>

#include "ops/backend.h"

namespace sensorserve::ops {
namespace {

using MapInputs = torch::headeronly::HeaderOnlyArrayRef<Tensor>;

// A tensor's size or stride, counted from the last dimension. It is 1 wide where it has none.
int64_t size_from_end(const Tensor& tensor, size_t d) {
  const auto sizes = tensor.sizes();
  return d < sizes.size() ? sizes[sizes.size() - 1 - d] : 1;
}

int64_t stride_from_end(const Tensor& tensor, size_t d) {
  return size_from_end(tensor, d) == 1 ? 0 : tensor.stride(tensor.dim() - 1 - d);
}

Sizes broadcast_sizes(MapInputs tensors, const char* const* names) {
  Sizes sizes = tensors[0].sizes().vec();
  for (size_t j = 1; j < tensors.size(); ++j) {
    if (tensors[j].sizes().equals(sizes)) continue;
    const Sizes before = sizes;
    sizes.insert(sizes.begin(), std::max<int64_t>(0, tensors[j].dim() - sizes.size()), 1);
    for (size_t d = 0; d < sizes.size(); ++d) {
      int64_t& size = sizes[sizes.size() - 1 - d];
      const int64_t other = size_from_end(tensors[j], d);
      SENSORSERVE_CHECK(size == other || size == 1 || other == 1, names[j], " has shape ",
                        text(tensors[j].sizes()), ", which does not broadcast with ", text(before));
      if (size == 1) size = other;
    }
  }
  return sizes;
}

// Fills in the job's sizes and strides, merging dimensions wherever every operand allows it.
// Returns false if too many remain.
bool describe_layout(MapInputs tensors, SizesView sizes, Map& job) {
  job.dims = 0;
  for (size_t d = 0; d < sizes.size(); ++d) {
    const int64_t size = sizes[sizes.size() - 1 - d];
    if (size == 1) continue;
    bool merges = job.dims > 0;
    for (size_t j = 0; j < tensors.size() && merges; ++j) {
      merges = stride_from_end(tensors[j], d) ==
               job.inputs[j].strides[job.dims - 1] * job.sizes[job.dims - 1];
    }
    if (merges) {
      job.sizes[job.dims - 1] *= size;
      continue;
    }
    if (job.dims == Map::kMaxDims) return false;
    for (size_t j = 0; j < tensors.size(); ++j)
      job.inputs[j].strides[job.dims] = stride_from_end(tensors[j], d);
    job.sizes[job.dims++] = size;
  }
  return true;
}

Tensor run_map(Map& job, MapInputs tensors, const char* const* names) {
  const Lead lead(tensors[0], names[0]);
  SizesView sizes = tensors[0].sizes();
  bool broadcasts = false;
  for (size_t j = 1; j < tensors.size(); ++j) {
    lead.check(tensors[j], names[j]);
    broadcasts |= !tensors[j].sizes().equals(sizes);
  }
  Sizes broadcast;
  if (broadcasts) sizes = broadcast = broadcast_sizes(tensors, names);
  Tensor result = new_output(tensors[0], sizes);
  job.count = result.numel();
  if (job.count == 0) return result;
  bool any_strided = false;
  for (size_t j = 0; j < tensors.size(); ++j) {
    const Tensor& tensor = tensors[j];
    job.inputs[j].array = {tensor.const_data_ptr(), lead.dtype};
    job.inputs[j].strided = (broadcasts && tensor.numel() != job.count) || !tensor.is_contiguous();
    any_strided |= job.inputs[j].strided;
  }
  if (any_strided && !describe_layout(tensors, sizes, job)) {
    std::vector<Tensor> copies;
    for (const Tensor& tensor : tensors) {
      Tensor expanded = new_output(tensor, sizes);
      copies.push_back(torch::stable::copy_(expanded, tensor));
    }
    return run_map(job, copies, names);
  }
  job.output = {result.mutable_data_ptr(), lead.dtype};
  Backend(result).run(job);
  return result;
}

template <size_t... J>
std::array<Tensor, sizeof...(J)> tensors_on(StableIValue* stack, std::index_sequence<J...>) {
  return {torch::stable::detail::to<Tensor>(stack[J])...};
}

// The schema is the direction's tensors, then up to two floats.
template <typename D>
void boxed(StableIValue* stack, uint64_t arguments, uint64_t) {
  Map job{Maps::position<typename D::Formula>(), D::kBackward};
  const auto tensors = tensors_on(stack, std::make_index_sequence<D::kArity>{});
  const char* names[D::kArity] = {"grad"};
  std::copy_n(D::Formula::kInputs, D::kArity - D::kBackward, names + D::kBackward);
  for (uint64_t j = D::kArity; j < arguments && j < D::kArity + 2; ++j) {
    job.scalars[j - D::kArity] = torch::stable::detail::to<double>(stack[j]);
  }
  stack[0] = torch::stable::detail::from(run_map(job, tensors, names));
}

}  // namespace

SENSORSERVE_REGISTER(m) {
  each_direction([&](auto direction, int) {
    using D = decltype(direction);
    implement(m, std::string(D::Formula::kName) + (D::kBackward ? "_backward" : ""), boxed<D>);
  });
}

}  // namespace sensorserve::ops
