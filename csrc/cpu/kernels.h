// The CPU kernels. A job divides into independent tasks, and the caller spreads those over threads.
#pragma once

#include "cpu/variant.h"
#include "math/attention.h"
#include "math/fit.h"
#include "math/gemm.h"
#include "math/map.h"
#include "math/plan.h"
#include "math/rows.h"
#include "math/sum.h"

namespace sensorserve::cpu {

struct Tasks {
  int64_t count;
  int64_t cost;  // Of each, roughly, in multiply-adds.
};

// Each .cpp file defines these two for its jobs, in the variant that it is being compiled for.
template <Variant V, typename Job>
struct Kernel {
  static Tasks tasks(const Job& job);
  // Runs tasks begin to end - 1 on the calling thread.
  static void run(const Job& job, int64_t begin, int64_t end);
};

}  // namespace sensorserve::cpu
