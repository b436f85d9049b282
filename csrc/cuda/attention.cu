// Attention on 64 x 64 tiles of scores, which live only in registers and shared memory.
//
// A block owns one tile of the result, and so needs no atomics. A head wider than a tile takes
// several blocks, each of which works out the scores again; that keeps shared memory fixed, and
// puts no limit on the head's size.
#include "cuda/launch.cuh"
#include "cuda/product.cuh"

namespace sensorserve::cuda {
namespace {

template <typename T>
constexpr size_t kSharedBytes =
    (Product<T>::kSharedValues + kTile * Product<T>::kStride) * sizeof(T);

// One batch of a contiguous [batches, height, width] array, from row `first` on.
SENSORSERVE_INLINE Panel rows_of(Input array, int64_t batch, int64_t height, int64_t width,
                                 int64_t first) {
  return {{array + (batch * height + first) * width, width, 1}, height - first};
}

// Its transpose, from column `first` on.
SENSORSERVE_INLINE Panel columns_of(const Panel& rows, int64_t first) {
  return {rows.matrix.from(0, 0, first).transposed(), rows.matrix.row - first};
}

// A tile of a [batches, height, width] result.
struct Place {
  int64_t batch, row, column;

  SENSORSERVE_INLINE Place(int64_t task, int64_t height, int64_t width) {
    const int64_t across = ceil_div(width, kTile), down = ceil_div(height, kTile);
    batch = task / across / down;
    row = task / across % down * kTile;
    column = task % across * kTile;
  }
};

// The scaled scores of a tile of queries and keys, with -inf where a key is hidden or past the end.
template <typename T>
SENSORSERVE_INLINE Patch<T> scores(const AttentionInputs& job, int64_t batch, int64_t query,
                                   int64_t key) {
  Patch<T> tile;
  Product<T>::add(rows_of(job.q, batch, job.queries, job.depth, query),
                  rows_of(job.k, batch, job.keys, job.depth, key), job.depth, tile);
  tile.each([&](T& score, int i, int j) {
    const bool seen = key + tile.column() + j < job.visible_keys(query + tile.row() + i + 1);
    score = seen ? score * T(job.scale) : T(-INFINITY);
  });
  return tile;
}

// sums += weights values, or weights^T values, over the first `depth` rows of values. The block's
// patches of weights go through shared memory, since each thread needs other threads' patches.
template <typename T>
SENSORSERVE_INLINE void add_weighted(const Patch<T>& weights, bool transpose, int64_t lines,
                                     const Panel& values, int64_t column, Patch<T>& sums) {
  T* const tile = reinterpret_cast<T*>(shared_memory) + Product<T>::kSharedValues;
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    store_pack(tile + (weights.row() + i) * Product<T>::kStride + weights.column(),
               weights.rows[i]);
  }
  __syncthreads();  // The tile is complete.
  const Matrix matrix{{tile, kDType<T>}, Product<T>::kStride, 1};
  Product<T>::add({transpose ? matrix.transposed() : matrix, lines}, columns_of(values, column),
                  smaller(kTile, values.lines), sums);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ Attention job, int64_t tasks) {
  const DeviceMath<T> m;
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    const Place place(task, job.queries, job.value_depth);
    const int64_t queries = job.queries - place.row, index = place.batch * job.queries + place.row;
    Patch<T> sums;
    RunningSoftmax<T> softmax[kPatch];
#pragma unroll
    for (auto& each : softmax) each = {T(-INFINITY), 0};
    for (int64_t key = 0; key < job.visible_keys(place.row + kTile); key += kTile) {
      Patch<T> weights = scores<T>(job, place.batch, place.row, key);
#pragma unroll
      for (int i = 0; i < kPatch; ++i) {
        T maximum = -INFINITY, total = 0;
#pragma unroll
        for (T score : weights.rows[i].values) maximum = Larger{}(maximum, score);
        const T factor = softmax[i].raise(m, across_lanes(maximum, 1, kRowThreads, Larger{}));
#pragma unroll
        for (int j = 0; j < kPatch; ++j) {
          sums.rows[i].values[j] *= factor;
          T& weight = weights.rows[i].values[j];
          total += weight = m.exp(weight - softmax[i].shift(m));
        }
        softmax[i].total += across_lanes(total, 1, kRowThreads, Plus{});
      }
      add_weighted(weights, false, queries,
                   rows_of(job.v, place.batch, job.keys, job.value_depth, key), place.column, sums);
    }
    sums.each([&](T& sum, int i, int j) {
      sum *= softmax[i].inverse_total();
      if (place.column + sums.column() + j == 0 && sums.row() + i < queries) {
        store(job.lse, index + sums.row() + i, softmax[i].log_sum_exp(m));
      }
    });
    sums.write(job.out + (index * job.value_depth + place.column), job.value_depth, queries,
               job.value_depth - place.column);
  }
}

