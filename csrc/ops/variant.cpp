// Which CPU variant runs. extension/variants.py calls the C functions through ctypes.
#ifndef USE_CUDA

#include "cpu/variant.h"

#include <atomic>

namespace sensorserve::ops {
namespace {

using cpu::Variant;

Variant best_variant() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") &&
      __builtin_cpu_supports("fma")) {  // Each of these also has F16C.
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
    return avx512 ? Variant::avx512 : Variant::avx2;
  }
#endif
  return Variant::portable;
}

std::atomic<Variant> selected{best_variant()};

}  // namespace

Variant current_variant() { return selected.load(std::memory_order_relaxed); }

#pragma GCC visibility push(default)
extern "C" {

// A CPU that runs a variant also runs every one before it.
int sensorserve_best_variant() { return static_cast<int>(best_variant()); }

int sensorserve_current_variant() { return static_cast<int>(current_variant()); }

void sensorserve_select_variant(int variant) {
  if (variant >= 0 && variant <= sensorserve_best_variant()) selected = Variant(variant);
}
}
#pragma GCC visibility pop

}  // namespace sensorserve::ops

#endif
