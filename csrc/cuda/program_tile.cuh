// The rows that a block takes through a row program, and their slots in shared memory.
#pragma once

#include "cuda/device.cuh"
#include "math/program.h"

namespace sensorserve::cuda {

// Each has 64 sums in registers, so a block of these fills a tile that leaves room for a second.
constexpr int kTileThreads = 128;

// How many values one 16-byte access moves.
template <typename T>
constexpr int kVector = 16 / sizeof(T);

// Slots are stored as [slot][row]. One vector of padding after each puts neighbouring slots four
// banks apart, so that a warp that takes eight slots of four rows meets every bank once.
template <typename T>
SENSORSERVE_ANYWHERE int slot_stride(int rows) {
  return rows > kVector<T> ? rows + kVector<T> : rows;
}

template <typename T>
struct Tile {
  T* slots;
  int log_rows;  // The rows are a power of two, and at least a vector.

  SENSORSERVE_INLINE int rows() const { return 1 << log_rows; }
  SENSORSERVE_INLINE int stride() const { return slot_stride<T>(rows()); }
  SENSORSERVE_INLINE T* at(int slot, int row) const { return slots + slot * stride() + row; }

  // x: [count, width], into the first slots. Rows past the last are zero.
  SENSORSERVE_INLINE void read(Input x, int count, int width) const {
    with_elements<T>(x, [&](auto* elements) {
      each_value(width, [&](int row, int j) {
        const T value = row < count && j < width ? widen(elements[row * width + j]) : T(0);
        if (j < width) *at(j, row) = value;
      });
    });
  }

  // y: [count, width], from the slots at `from`.
  SENSORSERVE_INLINE void write(int from, int count, int width, Output y) const {
    with_elements<T>(y, [&](auto* elements) {
      each_value(width, [&](int row, int j) {
        if (row < count && j < width) narrow(*at(from + j, row), elements[row * width + j]);
      });
    });
  }

 private:
  // Calls visit(row, j), with j up to `width` rounded up to eight. A warp takes eight neighbouring
  // values of a few rows, which suits both global memory and the banks.
  template <typename Visit>
  SENSORSERVE_INLINE void each_value(int width, Visit visit) const {
    const int count = (width + 7) / 8 * 8 << log_rows;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += kTileThreads) {
      visit(i / 8 & (rows() - 1), (i / 8 >> log_rows) * 8 + i % 8);
    }
  }
};

}  // namespace sensorserve::cuda
