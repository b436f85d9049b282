// Attention on blocks of queries and keys that fit in the cache.
//
// Scores are held transposed, with the queries across the SIMD lanes. The softmax then needs no
// reduction across lanes, and keys and values are used where they lie, without packing.
#include "cpu/convert.h"
#include "cpu/kernels.h"
#include "cpu/multiply.h"
#include "cpu/vector_math.h"

namespace sensorserve::cpu {
namespace {

constexpr int64_t kQueries = 64, kKeys = 96;

// One block of queries, and what both passes do with it. "Columns" are [any][kQueries] arrays.
template <typename T>
class QueryBlock {
 public:
  int64_t count = 0;
  int64_t lanes = 0;  // count, rounded up to whole vectors. The extra queries are zero.

  explicit QueryBlock(const AttentionInputs& job)
      : job_(job),
        buffer_(kQueries * (job.depth > job.value_depth ? job.depth : job.value_depth)),
        queries_(job.depth * kQueries),
        scores_(kKeys * kQueries) {}

  // Returns the index of its first query among all batches.
  int64_t start(int64_t batch, int64_t first) {
    first_ = first;
    count = smaller(kQueries, job_.queries - first);
    lanes = ceil_div(count, kLanes<T>) * kLanes<T>;
    const int64_t index = batch * job_.queries + first;
    read_columns(job_.q + index * job_.depth, job_.depth, queries_.get());
    return index;
  }

  int64_t visible_keys() const { return job_.visible_keys(first_ + count); }

  // from: [count, width]
  void read_columns(Input from, int64_t width, T* columns) const {
    if (count < lanes) std::memset(columns, 0, width * kQueries * sizeof(T));
    const T* rows = readable(from, count * width, buffer_.get());
    copy<T>({rows, 1, width}, width, count, {columns, kQueries});
  }

  // to: [count, width]
  void write_columns(const T* columns, int64_t width, Output to) const {
    T* rows = writable(to, buffer_.get());
    copy<T>({columns, 1, kQueries}, count, width, {rows, width});
    commit(rows, count * width, to);
  }

  // Columns of unscaled scores against k: [keys, depth].
  T* scores(const T* k, int64_t keys) const {
    multiply<T>(keys, lanes, job_.depth, {k, job_.depth, 1}, {queries_.get(), kQueries, 1},
                {scores_.get(), kQueries});
    return scores_.get();
  }

  // The scaled scores of key number `key` for one vector of queries, with -inf where it is hidden.
  SENSORSERVE_INLINE Vec<T> scaled(Vec<T> scores, int64_t key, int64_t lane) const {
    scores *= T(job_.scale);
    const int64_t hidden = job_.causal ? key - first_ - lane : 0;
    if (hidden <= 0) return scores;
    return lane_numbers<T>() < T(hidden) ? broadcast<T>(-INFINITY) : scores;
  }

