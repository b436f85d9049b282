// A panel of b, two vectors wide, stays in L1 while tiles of a pass by. Elements of a are broadcast
// from where they lie, so a is never packed, and b only if its layout would be slow or ragged.
#include "cpu/multiply.h"

#include "cpu/transpose.h"
#include "math/array.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {
namespace {

constexpr int64_t kPanelDepth = 256;

// The product of some rows of a with one panel.
template <typename T>
struct Strip {
  int64_t depth;
  View<T> a;
  Lines<const T> b;
  Lines<T> c;
  Lines<const T> start;
  int last_lanes;  // Of c's last vector.
};

template <typename T, int Rows, int Vectors>
SENSORSERVE_INLINE void tile(const Strip<T>& strip, int64_t row) {
  const bool ragged = strip.last_lanes < kLanes<T>;
  Vec<T> sums[Rows][Vectors];
  SENSORSERVE_UNROLL
  for (int i = 0; i < Rows; ++i) {
    SENSORSERVE_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[i][v] = Vec<T>{};
  }
  const int64_t a_row = strip.a.row, a_column = strip.a.column, b_row = strip.b.stride;
  const T* a = strip.a.data + row * a_row;
  const T* b = strip.b.data;
  int64_t a_at = 0, b_at = 0, left = strip.depth;
  auto step = [&]() __attribute__((always_inline)) {
    Vec<T> right[Vectors];
    SENSORSERVE_UNROLL
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + b_at + v * kLanes<T>);
    SENSORSERVE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vec<T> value = broadcast(a[i * a_row + a_at]);
      SENSORSERVE_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[i][v] = fma(value, right[v], sums[i][v]);
    }
    a_at += a_column;
    b_at += b_row;
  };
  for (; left >= 2; left -= 2) step(), step();
  if (left) step();
  // Each of these is copied out, since a store of T could alias anything in `strip`.
  const Lines<const T> start = strip.start;
  const Lines<T> c = strip.c;
  const int last_lanes = strip.last_lanes;
  auto finish = [&](bool partly, bool adding) __attribute__((always_inline)) {
    SENSORSERVE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      SENSORSERVE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const bool part = partly && v == Vectors - 1;
        if (adding) {
          const T* from = start.data + (row + i) * start.stride + v * kLanes<T>;
          sums[i][v] += part ? load_first(from, last_lanes) : load(from);
        }
        T* to = c.data + (row + i) * c.stride + v * kLanes<T>;
        part ? store_first(to, sums[i][v], last_lanes) : store(to, sums[i][v]);
      }
    }
  };
  if (ragged) {
    finish(true, start.data != nullptr);
  } else if (start.data) {
    finish(false, true);
  } else {
    finish(false, false);
  }
}

// Rows from `row` on, in tiles of Rows, and the rest in ever smaller tiles.
template <typename T, int Vectors,
          int Rows = (kAccumulators / Vectors < 8 ? kAccumulators / Vectors : 8)>
SENSORSERVE_INLINE void tiles(const Strip<T>& strip, int64_t row, int64_t rows) {
  for (; row + Rows <= rows; row += Rows) tile<T, Rows, Vectors>(strip, row);
  if constexpr (Rows > 1) tiles<T, Vectors, (Rows > 4 ? 4 : Rows / 2)>(strip, row, rows);
}

}  // namespace

template <typename T>
void copy(View<T> from, int64_t rows, int64_t columns, Lines<T> to) {
  int64_t done = 0;  // Columns.
  if (from.column == 1) {
    done = columns / kLanes<T> * kLanes<T>;
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < done; j += kLanes<T>) {
        store(to.data + i * to.stride + j, load(from.data + i * from.row + j));
      }
    }
  } else if (from.row == 1 && rows >= kPiece<T>) {
    for (; done + kLanes<T> <= columns; done += kLanes<T>) {
      for (int64_t next = 0; next < rows; next += kPiece<T>) {
        const int64_t i = smaller(next, rows - kPiece<T>);  // The last square may overlap.
        Vec<T> lines[kPiece<T>];
        load_columns<T>([&](int lane) { return from.data + (done + lane) * from.column + i; },
                        lines);
        SENSORSERVE_UNROLL
        for (int r = 0; r < kPiece<T>; ++r) store(to.data + (i + r) * to.stride + done, lines[r]);
      }
    }
  }
  for (int64_t j = done; j < columns; ++j) {
    for (int64_t i = 0; i < rows; ++i) {
      to.data[i * to.stride + j] = from.data[i * from.row + j * from.column];
    }
  }
}

template <typename T>
void multiply(int64_t m, int64_t n, int64_t k, View<T> a, View<T> b, Lines<T> c,
              Lines<const T> start) {
  constexpr int kWidth = 2 * kLanes<T>;
  alignas(64) T panel[kPanelDepth * kWidth];
  // Rows this far apart share too few cache sets to stay in L1.
  const bool in_place = b.column == 1 && (b.row * sizeof(T) % 512 != 0 || m <= 8);
  for (int64_t k0 = 0; k0 < k; k0 += kPanelDepth) {
    const int64_t depth = smaller(kPanelDepth, k - k0);
    for (int64_t j = 0; j < n; j += kWidth) {
      const int width = smaller(kWidth, n - j), padded = width > kLanes<T> ? kWidth : kLanes<T>;
      const View<T> part{b.data + k0 * b.row + j * b.column, b.row, b.column};
      Strip<T> strip{depth,
                     {a.data + k0 * a.column, a.row, a.column},
                     {part.data, part.row},
                     {c.data + j, c.stride},
                     {start.data ? start.data + j : nullptr, start.stride},
                     width - padded + kLanes<T>};
      if (!in_place || width < padded) {
        if (width < padded) std::memset(panel, 0, depth * padded * sizeof(T));
        copy(part, depth, width, {panel, padded});
        strip.b = {panel, padded};
      }
      padded == kWidth ? tiles<T, 2>(strip, 0, m) : tiles<T, 1>(strip, 0, m);
    }
    start = {c.data, c.stride};
  }
}

template void copy(View<float>, int64_t, int64_t, Lines<float>);
template void copy(View<double>, int64_t, int64_t, Lines<double>);
template void multiply(int64_t, int64_t, int64_t, View<float>, View<float>, Lines<float>,
                       Lines<const float>);
template void multiply(int64_t, int64_t, int64_t, View<double>, View<double>, Lines<double>,
                       Lines<const double>);

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