enum class Of { q, k, v };

// A tile of the gradient of the scores or, for the values, of the probabilities themselves.
template <typename T, Of Target>
SENSORSERVE_INLINE Patch<T> backward_weights(const AttentionBackward& job, int64_t batch,
                                             int64_t query, int64_t key) {
  Patch<T> weights = scores<T>(job, batch, query, key), slopes;
  if constexpr (Target != Of::v) {
    Product<T>::add(rows_of(job.grad, batch, job.queries, job.value_depth, query),
                    rows_of(job.v, batch, job.keys, job.value_depth, key), job.value_depth, slopes);
  }
  weights.each([&](T& weight, int i, int j) {
    // A query past the end borrows the last one's figures. No sum takes in what it gives.
    const int64_t index = batch * job.queries + smaller(query + weights.row() + i, job.queries - 1);
    weight = DeviceMath<T>::exp(weight - static_cast<const T*>(job.lse.data)[index]);
    if constexpr (Target != Of::v) {
      const T delta = static_cast<const T*>(job.delta.data)[index];
      weight *= (slopes.rows[i].values[j] - delta) * T(job.scale);
    }
  });
  return weights;
}

template <typename T, Of Target>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ AttentionBackward job, Output to, int64_t height,
                    int64_t width, int64_t tasks) {
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    const Place place(task, height, width);
    Patch<T> sums;
    if constexpr (Target == Of::q) {
      for (int64_t key = 0; key < job.visible_keys(place.row + kTile); key += kTile) {
        add_weighted(backward_weights<T, Target>(job, place.batch, place.row, key), false,
                     height - place.row, rows_of(job.k, place.batch, job.keys, width, key),
                     place.column, sums);
      }
    } else {
      for (int64_t query = job.causal ? place.row : 0; query < job.queries; query += kTile) {
        add_weighted(
            backward_weights<T, Target>(job, place.batch, query, place.row), true,
            height - place.row,
            rows_of(Target == Of::k ? job.q : job.grad, place.batch, job.queries, width, query),
            place.column, sums);
      }
    }
    sums.write(to + ((place.batch * height + place.row) * width + place.column), width,
               height - place.row, width - place.column);
  }
}

int64_t tiles(int64_t batches, int64_t height, int64_t width) {
  return batches * ceil_div(height, kTile) * ceil_div(width, kTile);
}

}  // namespace

void run(const Attention& job, Stream stream) {
  const int64_t tasks = tiles(job.batches, job.queries, job.value_depth);
  with_compute_type(job.q.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(forward_kernel<T>, tasks, kThreads, kSharedBytes<T>, stream, job, tasks);
  });
}

void run(const AttentionBackward& job, Stream stream) {
  with_compute_type(job.q.dtype, [&](auto zero) {
    using T = decltype(zero);
    auto gradient = [&](auto kernel, Output to, int64_t height, int64_t width) {
      const int64_t tasks = tiles(job.batches, height, width);
      launch(kernel, tasks, kThreads, kSharedBytes<T>, stream, job, to, height, width, tasks);
    };
    gradient(backward_kernel<T, Of::q>, job.q_grad, job.queries, job.depth);
    gradient(backward_kernel<T, Of::k>, job.k_grad, job.keys, job.depth);
    gradient(backward_kernel<T, Of::v>, job.v_grad, job.keys, job.value_depth);
  });
}

}  // namespace sensorserve::cuda
