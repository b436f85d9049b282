// A batch stays in the cache from the forward pass to the update.
//
// The encoding times its weights is a table with a line for each knot, between which an input
// interpolates. So a row costs the same however many bins there are.
#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/activate.h"
#include "cpu/kernels.h"
#include "cpu/multiply.h"
#include "cpu/plan_tile.h"
#include "cpu/vector_math.h"
#include "math/activation.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace sensorserve::cpu {
namespace {

// An idle weight's moments decay into subnormal numbers, which x86 takes many times as long over.
struct FlushSubnormals {
#if defined(__x86_64__)
  FlushSubnormals() { _mm_setcsr(before | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(before); }
  const unsigned before = _mm_getcsr();
#endif
};

class Fitter {
 public:
  explicit Fitter(const Fit& job)
      : job_(job),
        lines_(job.inputs * job.bins * job.width),
        count_(first_of(job.layers + 1) + 2 * lines_),
        hidden_(kBatch * job.width),
        grads_(count_),
        x_(kBatch * job.inputs),
        y_(kBatch * job.outputs),
        before_(job.layers * hidden_),
        after_(job.layers * hidden_),
        slope_(2 * hidden_),
        table_(job.bins ? lines_ + job.inputs * job.width : 0),
        sums_(2 * job.width),
        places_(job.bins ? kBatch * job.inputs : 0) {}

  void step(int64_t index) {
    const int32_t* rows = job_.rows + index * kBatch;
    offsets_ = job_.offsets + index * kBatch;
    for (int r = 0; r < kBatch; ++r) {
      map(
          x_.get() + r * job_.inputs, job_.inputs, [](V x, V noise) { return x + noise; },
          job_.x + rows[r] * job_.inputs, job_.noise + offsets_[r]);
    }
    forward();
    for (int r = 0; r < kBatch; ++r) {
      for (int64_t o = 0; o < job_.outputs; ++o) {
        float& y = y_.get()[r * job_.outputs + o];
        const float truth = job_.y[rows[r] * job_.outputs + o];
        y = truth == truth ? std::clamp(y - truth, -1.0f, 1.0f) : 0;
      }
    }
    backward();
    update(job_.first_step + index + 1, job_.rates[index]);
  }

 private:
  using V = Vec<float>;
  static constexpr int kBatch = Fit::kBatch;

  struct Place {
    int32_t line;  // Of the table, at the knot below.
    float share;   // Of the way to the next.
  };

  // to[i] = formula(from[i]...)
  template <typename Formula, typename... From>
  static SENSORSERVE_INLINE void map(float* to, int64_t count, Formula formula, From... from) {
    int64_t i = 0;
    for (; i + kLanes<float> <= count; i += kLanes<float>)
      store(to + i, formula(load(from + i)...));
    if (i < count) store_first(to + i, formula(load_first(from + i, count - i)...), count - i);
  }

  // to += factor * from, over one hidden layer's width.
  SENSORSERVE_INLINE void add(float* to, float factor, const float* from) const {
    const V scale = broadcast(factor);
    map(to, job_.width, [=](V sum, V x) { return fma(scale, x, sum); }, to, from);
  }

  int64_t from(int64_t layer) const { return layer ? job_.width : job_.inputs; }
  int64_t to(int64_t layer) const { return layer < job_.layers ? job_.width : job_.outputs; }
  int64_t first_of(int64_t layer) const {
    return layer ? first_of(layer - 1) + (from(layer - 1) + 1) * to(layer - 1) : 0;
  }
  float* input_of(int64_t layer) const {
    return layer ? after_.get() + (layer - 1) * hidden_ : x_.get();
  }

  void forward() {
    for (int64_t layer = 0; layer <= job_.layers; ++layer) {
      const int64_t k = from(layer), n = to(layer);
      const float* weight = job_.parameters + first_of(layer);
      float* out = layer < job_.layers ? before_.get() + layer * hidden_ : y_.get();
      multiply<float>(kBatch, n, k, {input_of(layer), k, 1}, {weight, n, 1}, {out, n},
                      {weight + k * n, 0});
      if (layer == 0 && job_.bins) encode(out);
      if (layer == job_.layers) break;
      std::copy_n(out, hidden_, input_of(layer + 1));
      activate(job_.activation, input_of(layer + 1), hidden_);
      drop(input_of(layer + 1), layer);
    }
  }

  void drop(float* values, int64_t layer) const {
    for (int r = 0; job_.dropout && r < kBatch; ++r, values += job_.width) {
      const float* mask = job_.masks + (layer + 1) * offsets_[r] % Fit::kMasks;
      map(values, job_.width, [](V x, V kept) { return x * kept; }, values, mask);
    }
  }

  void backward() {
    const float* slope = y_.get();
    for (int64_t layer = job_.layers;; --layer) {
      const int64_t k = from(layer), n = to(layer);
      float* grad = grads_.get() + first_of(layer);
      const float one = 1;
      multiply<float>(k, n, kBatch, {input_of(layer), 1, k}, {slope, n, 1}, {grad, n});
      multiply<float>(1, n, kBatch, {&one, 0, 0}, {slope, n, 1}, {grad + k * n, n});
      if (layer == 0) break;
      float* earlier = slope_.get() + layer % 2 * hidden_;
      multiply<float>(kBatch, k, n, {slope, n, 1}, {job_.parameters + first_of(layer), 1, n},
                      {earlier, k});
      drop(earlier, layer - 1);
      Activations::visit(job_.activation, [&](auto formula) {
        through<decltype(formula)>(earlier, before_.get() + (layer - 1) * hidden_);
      });
      slope = earlier;
    }
    if (job_.bins) encode_backward(slope);
  }