 private:
  const AttentionInputs job_;
  int64_t first_ = 0;
  Scratch<T> buffer_, queries_, scores_;
};

template <typename T>
void scale_column(T* column, int64_t width, Vec<T> factor) {
  for (int64_t d = 0; d < width; ++d)
    store(column + d * kQueries, load(column + d * kQueries) * factor);
}

template <typename T>
void forward(const Attention& job, int64_t begin, int64_t end) {
  const VectorMath<T> m;
  const int64_t depth = job.depth, value_depth = job.value_depth;
  const int64_t blocks = ceil_div(job.queries, kQueries);
  QueryBlock<T> block(job);
  const Scratch<T> sums(value_depth * kQueries), k_buffer(kKeys * depth),
      v_buffer(kKeys * value_depth);
  for (int64_t task = begin; task < end; ++task) {
    const int64_t batch = task / blocks, index = block.start(batch, task % blocks * kQueries);
    RunningSoftmax<Vec<T>> softmax[kQueries / kLanes<T>];
    for (auto& each : softmax) each = {m.all(-INFINITY), Vec<T>{}};
    for (int64_t key = 0; key < block.visible_keys(); key += kKeys) {
      const int64_t keys = smaller(kKeys, block.visible_keys() - key), at = batch * job.keys + key;
      T* scores = block.scores(readable(job.k + at * depth, keys * depth, k_buffer.get()), keys);
      for (int64_t lane = 0; lane < block.lanes; lane += kLanes<T>) {
        Vec<T> maximum = m.all(-INFINITY), total{};
        for (int64_t j = 0; j < keys; ++j) {
          T* place = scores + j * kQueries + lane;
          const Vec<T> score = block.scaled(load(place), key + j, lane);
          store(place, score);
          maximum = at_least(maximum, score);
        }
        auto& running = softmax[lane / kLanes<T>];
        const Vec<T> factor = running.raise(m, maximum), shift = running.shift(m);
        if (key > 0) scale_column(sums.get() + lane, value_depth, factor);
#pragma GCC unroll 4
        for (int64_t j = 0; j < keys; ++j) {
          T* place = scores + j * kQueries + lane;
          const Vec<T> weight = m.exp_of_negative(load(place) - shift);
          store(place, weight);
          total += weight;
        }
        running.total += total;
      }
      const T* v = readable(job.v + at * value_depth, keys * value_depth, v_buffer.get());
      multiply<T>(value_depth, block.lanes, keys, {v, 1, value_depth}, {scores, kQueries, 1},
                  {sums.get(), kQueries}, {key > 0 ? sums.get() : nullptr, kQueries});
    }
    T lse[kQueries];
    for (int64_t lane = 0; lane < block.lanes; lane += kLanes<T>) {
      scale_column(sums.get() + lane, value_depth, softmax[lane / kLanes<T>].inverse_total());
      store(lse + lane, softmax[lane / kLanes<T>].log_sum_exp(m));
    }
    block.write_columns(sums.get(), value_depth, job.out + index * value_depth);
    write(lse, block.count, job.lse + index);
  }
}

// A task is a whole batch, because every block of queries adds to the same key and value gradients.
template <typename T>
void backward(const AttentionBackward& job, int64_t begin, int64_t end) {
  const int64_t depth = job.depth, value_depth = job.value_depth;
  QueryBlock<T> block(job);
  const Scratch<T> q_buffer(kQueries * depth), grad_buffer(kQueries * value_depth);
  const Scratch<T> k_buffer(kKeys * depth), v_buffer(kKeys * value_depth);
  const Scratch<T> grad_columns(value_depth * kQueries), slopes(kKeys * kQueries);
  const Scratch<T> q_grad(depth * kQueries), k_grad(job.keys * depth),
      v_grad(job.keys * value_depth);
  for (int64_t batch = begin; batch < end; ++batch) {
    std::memset(k_grad.get(), 0, job.keys * depth * sizeof(T));
    std::memset(v_grad.get(), 0, job.keys * value_depth * sizeof(T));
    for (int64_t first = 0; first < job.queries; first += kQueries) {
      const int64_t index = block.start(batch, first), count = block.count;
      const T* q = readable(job.q + index * depth, count * depth, q_buffer.get());
      const T* grad =
          readable(job.grad + index * value_depth, count * value_depth, grad_buffer.get());
      block.read_columns({grad, kDType<T>}, value_depth, grad_columns.get());
      T lse[kQueries] = {}, delta[kQueries] = {};
      read(job.lse + index, 1, count, lse);
      read(job.delta + index, 1, count, delta);
      for (int64_t key = 0; key < block.visible_keys(); key += kKeys) {
        const int64_t keys = smaller(kKeys, block.visible_keys() - key),
                      at = batch * job.keys + key;
        const T* k = readable(job.k + at * depth, keys * depth, k_buffer.get());
        const T* v = readable(job.v + at * value_depth, keys * value_depth, v_buffer.get());
        T* weights = block.scores(k, keys);
        multiply<T>(keys, block.lanes, value_depth, {v, value_depth, 1},
                    {grad_columns.get(), kQueries, 1}, {slopes.get(), kQueries});
        for (int64_t j = 0; j < keys; ++j) {
          for (int64_t lane = 0; lane < block.lanes; lane += kLanes<T>) {
            T *weight = weights + j * kQueries + lane, *slope = slopes.get() + j * kQueries + lane;
            const Vec<T> p =
                VectorMath<T>::exp(block.scaled(load(weight), key + j, lane) - load(lse + lane));
            store(weight, p);
            store(slope, p * (load(slope) - load(delta + lane)) * T(job.scale));
          }
        }
        auto add_to_keys = [&](const T* columns, const T* rows, int64_t width, T* sums) {
          multiply<T>(keys, width, count, {columns, kQueries, 1}, {rows, width, 1},
                      {sums + key * width, width}, {sums + key * width, width});
        };
        add_to_keys(weights, grad, value_depth, v_grad.get());
        add_to_keys(slopes.get(), q, depth, k_grad.get());
        multiply<T>(depth, block.lanes, keys, {k, 1, depth}, {slopes.get(), kQueries, 1},
                    {q_grad.get(), kQueries}, {key > 0 ? q_grad.get() : nullptr, kQueries});
      }
      block.write_columns(q_grad.get(), depth, job.q_grad + index * depth);
    }
    write(k_grad.get(), job.keys * depth, job.k_grad + batch * job.keys * depth);
    write(v_grad.get(), job.keys * value_depth, job.v_grad + batch * job.keys * value_depth);
  }
}

}  // namespace

template <>
Tasks Kernel<kVariant, Attention>::tasks(const Attention& job) {
  return {job.batches * ceil_div(job.queries, kQueries),
          smaller(job.queries, kQueries) * job.keys * (job.depth + job.value_depth + 16)};
}

template <>
void Kernel<kVariant, Attention>::run(const Attention& job, int64_t begin, int64_t end) {
  with_compute_type(job.q.dtype, [&](auto zero) { forward<decltype(zero)>(job, begin, end); });
}

template <>
Tasks Kernel<kVariant, AttentionBackward>::tasks(const AttentionBackward& job) {
  return {job.batches, job.queries * job.keys * (3 * job.depth + 2 * job.value_depth + 16)};
}

template <>
void Kernel<kVariant, AttentionBackward>::run(const AttentionBackward& job, int64_t begin,
                                              int64_t end) {
  with_compute_type(job.q.dtype, [&](auto zero) { backward<decltype(zero)>(job, begin, end); });
}

}  // namespace sensorserve::cpu
