// The rows that a block takes through a plan, and how its threads share a step's vectors.
//
// Every pointer here may be to shared or to global memory, so one kernel serves every layout.
#pragma once

#include "cuda/device.cuh"
#include "cuda/plan_layout.cuh"

namespace sensorserve::cuda {

// One position of one row.
struct Item {
  int position, row;
};

// A thread takes the values first, first + stride, ... of a vector.
struct Share {
  int first, stride;
};

template <typename T>
struct Tile {
  Plan plan;  // With the code and the constants where this block reads them.
  const Layout& layout;
  T *slots, *states;

  // Shared memory's room for a scan's weights.
  SENSORSERVE_INLINE T* weights() const {
    return reinterpret_cast<T*>(shared_memory) + layout.code;
  }

  SENSORSERVE_INLINE int rows() const { return 1 << layout.log_rows; }
  SENSORSERVE_INLINE Item item(int i) const { return {i >> layout.log_rows, i & (rows() - 1)}; }
  SENSORSERVE_INLINE T* line(int row) const { return slots + row_start(row, layout.slot_line); }
  SENSORSERVE_INLINE T* spare(int row) const { return line(row) + layout.spare; }
  SENSORSERVE_INLINE T* state(int row) const { return states + row_start(row, layout.state_line); }

  SENSORSERVE_INLINE T* at(const Operand& operand, Item item = {}) const {
    const int address = plan.code[operand.first + item.position];
    const int shift = address < plan.inputs                  ? 0
                      : address < plan.inputs + plan.outputs ? layout.output_shift
                                                             : layout.scratch_shift;
    T* const constants = static_cast<T*>(const_cast<void*>(plan.constants));
    return address < 0 ? constants + ~address : line(item.row) + (address + shift);
  }

  // Calls visit(item, share) for this thread's part of some vectors. A vector gets as few threads
  // as keep the block busy and a warp's accesses in different banks.
  template <typename Visit>
  SENSORSERVE_INLINE void each_vector(int positions, int width, Visit visit) const {
    const int items = positions << layout.log_rows;
    int log_lanes = rows() >= 8 ? 2 : 0;
    while (1 << log_lanes < width &&
           (rows() << log_lanes < kWarp || items < layout.threads >> log_lanes)) {
      ++log_lanes;
    }
    const int thread = threadIdx.x, lanes = 1 << log_lanes;
#pragma unroll 1
    for (int i = thread >> log_lanes; i < items; i += layout.threads >> log_lanes) {
      visit(item(i), Share{thread & (lanes - 1), lanes});
    }
  }

  // x: [count, inputs]. Rows past the last are zero. Each thread has several loads under way.
  SENSORSERVE_INLINE void read(Input x, int count) const {
    constexpr int kAtOnce = 4;
    const int width = plan.inputs, end = whole_quads(width) << layout.log_rows;
    with_elements<T>(x, [&](auto* elements) {
#pragma unroll 1
      for (int first = threadIdx.x; first < end; first += kAtOnce * layout.threads) {
        T values[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const auto [j, row] = value(first + i * layout.threads);
          values[i] = row < count && j < width ? widen(elements[row * width + j]) : T(0);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const auto [j, row] = value(first + i * layout.threads);
          if (j < width) line(row)[j] = values[i];
        }
      }
    });
  }

  // y: [count, outputs]
  SENSORSERVE_INLINE void write(Output y, int count) const {
    const int width = plan.outputs, first = plan.inputs + layout.output_shift;
#pragma unroll 1
    for (int i = threadIdx.x; i < whole_quads(width) << layout.log_rows; i += layout.threads) {
      const auto [j, row] = value(i);
      if (row < count && j < width) store(y, row * width + j, line(row)[first + j]);
    }
  }

 private:
  // Numbers the values of one vector in each row: a quad of every row, and then the next quad.
  SENSORSERVE_INLINE Item value(int i) const {
    const Item quad = item(i >> 2);
    return {quad.position * kQuad + (i & 3), quad.row};
  }
};

}  // namespace sensorserve::cuda
