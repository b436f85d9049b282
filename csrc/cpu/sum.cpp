// Sums over the middle dimension. A task takes one part of up to kColumns columns.
#include "cpu/convert.h"
#include "cpu/kernels.h"
#include "cpu/vector_math.h"

namespace sensorserve::cpu {
namespace {

constexpr int64_t kColumns = 256;

template <typename T>
void run_task(const Sum& job, int64_t task) {
  const int64_t blocks = ceil_div(job.inner, kColumns), column = task % blocks * kColumns;
  const int64_t slice = task / blocks, first = slice % job.parts() * job.part_length;
  const int64_t columns = smaller(kColumns, job.inner - column);
  const int64_t length = smaller(job.part_length, job.length - first);
  const Input x = job.x + ((slice / job.parts() * job.length + first) * job.inner + column);
  // Narrow rows lie end to end, so several are added at once and folded together afterwards.
  const int64_t together = smaller(length, job.inner < 64 ? 64 / job.inner : 1);
  alignas(64) T sums[kColumns], buffer[kColumns];
  std::memset(sums, 0, together * columns * sizeof(T));
  for (int64_t j = 0; j < length; j += together) {
    const int64_t count = smaller(together, length - j) * columns;
    transform<T, 2>({sums, readable(x + j * job.inner, count, buffer)}, sums, count,
                    [](const auto& in) { return in[0] + in[1]; });
  }
  for (int64_t i = 0; i < columns; ++i) {
    for (int64_t j = 1; j < together; ++j) sums[i] += sums[j * columns + i];
    sums[i] *= T(job.scale);
  }
  write(sums, columns, job.y + (slice * job.inner + column));
}

}  // namespace

template <>
Tasks Kernel<kVariant, Sum>::tasks(const Sum& job) {
  return {job.outer * job.parts() * ceil_div(job.inner, kColumns),
          4 * smaller(job.length, job.part_length) * smaller(job.inner, kColumns) + 500};
}

template <>
void Kernel<kVariant, Sum>::run(const Sum& job, int64_t begin, int64_t end) {
  with_compute_type(job.y.dtype, [&](auto zero) {
    for (int64_t task = begin; task < end; ++task) run_task<decltype(zero)>(job, task);
  });
}

}  // namespace sensorserve::cpu
