// A plan's product with a packed weight. Each thread keeps a patch of sums in registers, and reads
// its weights a few inputs ahead of their use. No two threads share a sum, so the product needs no
// barrier and each sum is the chain that math/plan.h sets.
//
// It uses FP32 FMA, not tensor cores: TF32 keeps only three decimal digits of a reading.
#pragma once

#include "cuda/plan_tile.cuh"

namespace sensorserve::cuda {

// max(bias + weight x, floor), for a linear step or for one time of a scan.
template <typename T>
struct Linear {
  const T* weight;  // The bias follows it.
  int width, inputs;
  int lines;  // Of each panel. Any beyond the inputs are not read.
  int items;
  T floor;
  const Operand* operands;  // Of a linear step. Without them, it takes each row's h to its sums.
  int parts;

  SENSORSERVE_INLINE int length(int part) const {
    return operands ? operands[3 + part].length : inputs;
  }
  SENSORSERVE_INLINE const T* x(const Tile<T>& tile, int part, int item) const {
    return operands ? tile.at(operands[3 + part], tile.item(item)) : tile.state(item);
  }
  SENSORSERVE_INLINE T* y(const Tile<T>& tile, int item) const {
    return operands ? tile.at(operands[0], tile.item(item))
                    : tile.state(item) + 2 * whole_quads(inputs);
  }
};

// Items x (Panels x Outputs) sums. Four neighbouring threads take neighbouring outputs of the same
// items, and the next four take the next items. `Ahead` inputs cover a trip to L2.
template <typename T, int Items, int Panels, int Outputs, int Ahead>
class Patch {
 public:
  // Whether such patches would be mostly full, and at least three threads in four would get one.
  static SENSORSERVE_INLINE bool suits(const Linear<T>& linear, const Tile<T>& tile) {
    return linear.items >= Items && (Outputs == 1 || 2 * linear.width > kColumns) &&
           int64_t{linear.items} * whole_quads(linear.width) >=
               tile.layout.threads * (3 * Items * Panels * Outputs / 4);
  }

  static SENSORSERVE_INLINE void run(const Linear<T>& linear, const Tile<T>& tile) {
    const unsigned groups = (linear.items + Items - 1u) / Items;
    const unsigned count = 4 * groups * ((linear.width + kColumns - 1u) / kColumns);
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < count; i += tile.layout.threads) {
      int first = i / 4 % groups;
      const int output = i / 4 / groups * kColumns + i % 4 * Outputs;
      if (output >= linear.width) continue;
      Patch patch;
      patch.start(linear, output);
#pragma unroll 1
      for (int part = 0; part < linear.parts; ++part) {
        const T* x[Items];
        forget(first);
#pragma unroll
        for (int r = 0; r < Items; ++r) {
          x[r] = linear.x(tile, part, least(first + r * groups, linear.items - 1));
        }
        patch.accumulate(x, linear.length(part));
      }
      forget(first);
#pragma unroll
      for (int r = 0; r < Items; ++r) {
        const int item = first + r * groups;
        if (item < linear.items) patch.finish(linear, r, linear.y(tile, item), output);
      }
    }
  }

 private:
  static constexpr int kColumns = 4 * Panels * Outputs;
  using Values = Pack<T, Outputs>;

  static SENSORSERVE_INLINE int least(int a, int b) { return a < b ? a : b; }

  // Hides a value's origin. Otherwise the compiler keeps every item's place in registers
  // throughout, and has too few for the sums.
  static SENSORSERVE_INLINE void forget(int& value) { asm volatile("" : "+r"(value)); }

  static SENSORSERVE_INLINE bool is_aligned(uintptr_t address) {
    return address % alignof(Pack<T, kQuad>) == 0;
  }

  // Constants are padded to whole panels. A panel past the last repeats the one before it.
  SENSORSERVE_INLINE void start(const Linear<T>& linear, int output) {
    const T* const bias = linear.weight + int64_t{padded(linear.width)} * linear.lines;
#pragma unroll
    for (int p = 0; p < Panels; ++p) {
      const unsigned n = output + p * kPanel < linear.width ? output + p * kPanel : output;
      weights_[p] = linear.weight + (n / kPanel * linear.lines * kPanel + n % kPanel);
      const Values values = load_pack<Outputs>(bias + n);
#pragma unroll
      for (int r = 0; r < Items; ++r) sums_[r][p] = values;
    }
  }

