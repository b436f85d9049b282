// The elementwise kernel. An operand that is strided, broadcast or 16-bit is gathered into a small
// buffer first, so that the formula's loop only ever sees dense values of the compute type.
#include "cpu/activate.h"
#include "cpu/convert.h"
#include "cpu/kernels.h"
#include "cpu/vector_math.h"

namespace sensorserve::cpu {
namespace {

constexpr int64_t kChunk = 1024;

template <typename T>
using Loop = void (*)(VectorMath<T>, const T* const*, T*, int64_t);

template <typename D, typename T>
SENSORSERVE_INTERLEAVED __attribute__((flatten, noinline)) void loop(VectorMath<T> m,
                                                                     const T* const* inputs, T* to,
                                                                     int64_t count) {
  const T* from[D::kArity];
  for (int j = 0; j < D::kArity; ++j) from[j] = inputs[j];
  transform(from, to, count,
            [m](const auto& in) __attribute__((always_inline)) { return D::apply(m, in); });
}

template <typename T>
const T* gather(const Map& job, const Map::Operand& operand, int64_t first, int64_t count,
                T* buffer) {
  if (!operand.strided) return readable(operand.array + first, count, buffer);
  for (int64_t done = 0, run; done < count; done += run) {
    run = smaller(count - done, job.sizes[0] - (first + done) % job.sizes[0]);
    read(operand.array + job.offset(operand, first + done), operand.strides[0], run, buffer + done);
  }
  return buffer;
}

template <typename T>
void run_elements(const Map& job, int64_t first, int64_t end) {
  Loop<T> apply = nullptr;
  int arity = 0;
  job.with_direction([&](auto direction) {
    apply = loop<decltype(direction), T>;
    arity = direction.kArity;
  });
  const VectorMath<T> m{{}, {T(job.scalars[0]), T(job.scalars[1])}};
  alignas(64) T buffers[Map::kMaxInputs + 1][kChunk];
  bool buffered = job.output.dtype != kDType<T>;
  for (int j = 0; j < arity; ++j) {
    buffered |= job.inputs[j].strided || job.inputs[j].array.dtype != kDType<T>;
  }
  for (int64_t count; first < end; first += count) {
    count = buffered ? smaller(kChunk, end - first) : end - first;
    const T* inputs[Map::kMaxInputs];
    for (int j = 0; j < arity; ++j)
      inputs[j] = gather(job, job.inputs[j], first, count, buffers[j]);
    T* results = writable(job.output + first, buffers[Map::kMaxInputs]);
    apply(m, inputs, results, count);
    commit(results, count, job.output + first);
  }
}

}  // namespace

inline namespace SENSORSERVE_VARIANT {

template <typename T>
void activate(int activation, T* values, int64_t count) {
  Activations::visit(activation, [&](auto formula) {
    loop<Direction<decltype(formula), false>, T>({}, &values, values, count);
  });
}
template void activate(int, float*, int64_t);
template void activate(int, double*, int64_t);

}  // namespace SENSORSERVE_VARIANT

template <>
Tasks Kernel<kVariant, Map>::tasks(const Map& job) {
  return {ceil_div(job.count, kChunk), 12 * kChunk};
}

template <>
void Kernel<kVariant, Map>::run(const Map& job, int64_t begin, int64_t end) {
  with_compute_type(job.output.dtype, [&](auto zero) {
    run_elements<decltype(zero)>(job, begin * kChunk, smaller(end * kChunk, job.count));
  });
}

}  // namespace sensorserve::cpu
