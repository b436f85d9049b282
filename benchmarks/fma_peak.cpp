// Fused multiply-adds on registers alone, in enough chains to hide their latency.
#include "cpu/simd.h"

using namespace sensorserve::cpu;

// Returns how many multiply-adds of single floats it did.
extern "C" int64_t multiply_add(int64_t turns, float factor, float* result) {
  const Vec<float> a = broadcast(factor), b = broadcast(1 - factor);
  Vec<float> sums[kAccumulators];
  SENSORSERVE_UNROLL
  for (int i = 0; i < kAccumulators; ++i) sums[i] = broadcast(factor + i);
  for (int64_t turn = 0; turn < turns; ++turn) {
    SENSORSERVE_UNROLL
    for (int i = 0; i < kAccumulators; ++i) sums[i] = fma(sums[i], a, b);
  }
  SENSORSERVE_UNROLL
  for (int i = 1; i < kAccumulators; ++i) sums[0] += sums[i];
  *result = across_lanes<float>(sums[0], [](auto x, auto y) { return x + y; });
  return turns * kAccumulators * kLanes<float>;
}
