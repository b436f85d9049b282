// The rows that a plan works on at one time, and the addresses of a step's vectors in them.
#pragma once

#include "cpu/simd.h"
#include "math/plan.h"

// Each step is a function of its own, with everything inlined into it.
#define SENSORSERVE_STEP static __attribute__((flatten, noinline)) void

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

// An item is one position of one row. A step takes at most this many at once, and usually half.
constexpr int kItems = 96, kUsualItems = 48;

// For 0 < lanes <= kLanes. No step touches memory outside its operands.
template <typename T>
SENSORSERVE_INLINE Vec<T> load_lanes(const T* from, int lanes) {
  return __builtin_expect(lanes == kLanes<T>, 1) ? load(from) : load_first(from, lanes);
}

template <typename T>
SENSORSERVE_INLINE void store_lanes(T* to, Vec<T> v, int lanes) {
  __builtin_expect(lanes == kLanes<T>, 1) ? store(to, v) : store_first(to, v, lanes);
}

// y[j...] = value(j, lanes), a vector at a time.
template <typename T, typename Value>
SENSORSERVE_INLINE void write_vector(T* y, int width, Value value) {
  for (int j = 0; j < width; j += kLanes<T>) {
    const int lanes = smaller(kLanes<T>, width - j);
    store_lanes(y + j, value(j, lanes), lanes);
  }
}

// One operand's address for each of a chunk's items.
template <typename T>
using Addresses = T * [kItems + 4];

// Each row's inputs and outputs stay where the caller has them.
template <typename T>
struct Tile {
  const Plan& plan;
  T *x, *y, *scratch;
  int64_t x_stride, scratch_stride;
  int rows;

  struct Place {
    T* first;
    int64_t stride;  // From row to row.
  };

  SENSORSERVE_INLINE Place place(const Operand& operand, int position) const {
    const int address = plan.code[operand.first + position], own = plan.inputs + plan.outputs;
    if (address >= own) return {scratch + (address - own), scratch_stride};
    if (address >= plan.inputs) return {y + (address - plan.inputs), plan.outputs};
    if (address >= 0) return {x + address, x_stride};
    return {static_cast<T*>(const_cast<void*>(plan.constants)) + ~address, 0};
  }

  SENSORSERVE_INLINE T* at(const Operand& operand, int position, int row = 0) const {
    const Place vector = place(operand, position);
    return vector.first + row * vector.stride;
  }

  // Lists the operand at some positions, each for every row.
  __attribute__((noinline)) void list(const Operand& operand, int first, int count, T** to) const {
    typedef uint64_t Pointers __attribute__((vector_size(kVectorBytes < 32 ? 16 : 32)));
    constexpr int kAtOnce = sizeof(Pointers) / sizeof(T*);
    Pointers lanes;
    SENSORSERVE_UNROLL
    for (int i = 0; i < kAtOnce; ++i) lanes[i] = i;
    const Tile tile = *this;  // A local copy cannot alias the stores.
    for (int position = first; position < first + count; ++position, to += tile.rows) {
      const Place vector = tile.place(operand, position);
      *to = vector.first;
      if (tile.rows == 1) continue;
      const uint64_t step = vector.stride * sizeof(T);
      Pointers pointers =
          uint64_t(vector.first) + (-(lanes & 1) & step) + (-(lanes >> 1) & 2 * step);
      for (int r = 0; r < tile.rows; r += kAtOnce, pointers += kAtOnce * step) {
        std::memcpy(to + r, &pointers, sizeof pointers);
      }
    }
  }
};

// Aligned working memory that a thread keeps from call to call, unless it is large.
class Workspace {
 public:
  template <typename T>
  T* reserve(int64_t count) {
    const int64_t bytes = count * sizeof(T);
    if (bytes > bytes_) bytes_ = 0, memory_ = Scratch<char>(bytes), bytes_ = bytes;
    return reinterpret_cast<T*>(memory_.get());
  }

  void trim() {
    if (bytes_ > 16 << 20) memory_ = Scratch<char>(bytes_ = 0);
  }

 private:
  Scratch<char> memory_{0};
  int64_t bytes_ = 0;
};

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