  // Inputs come a quad at a time if they are aligned, and the rest one by one.
  SENSORSERVE_INLINE void accumulate(const T* const (&x)[Items], unsigned length) {
    uintptr_t addresses = 0;
#pragma unroll
    for (int r = 0; r < Items; ++r) addresses |= reinterpret_cast<uintptr_t>(x[r]);
    unsigned done = 0;
    if (length >= Ahead && is_aligned(addresses)) {
      Values ahead[Ahead][Panels];
#pragma unroll
      for (int k = 0; k < Ahead; ++k) fetch(k, ahead[k]);
#pragma unroll 1
      for (; done + Ahead <= length; done += Ahead) {
        Pack<T, kQuad> quads[Items];
#pragma unroll
        for (int k = 0; k < Ahead; ++k) {
#pragma unroll
          for (int r = 0; r < Items; ++r) {
            if (k % kQuad == 0) quads[r] = load_pack<kQuad>(x[r] + done + k);
            add(r, ahead[k], quads[r].values[k % kQuad]);
          }
          if (done + 2 * Ahead <= length) fetch(Ahead + k, ahead[k]);
        }
        advance(Ahead);
      }
    }
#pragma unroll(Outputs == 1 ? 4 : 1)
    for (; done < length; ++done) {
      Values weights[Panels];
      fetch(0, weights);
#pragma unroll
      for (int r = 0; r < Items; ++r) add(r, weights, x[r][done]);
      advance(1);
    }
  }

  SENSORSERVE_INLINE void fetch(int k, Values (&weights)[Panels]) const {
#pragma unroll
    for (int p = 0; p < Panels; ++p) weights[p] = load_pack<Outputs>(weights_[p] + k * kPanel);
  }

  SENSORSERVE_INLINE void add(int r, const Values (&weights)[Panels], T x) {
#pragma unroll
    for (int p = 0; p < Panels; ++p) {
#pragma unroll
      for (int n = 0; n < Outputs; ++n) {
        T& sum = sums_[r][p].values[n];
        sum = DeviceMath<T>::fma(weights[p].values[n], x, sum);
      }
    }
  }

  SENSORSERVE_INLINE void advance(int inputs) {
#pragma unroll
    for (int p = 0; p < Panels; ++p) weights_[p] += inputs * kPanel;
  }

  SENSORSERVE_INLINE void finish(const Linear<T>& linear, int r, T* y, int output) {
#pragma unroll
    for (int p = 0; p < Panels; ++p, output += kPanel) {
      Values values = sums_[r][p];
#pragma unroll
      for (T& value : values.values) value = DeviceMath<T>::at_least(value, linear.floor);
      const int count = linear.width - output;
      if (Outputs > 1 && count >= Outputs && is_aligned(reinterpret_cast<uintptr_t>(y))) {
        store_pack(y + output, values);
        continue;
      }
#pragma unroll
      for (int n = 0; n < Outputs; ++n) {
        if (n < count) y[output + n] = values.values[n];
      }
    }
  }

  const T* weights_[Panels];  // At the next input.
  Values sums_[Items][Panels];
};

// Takes the largest patch that keeps the block busy: 8 x 8, 4 x 4, 4 x 1, or one sum. float64 is
// for checking, so it has only one.
template <typename T>
SENSORSERVE_INLINE void multiply(const Linear<T>& linear, const Tile<T>& tile) {
  if constexpr (sizeof(T) == 4) {
    using Large = Patch<T, 8, 2, kQuad, 4>;
    using Medium = Patch<T, 4, 1, kQuad, 8>;
    using Narrow = Patch<T, 4, 1, 1, 8>;
    if (Large::suits(linear, tile)) return Large::run(linear, tile);
    if (Medium::suits(linear, tile)) return Medium::run(linear, tile);
    if (Narrow::suits(linear, tile)) return Narrow::run(linear, tile);
  }
  Patch<T, 1, 1, 1, 64 / sizeof(T)>::run(linear, tile);
}

}  // namespace sensorserve::cuda
