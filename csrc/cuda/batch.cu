// A served batch, from the host's memory and back: see cuda/batch.h.
#include <cstring>

#include "cuda/device.cuh"
#include "cuda/launch.cuh"

namespace sensorserve::cuda {
namespace {

// A part's arrays, in a lane's buffer. What goes to the device comes first, and what comes back
// last, so that each way takes one copy.
struct Part {
  int64_t rows;
  double* readings;  // Only with scaling, as are the last two.
  float* scaled;
  float* predictions;
  uint8_t* quality;
  uint8_t* flags;

  static int64_t row_bytes(const Batch& batch) {
    const int64_t inputs = batch.plan->inputs, outputs = batch.plan->outputs;
    return 4 * (inputs + outputs) + (batch.scaling ? 9 * inputs + 1 : 0);
  }

  static Part in(void* buffer, const Batch& batch, int64_t rows) {
    const int64_t inputs = rows * batch.plan->inputs;
    Part part{rows, static_cast<double*>(buffer)};
    part.scaled = reinterpret_cast<float*>(part.readings + (batch.scaling ? inputs : 0));
    part.predictions = part.scaled + inputs;
    part.quality = reinterpret_cast<uint8_t*>(part.predictions + rows * batch.plan->outputs);
    part.flags = part.quality + rows;
    return part;
  }
};

template <bool Before>
__global__ void __launch_bounds__(kThreads) scaling_kernel(Scaling scaling, Part part) {
  const int stride = gridDim.x * kThreads;
  for (int row = blockIdx.x * kThreads + threadIdx.x; row < part.rows; row += stride) {
    if constexpr (Before) {
      const int64_t first = row * scaling.input_count;
      scaling.preprocess(part.readings + first, part.scaled + first, part.flags + first,
                         part.quality[row]);
    } else {
      float* const predictions = part.predictions + row * scaling.output_count;
      scaling.postprocess(predictions, predictions, part.quality[row]);
    }
  }
}

class Transfer {
 public:
  explicit Transfer(const Batch& batch)
      : batch_(batch),
        inputs_(batch.plan->inputs),
        outputs_(batch.plan->outputs),
        sent_(inputs_ * (batch.scaling ? sizeof(double) : sizeof(float))) {
    // The smallest part takes about as long to copy as to launch.
    constexpr int64_t kSmallestBytes = 96 * 1024, kWantedParts = 8;
    const int64_t room = batch.lanes[0].bytes / Part::row_bytes(batch);
    if (room == 0) throw std::invalid_argument("a row does not fit in the lane's buffer");
    const int64_t parts = std::clamp<int64_t>(batch.rows * sent_ / kSmallestBytes, 1, kWantedParts);
    part_rows_ = std::min(room, ceil_div(batch.rows, parts));
  }

  int64_t parts() const { return ceil_div(batch_.rows, part_rows_); }

  void start(int64_t index) const {
    const Lane& lane = batch_.lanes[index % kLanes];
    const int64_t rows = rows_of(index);
    const Part host = Part::in(lane.host, batch_, rows), part = Part::in(lane.device, batch_, rows);
    const auto stream = static_cast<cudaStream_t>(lane.stream.handle);
    std::memcpy(lane.host, static_cast<const char*>(batch_.x) + index * part_rows_ * sent_,
                rows * sent_);
    check(cudaMemcpyAsync(lane.device, lane.host, rows * sent_, cudaMemcpyHostToDevice, stream),
          "copying to the device");
    auto scale = [&](auto kernel) {
      launch(kernel, ceil_div(rows, kThreads), kThreads, 0, lane.stream, *batch_.scaling, part);
    };
    Plan job = *batch_.plan;
    job.rows = rows, job.x = {part.scaled, DType::f32}, job.y = {part.predictions, DType::f32};
    if (batch_.scaling) scale(scaling_kernel<true>);
    run(job, {batch_.code, lane.workspace}, lane.stream);
    if (batch_.scaling) scale(scaling_kernel<false>);
    const int64_t returned = sizeof(float) * outputs_ + (batch_.scaling ? 1 + inputs_ : 0);
    check(cudaMemcpyAsync(host.predictions, part.predictions, rows * returned,
                          cudaMemcpyDeviceToHost, stream),
          "copying from the device");
  }

  void finish(int64_t index) const {
    const Lane& lane = batch_.lanes[index % kLanes];
    const int64_t first = index * part_rows_, rows = rows_of(index);
    const Part host = Part::in(lane.host, batch_, rows);
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(lane.stream.handle)), "running a batch");
    std::memcpy(batch_.y + first * outputs_, host.predictions, sizeof(float) * rows * outputs_);
    if (!batch_.scaling) return;
    std::memcpy(batch_.quality + first, host.quality, rows);
    std::memcpy(batch_.flags + first * inputs_, host.flags, rows * inputs_);
  }

 private:
  int64_t rows_of(int64_t index) const {
    return std::min(part_rows_, batch_.rows - index * part_rows_);
  }

  const Batch& batch_;
  const int64_t inputs_, outputs_;
  const int64_t sent_;  // Bytes a row.
  int64_t part_rows_;
};

}  // namespace

void run(const Batch& batch) {
  const Transfer transfer(batch);
  const int64_t parts = transfer.parts();
  try {
    for (int64_t index = 0; index < parts + kLanes; ++index) {
      if (index >= kLanes) transfer.finish(index - kLanes);
      if (index < parts) transfer.start(index);
    }
  } catch (...) {
    // The next batch must find nothing still on its way to or from the buffers.
    for (int i = 0; i < kLanes; ++i) {
      cudaStreamSynchronize(static_cast<cudaStream_t>(batch.lanes[i].stream.handle));
    }
    throw;
  }
}

}  // namespace sensorserve::cuda
