// In `multiply`, a panel of b, two vectors wide, stays in L1 while tiles of a pass by. Elements of
// a are broadcast from where they lie, so a is never packed, and b only if its layout would be
// slow. In PackedProduct, a few rows of a stay in L1 while wider panels of b pass by from L2.
#include "cpu/multiply.h"

#include <algorithm>

#include "cpu/packed_product.h"
#include "cpu/transpose.h"
#include "math/array.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {
namespace {

// The product of a with a panel of b that is up to four vectors wide.
template <typename T>
struct Strip {
  int64_t rows, depth;
  View<T> a;
  Lines<const T> b;
  Lines<T> c;
  Lines<const T> start;
  int lanes;  // Of a ragged panel.
};

template <typename T, int Rows, int Vectors, bool Ragged>
SENSORSERVE_INLINE void tile(const Strip<T>& strip, const T* a, const T* b, T* c, int64_t row) {
  auto get = [&](const T* from) { return Ragged ? load_first(from, strip.lanes) : load(from); };
  Vec<T> sums[Rows][Vectors];
  SENSORSERVE_UNROLL
  for (int i = 0; i < Rows; ++i) {
    SENSORSERVE_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[i][v] = Vec<T>{};
  }
  // Two pointers, each with offsets of up to three rows, leave the loop enough registers.
  const T* half[2] = {a + row * strip.a.row, a + (row + (Rows + 1) / 2) * strip.a.row};
  int64_t left = strip.depth;
  do {
    Vec<T> right[Vectors];
    SENSORSERVE_UNROLL
    for (int v = 0; v < Vectors; ++v) right[v] = get(b + v * kLanes<T>);
    SENSORSERVE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vec<T> value =
          broadcast(half[i / ((Rows + 1) / 2)][i % ((Rows + 1) / 2) * strip.a.row]);
      SENSORSERVE_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[i][v] = fma(value, right[v], sums[i][v]);
    }
    half[0] += strip.a.column;
    half[1] += strip.a.column;
    b += strip.b.stride;
  } while (--left);
  if (strip.start.data) {
    const T* from = strip.start.data + row * strip.start.stride;
    SENSORSERVE_UNROLL
    for (int i = 0; i < Rows; ++i, from += strip.start.stride) {
      SENSORSERVE_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[i][v] += get(from + v * kLanes<T>);
    }
  }
  c += row * strip.c.stride;
  SENSORSERVE_UNROLL
  for (int i = 0; i < Rows; ++i, c += strip.c.stride) {
    SENSORSERVE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Ragged ? store_first(c, sums[i][v], strip.lanes) : store(c + v * kLanes<T>, sums[i][v]);
    }
  }
}

// Rows from `row` on, in tiles of Rows, and the rest in ever smaller tiles.
template <typename T, int Rows, int Vectors, bool Ragged>
SENSORSERVE_INLINE void tiles(const Strip<T>& strip, const T* a, const T* b, T* c, int64_t row) {
  for (; row + Rows <= strip.rows; row += Rows) tile<T, Rows, Vectors, Ragged>(strip, a, b, c, row);
  if constexpr (Rows > 1) {
    if (row < strip.rows) tiles<T, (Rows > 4 ? 4 : Rows / 2), Vectors, Ragged>(strip, a, b, c, row);
  }
}

