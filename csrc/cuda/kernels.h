// The CUDA kernels. Each call only queues work, and its job must not be empty.
#pragma once

#include "cuda/batch.h"
#include "math/attention.h"
#include "math/gemm.h"
#include "math/map.h"
#include "math/program.h"
#include "math/rows.h"
#include "math/sum.h"

namespace sensorserve::cuda {

void run(const Map& job, Stream stream);
void run(const Rows& job, Stream stream);
void run(const Sum& job, Stream stream);
void run(const Gemm& job, Stream stream);
void run(const Attention& job, Stream stream);
void run(const AttentionBackward& job, Stream stream);
void run(const Program& job, Stream stream);

}  // namespace sensorserve::cuda