  template <typename Formula>
  __attribute__((flatten, noinline)) void through(float* slope, const float* before) const {
    const VectorMath<float> m{{}, {1, 1}};
    map(slope, hidden_, [&](V grad, V x) { return Formula::backward(m, grad, x); }, slope, before);
  }

  void encode(float* out) {
    const int64_t bins = job_.bins, width = job_.width;
    const float *slopes = job_.parameters + count_ - 2 * lines_, *spots = slopes + lines_;
    float* sum = sums_.get();
    for (int64_t i = 0; i < job_.inputs; ++i) {
      float* line = table_.get() + i * (bins + 1) * width;
      std::fill_n(sum, width, 0);
      for (int64_t b = i * bins; b < (i + 1) * bins; ++b) {
        add(sum, -job_.centres[b], slopes + b * width);
      }
      std::copy_n(sum, width, line);
      for (int64_t b = i * bins; b < (i + 1) * bins; ++b) {
        add(sum, 1, slopes + b * width);
        line += width;
        map(line, width, [](V x, V spot) { return x + spot; }, sum, spots + b * width);
      }
    }
    for (int64_t at = 0; at < kBatch * job_.inputs; ++at) places_[at] = place(at);
    for (int64_t at = 0; at < kBatch * job_.inputs; ++at) {
      const float* below = table_.get() + places_[at].line * width;
      const V share = broadcast(places_[at].share);
      float* row = out + at / job_.inputs * width;
      map(
          row, width, [=](V x, V low, V high) { return x + fma(share, high - low, low); }, row,
          below, below + width);
    }
  }

  Place place(int64_t at) const {
    const float x = x_.get()[at];
    int64_t line = at % job_.inputs * (job_.bins + 1);
    for (int64_t left = job_.bins; left > 1; left -= left / 2) {  // A search with no branch.
      line += job_.knots[line + left / 2] <= x ? left / 2 : 0;
    }
    const float share = (x - job_.knots[line]) / (job_.knots[line + 1] - job_.knots[line]);
    return {static_cast<int32_t>(line), std::clamp(share, 0.0f, 1.0f)};
  }

  // The table now takes its own gradient.
  void encode_backward(const float* slope) {
    const int64_t bins = job_.bins, width = job_.width;
    std::fill_n(table_.get(), lines_ + job_.inputs * width, 0);
    for (int64_t at = 0; at < kBatch * job_.inputs; ++at) {
      float* below = table_.get() + places_[at].line * width;
      const float* row = slope + at / job_.inputs * width;
      add(below, 1 - places_[at].share, row);
      add(below + width, places_[at].share, row);
    }
    const float* total = grads_.get() + job_.inputs * width;  // The first bias's gradient.
    float *slopes = grads_.get() + count_ - 2 * lines_, *spots = slopes + lines_;
    float* above = sums_.get();
    for (int64_t i = 0; i < job_.inputs; ++i) {
      std::fill_n(above, width, 0);
      for (int64_t b = (i + 1) * bins - 1; b >= i * bins; --b) {
        const float* line = table_.get() + (b + i + 1) * width;
        const V centre = broadcast(job_.centres[b]);
        add(above, 1, line);
        map(slopes + b * width, width, [=](V x, V all) { return x - centre * all; }, above, total);
        std::copy_n(line, width, spots + b * width);
      }
    }
  }

  void update(int64_t step, float rate) {
    const float kept = 1 - rate * job_.weight_decay;
    const float size = rate / (1 - std::pow(Fit::kBeta1, step));
    const float unbias = 1 / std::sqrt(1 - std::pow(Fit::kBeta2, step));
    float *const means = job_.moments, *const squares = means + count_;
    for (int64_t i = 0; i < count_; i += kLanes<float>) {
      const int lanes = smaller(kLanes<float>, count_ - i);
      const V grad = load_lanes(grads_.get() + i, lanes);
      const V mean = Fit::kBeta1 * load_lanes(means + i, lanes) + (1 - Fit::kBeta1) * grad;
      const V square =
          Fit::kBeta2 * load_lanes(squares + i, lanes) + (1 - Fit::kBeta2) * grad * grad;
      const V change = size * mean / (square_root(square) * unbias + Fit::kEps);
      store_lanes(means + i, mean, lanes);
      store_lanes(squares + i, square, lanes);
      store_lanes(job_.parameters + i, kept * load_lanes(job_.parameters + i, lanes) - change,
                  lanes);
    }
  }

  const Fit job_;
  const int64_t lines_, count_, hidden_;
  const Scratch<float> grads_, x_, y_, before_, after_, slope_, table_, sums_;
  std::vector<Place> places_;
  const int32_t* offsets_ = nullptr;  // Of this step.
};

}  // namespace

template <>
Tasks Kernel<kVariant, Fit>::tasks(const Fit&) {
  return {1, 1};  // Each step needs the last. Networks train side by side instead.
}

template <>
void Kernel<kVariant, Fit>::run(const Fit& job, int64_t, int64_t) {
  [[maybe_unused]] const FlushSubnormals flushing;
  Fitter fitter(job);
  for (int64_t step = 0; step < job.steps; ++step) fitter.step(step);
}

}  // namespace sensorserve::cpu