template <typename T, int Vectors, bool Ragged>
__attribute__((noinline)) void run_strip(const Strip<T>& given, const Repeat& repeat) {
  constexpr int kRows = Vectors == 4 ? 6 : std::min(kAccumulators / Vectors, 8);
  const Strip<T> strip = given;  // A local copy cannot alias the stores to c.
  for (int64_t r = 0; r < repeat.count; ++r) {
    tiles<T, kRows, Vectors, Ragged>(strip, strip.a.data + r * repeat.a,
                                     strip.b.data + r * repeat.b, strip.c.data + r * repeat.c, 0);
  }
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
              Lines<const T> start, const Repeat& repeat) {
  // Rows a multiple of 512 bytes apart share too few cache sets to stay in L1.
  const bool in_place = b.column == 1 && (b.row * sizeof(T) % 512 != 0 || m <= 8);
  if (repeat.count > 1 && (!in_place || k > kPanelDepth)) {
    for (int64_t r = 0; r < repeat.count; ++r) {
      multiply(m, n, k, a, b, c, start);
      a.data += repeat.a, b.data += repeat.b, c.data += repeat.c;
    }
    return;
  }
  alignas(64) T panel[kPanelDepth * 2 * kLanes<T>];
  for (int64_t k0 = 0; k0 < k; k0 += kPanelDepth) {
    for (int64_t j = 0, width; j < n; j += width) {
      width = n - j >= 2 * kLanes<T> ? 2 * kLanes<T> : smaller(kLanes<T>, n - j);
      const View<T> part{b.data + k0 * b.row + j * b.column, b.row, b.column};
      Strip<T> strip{m,
                     smaller(kPanelDepth, k - k0),
                     {a.data + k0 * a.column, a.row, a.column},
                     {part.data, part.row},
                     {c.data + j, c.stride},
                     {start.data ? start.data + j : nullptr, start.stride},
                     static_cast<int>(width)};
      if (!in_place) {
        strip.b = {panel, width};
        copy(part, strip.depth, width, {panel, width});
      }
      if (width == 2 * kLanes<T>) {
        run_strip<T, 2, false>(strip, repeat);
      } else if (width == kLanes<T>) {
        run_strip<T, 1, false>(strip, repeat);
      } else {
        run_strip<T, 1, true>(strip, repeat);
      }
    }
    start = {c.data, c.stride};
  }
}

template <typename T>
void PackedProduct<T>::multiply(int64_t m, int64_t n, int64_t k, View<T> a, View<T> b, Lines<T> c,
                                Lines<const T> start) const {
  if (!pays(m, n, k)) return cpu::multiply(m, n, k, a, b, c, start);
  auto from = [](View<T> view, int64_t i, int64_t j) -> View<T> {
    return {view.data + i * view.row + j * view.column, view.row, view.column};
  };
  auto start_at = [&](int64_t i, int64_t j) -> Lines<const T> {
    return {start.data ? start.data + i * start.stride + j : nullptr, start.stride};
  };
  const int64_t whole = n / kWidth * kWidth;
  T *const lines = memory_.get(), *const panels = lines + kLines * kLineStride;
  for (int64_t j = 0; j < whole; j += kWidth) {
    copy(from(b, 0, j), k, kWidth, {panels + j * k, kWidth});
  }
  for (int64_t first = 0; first < m; first += kLines) {
    const int64_t rows = smaller(kLines, m - first);
    View<T> block = from(a, first, 0);
    if (a.column != 1) {
      copy(block, rows, k, {lines, kLineStride});
      block = {lines, kLineStride, 1};
    }
    for (int64_t i = 0; i < rows; i += kResidentLines) {
      for (int64_t j = 0; j < whole; j += kWidth) {
        const Strip<T> strip{smaller(kResidentLines, rows - i),
                             k,
                             from(block, i, 0),
                             {panels + j * k, kWidth},
                             {c.data + (first + i) * c.stride + j, c.stride},
                             start_at(first + i, j),
                             kWidth};
        run_strip<T, kWidth / kLanes<T>, false>(strip, {});
      }
    }
  }
  if (whole == n) return;
  cpu::multiply(m, n - whole, k, a, from(b, 0, whole), {c.data + whole, c.stride},
                start_at(0, whole));
}

template class PackedProduct<float>;
template class PackedProduct<double>;
template void copy(View<float>, int64_t, int64_t, Lines<float>);
template void copy(View<double>, int64_t, int64_t, Lines<double>);
template void multiply(int64_t, int64_t, int64_t, View<float>, View<float>, Lines<float>,
                       Lines<const float>, const Repeat&);
template void multiply(int64_t, int64_t, int64_t, View<double>, View<double>, Lines<double>,
                       Lines<const double>, const Repeat&);

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
