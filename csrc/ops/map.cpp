// Registers every elementwise formula, forward and backward. The inputs broadcast.
#include <algorithm>

#include "ops/backend.h"

namespace sensorserve::ops {
namespace {

// A tensor's size or stride, counted from the last dimension. It is 1 wide where it has none.
int64_t size_from_end(const Tensor& tensor, size_t d) {
  const auto sizes = tensor.sizes();
  return d < sizes.size() ? sizes[sizes.size() - 1 - d] : 1;
}

int64_t stride_from_end(const Tensor& tensor, size_t d) {
  return size_from_end(tensor, d) == 1 ? 0 : tensor.stride(tensor.dim() - 1 - d);
}

Sizes broadcast_sizes(const std::vector<Tensor>& tensors, const char* const* names) {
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
bool describe_layout(const std::vector<Tensor>& tensors, const Sizes& sizes, Map& job) {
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

Tensor run_map(Map job, std::vector<Tensor> tensors, const char* const* names) {
  const Lead lead(tensors[0], names[0]);
  for (size_t j = 1; j < tensors.size(); ++j) lead.check(tensors[j], names[j]);
  const Sizes sizes = broadcast_sizes(tensors, names);
  const Tensor result = new_output(tensors[0], sizes);
  job.count = result.numel();
  if (job.count == 0) return result;
  auto strided = [&](const Tensor& t) { return t.numel() != job.count || !t.is_contiguous(); };
  if (std::any_of(tensors.begin(), tensors.end(), strided) &&
      !describe_layout(tensors, sizes, job)) {
    for (Tensor& tensor : tensors) {
      Tensor expanded = new_output(tensor, sizes);
      tensor = torch::stable::copy_(expanded, tensor);
    }
  }
  for (size_t j = 0; j < tensors.size(); ++j) {
    job.inputs[j].array = input(tensors[j]);
    job.inputs[j].strided = strided(tensors[j]);
  }
  job.output = output(result);
  Backend(result).run(job);
  return result;
}

// The schema is the direction's tensors, then up to two floats.
template <typename D>
void boxed(StableIValue* stack, uint64_t arguments, uint64_t) {
  using torch::stable::detail::to;
  Map job{Maps::position<typename D::Formula>(), D::kBackward};
  std::vector<Tensor> tensors;
  tensors.reserve(D::kArity);
  const char* names[D::kArity] = {"grad"};
  for (int j = 0; j < D::kArity; ++j) {
    tensors.push_back(to<Tensor>(stack[j]));
    if (j >= D::kBackward) names[j] = D::Formula::kInputs[j - D::kBackward];
  }
  for (uint64_t j = D::kArity; j < arguments && j < D::kArity + 2; ++j) {
    job.scalars[j - D::kArity] = to<double>(stack[j]);
  }
  stack[0] = torch::stable::detail::from(run_map(job, std::move(tensors), names));
}

}  // namespace

SENSORSERVE_REGISTER(m) {
  each_direction([&](auto direction, int) {
    using D = decltype(direction);
    implement(m, std::string(D::Formula::kName) + (D::kBackward ? "_backward" : ""), boxed<D>);
  });
}

}  // namespace sensorserve::ops
