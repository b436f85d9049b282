// The matrix product for blocks that are large enough to repay packing all of b.
#pragma once

#include "cpu/multiply.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

constexpr int64_t kPanelDepth = 256;

template <typename T>
class PackedProduct {
 public:
  // Reserves memory for products of up to these sizes. k may not exceed kPanelDepth.
  PackedProduct(int64_t m, int64_t n, int64_t k)
      : memory_(pays(m, n, k) ? kLines * kLineStride + k * n : 0) {}

  // Gives the same bits as the `multiply` of multiply.h, to which it leaves small products.
  void multiply(int64_t m, int64_t n, int64_t k, View<T> a, View<T> b, Lines<T> c,
                Lines<const T> start) const;

 private:
  // Of a panel of b. Only AVX-512 has the registers for four vectors.
  static constexpr int kWidth = (kVariant == Variant::avx512 ? 4 : 2) * kLanes<T>;
  // Rows of a: those that are copied at once if a is transposed, and those that stay in L1.
  static constexpr int64_t kLines = 48, kResidentLines = 12;
  static constexpr int64_t kLineStride = kPanelDepth + 16;  // It spreads them over the cache sets.

  static bool pays(int64_t m, int64_t n, int64_t k) { return m >= 96 && n >= 128 && k >= 64; }

  Scratch<T> memory_;
};

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
