// The CUDA kernels. Each call only queues work, and its job must not be empty.
#pragma once

#include "cuda/batch.h"
#include "math/attention.h"
#include "math/gemm.h"
#include "math/map.h"
#include "math/plan.h"
#include "math/rows.h"
#include "math/sum.h"

namespace sensorserve::cuda {

void run(const Map& job, Stream stream);
void run(const Rows& job, Stream stream);
void run(const Sum& job, Stream stream);
void run(const Gemm& job, Stream stream);
void run(const Attention& job, Stream stream);
void run(const AttentionBackward& job, Stream stream);

// What a plan needs in the device's memory, apart from its constants.
struct PlanMemory {
  const int32_t* code;  // Or null, and then the call sends it.
  void* workspace;      // Of workspace_bytes(), and 16-byte aligned.
};

// With the code on the device and packed constants, a smaller batch never needs more than a huge
// one.
int64_t workspace_bytes(const Plan& plan, bool has_code);
void run(const Plan& plan, PlanMemory memory, Stream stream);

}  // namespace sensorserve::cuda
