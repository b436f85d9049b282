// The rows that a row program works on at one time.
#pragma once

#include "cpu/simd.h"
#include "math/program.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {

constexpr int kTileRows = 48;

// For 0 < lanes <= kLanes. Only AVX-512 masks an access at no cost.
template <typename T>
SENSORSERVE_INLINE Vec<T> load_lanes(const T* from, int lanes) {
  return kVariant != Variant::avx512 && lanes == kLanes<T> ? load(from) : load_first(from, lanes);
}

template <typename T>
SENSORSERVE_INLINE void store_lanes(T* to, Vec<T> v, int lanes) {
  kVariant != Variant::avx512&& lanes == kLanes<T> ? store(to, v) : store_first(to, v, lanes);
}

// Each row's slots lie together. A whole vector may be loaded from any slot, but a store must keep
// to the step's own.
template <typename T>
struct Tile {
  T* slots;
  int64_t stride;
  int rows;

  SENSORSERVE_INLINE T* at(int row, int slot) const { return slots + row * stride + slot; }

  // Writes a step's output. column(j, lanes) returns a function from a row's number to the vector
  // of its outputs j and up, so that it can load its constants once for all the rows.
  template <typename Column>
  SENSORSERVE_INLINE void write(const Step& step, Column column) const {
    const Tile tile = *this;  // Local copies cannot alias the stores.
    const int to = step.to, width = step.width;
    for (int j = 0; j < width; j += kLanes<T>) {
      const int lanes = smaller(kLanes<T>, width - j);
      const auto of_row = column(j, lanes);
      for (int r = 0; r < tile.rows; ++r) store_lanes(tile.at(r, to + j), of_row(r), lanes);
    }
  }
};

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
