// The row kernel. A formula passes over its row several times, while the row is in the cache.
#include "cpu/convert.h"
#include "cpu/kernels.h"
#include "cpu/vector_math.h"

namespace sensorserve::cpu {
namespace {

// The `row` of math/rows.h.
template <typename T>
struct Row {
  const T* inputs[Rows::kMaxInputs];
  T* output;
  int64_t width;
  T* column_sums[Rows::kColumnSums];

  T first(int i) const { return inputs[i][0]; }
  bool has(int i) const { return inputs[i] != nullptr; }

  template <typename F>
  T max(F f) const {
    return reduce<false>(f, 0, width, -INFINITY,
                         [](Vec<T> most, Vec<T> x) { return at_least(most, x); });
  }

  template <typename F>
  T sum(F f) const {
    return blockwise_sum<false>(f);
  }

  template <typename F>
  void write(F f) const {
    each_vector([=, to = output](auto at, auto, auto put) { put(to, f(at)); });
  }

  template <typename F, typename G, typename H>
  void write_and_sum(F f, G g, H h) const {
    if (!column_sums[0]) return write(f);
    T *const to = output, *const first = column_sums[0], *const second = column_sums[1];
    each_vector<true>([=](auto at, auto get, auto put) {
      const Vec<T> values[] = {f(at), get(first) + g(at), get(second) + h(at)};
      put(to, values[0]), put(first, values[1]), put(second, values[2]);
    });
  }

  template <typename F>
  void write_shares(F f, T total) const {
    const T factor = total / blockwise_sum<true>(f);
    transform<T, 1>({output}, output, width, [=](const auto& in) { return in[0] * factor; });
  }

  void write_result(T value) const { *output = value; }

 private:
  auto whole(int64_t i) const {
    return [this, i](int input) { return load(inputs[input] + i); };
  }
  auto part(int64_t i, int lanes) const {
    return [this, i, lanes](int input) { return load_first(inputs[input] + i, lanes); };
  }

  // Calls body(at, get, put) along the row. get(array) and put(array, value) work at that place.
  template <bool Backward = false, typename Body>
  void each_vector(Body body) const {
    const Row row = *this;  // A local copy cannot alias the stores.
    int64_t i = 0;
#pragma GCC unroll 2
    for (; i + kLanes<T> <= row.width; i += kLanes<T>) {
      prefetch(row.inputs[0], row.width + i);  // The next row.
      if constexpr (Backward) prefetch(row.inputs[2], row.width + i);
      prefetch(row.output, row.width + i);
      body(
          row.whole(i), [i](const T* from) { return load(from + i); },
          [i](T* to, Vec<T> value) { store(to + i, value); });
    }
    const int lanes = row.width - i;
    if (lanes == 0) return;
    body(
        row.part(i, lanes), [=](const T* from) { return load_first(from + i, lanes); },
        [=](T* to, Vec<T> value) { store_first(to + i, value, lanes); });
  }

  // Blocks are added up in double, so that a long row does not swamp its last terms.
  template <bool Keep, typename F>
  T blockwise_sum(F f) const {
    constexpr int64_t kBlock = 2048;
    double total = 0;
    for (int64_t i = 0; i < width; i += kBlock) {
      const T block = reduce<Keep>(f, i, smaller(width, i + kBlock), 0,
                                   [](Vec<T> a, Vec<T> b) { return a + b; });
      if (width <= kBlock) return block;
      total += block;
    }
    return total;
  }

  // Over the places i to end - 1. With Keep, it also stores f to the output.
  template <bool Keep, typename F, typename Combine>
  T reduce(F f, int64_t i, int64_t end, T identity, Combine combine) const {
    constexpr int kVectors = sizeof(T) == 4 ? 4 : 1, kStep = kVectors * kLanes<T>;
    Vec<T> partial[kVectors];
    SENSORSERVE_UNROLL
    for (Vec<T>& each : partial) each = broadcast(identity);
    for (; i + kStep <= end; i += kStep) {
      SENSORSERVE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec<T> value = f(whole(i + v * kLanes<T>));
        if constexpr (Keep) store(output + i + v * kLanes<T>, value);
        partial[v] = combine(partial[v], value);
      }
    }
    Vec<T> total = partial[0];
    if constexpr (kVectors == 4)
      total = combine(combine(total, partial[1]), combine(partial[2], partial[3]));
    for (; i < end; i += kLanes<T>) {
      const int lanes = smaller(kLanes<T>, end - i);
      const Vec<T> value = f(part(i, lanes));
      if constexpr (Keep) store_first(output + i, value, lanes);
      total = combine(total, lane_numbers<T>() < T(lanes) ? value : broadcast(identity));
    }
    return across_lanes<T>(total, combine);
  }
};

template <typename Formula, typename T>
__attribute__((flatten, noinline)) void run_rows(const Rows& job, int64_t begin, int64_t end) {
  const VectorMath<T> m{{}, {T(job.scalar)}};
  const int64_t outputs = Formula::kReduces ? 1 : job.width;
  const bool converts = job.inputs[0].array.dtype != kDType<T>;
  const Scratch<T> scratch(converts ? (Rows::kMaxInputs + 1) * (job.width + 1) : 0);
  auto buffer = [&](int j) { return converts ? scratch.get() + j * (job.width + 1) : nullptr; };
  Row<T> row{{}, nullptr, job.width, {}};
  for (int64_t r = begin, next_part = begin; r < end; ++r) {
    if (job.column_sums[0].data && r == next_part) {
      for (int j = 0; j < Rows::kColumnSums; ++j) {
        row.column_sums[j] =
            static_cast<T*>(job.column_sums[j].data) + r / job.part_rows * job.width;
        std::memset(row.column_sums[j], 0, job.width * sizeof(T));
      }
      next_part += job.part_rows;
    }
    SENSORSERVE_UNROLL
    for (int j = 0; j < Rows::kMaxInputs; ++j) {
      const Rows::Operand& input = job.inputs[j];
      if (input.array.data && (input.stride != 0 || r == begin)) {
        row.inputs[j] = readable(input.array + r * input.stride, input.width, buffer(j));
      }
    }
    row.output = writable(job.output + r * outputs, buffer(Rows::kMaxInputs));
    Formula::run(m, row);
    commit(row.output, outputs, job.output + r * outputs);
  }
}

}  // namespace

template <>
Tasks Kernel<kVariant, Rows>::tasks(const Rows& job) {
  return {job.parts(), job.part_rows * (16 * job.width + 500)};
}

template <>
void Kernel<kVariant, Rows>::run(const Rows& job, int64_t begin, int64_t end) {
  const int64_t first = begin * job.part_rows, last = smaller(end * job.part_rows, job.rows);
  with_compute_type(job.output.dtype, [&](auto zero) {
    job.with_formula(
        [&](auto formula) { run_rows<decltype(formula), decltype(zero)>(job, first, last); });
  });
}

}  // namespace sensorserve::cpu
