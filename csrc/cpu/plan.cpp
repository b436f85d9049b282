// Takes a tile of rows at a time through every step, so that activations never leave the cache.
#include "cpu/kernels.h"
#include "cpu/plan_sequence.h"
#include "cpu/plan_trees.h"

namespace sensorserve::cpu {
namespace {

struct Memory {
  Workspace scratch, step, inputs, history;
};

// Runs a plan on one thread.
template <typename T>
class Runner {
 public:
  Runner(const Plan& plan, int64_t rows, Memory& memory)
      : plan_(plan),
        memory_(memory),
        // An odd number of cache lines spreads the rows over the cache's sets.
        stride_(padded(plan.slots - plan.inputs - plan.outputs) | kPanel),
        tile_rows_(rows <= kFullBlock ? rows : tile_height(plan, rows, stride_ * sizeof(T))),
        scratch_(memory.scratch.reserve<T>(tile_rows_ * stride_)) {}

  int tile_rows() const { return tile_rows_; }

  // Takes at most tile_rows() rows through the first `steps` steps.
  void run(const T* x, int64_t x_stride, T* y, int rows, int steps) const {
    const Tile<T> tile{plan_, const_cast<T*>(x), y, scratch_, x_stride, stride_, rows};
    const Layer* layer = plan_.layers;
    for (const Step* step = plan_.steps(); step != plan_.steps() + steps; ++step) {
      switch (step->kind) {
        case StepKind::product:
          SequenceSteps<T>::product(*step, tile, memory_.step);
          break;
        case StepKind::attention:
          SequenceSteps<T>::attention(*step, tile, memory_.step);
          break;
        case StepKind::scan:
          SequenceSteps<T>::scan(*step, tile, memory_.step);
          break;
        default:
          in_chunks(*step, tile, layer && step->kind == StepKind::linear ? layer++ : nullptr);
      }
    }
  }

 private:
  static constexpr int kFullBlock = 6;  // Rows that fill the registers of a matrix product.

  static int tile_height(const Plan& plan, int64_t rows, int64_t row_bytes) {
    constexpr int64_t kCached = 128 << 10, kMost = 16 << 20;
    if (row_bytes * kFullBlock > kMost) return ceil_div(kMost, row_bytes);
    // A forest's tables are larger than any tile, and are read once for each.
    if (plan.has_trees && row_bytes * kItems <= kMost) return smaller(rows, kItems);
    // For the narrowest rows, starting a step takes much of its time.
    const int64_t tallest = row_bytes <= 256 ? kItems : kUsualItems;
    const int64_t height =
        std::clamp<int64_t>(kCached / row_bytes / kFullBlock * kFullBlock, kFullBlock, tallest);
    return rows <= smaller(height * 3 / 2, kItems) ? rows : height;  // A short tile is slow.
  }

  void in_chunks(const Step& step, const Tile<T>& tile, const Layer* layer) const {
    const Operand* const operands = plan_.operands(step);
    const int positions = operands[0].count,
              at_once = positions == 1 ? 1 : std::max(1, kUsualItems / tile.rows);
    Addresses<T> at[kMaxOperands];
    for (int first = 0; first < positions; first += at_once) {
      const int count = smaller(at_once, positions - first);
      for (int i = 0; i < step.operand_count; ++i) {
        if (operands[i].count != positions || (step.kind == StepKind::linear && i == 1)) continue;
        if (count * tile.rows == 1) {
          at[i][0] = tile.at(operands[i], first);
        } else {
          tile.list(operands[i], first, count, at[i]);
        }
      }
      run(Chunk<T>{step, operands, at, count * tile.rows}, tile, layer);
    }
  }

  void run(const Chunk<T>& chunk, const Tile<T>& tile, const Layer* layer) const {
    const Step& step = chunk.step;
    switch (step.kind) {
      case StepKind::linear:
        return linear(chunk, tile, layer);
      case StepKind::map:
        return Steps<T>::map(step.function, chunk.at[0], chunk.at + 1, chunk.items,
                             chunk.operands[0].length);
      case StepKind::encode:
        return Steps<T>::encode(chunk);
      case StepKind::dot:
        return Steps<T>::dot(chunk);
      case StepKind::reduce:
        return Reduction(step.function) == Reduction::sum ? Steps<T>::sum(chunk)
                                                          : Steps<T>::maximum(chunk);
      case StepKind::fold:
        return Steps<T>::fold(chunk);
      case StepKind::layer_norm:
        return Steps<T>::layer_norm(chunk, tile.at(chunk.operands[2], 0));
      case StepKind::softmax:
        return Steps<T>::softmax(chunk);
      case StepKind::trees:
        return TreeSteps<T>::run(chunk, tile, memory_.step);
      case StepKind::gather: {
        Addresses<T> table;
        tile.list(chunk.operands[2], 0, 1, table);
        return Steps<T>::gather(chunk, table, tile.rows, plan_.fault);
      }
      default:
        return Steps<T>::copy(chunk);
    }
  }

  // ReLU is one instruction, so the product applies it. Any other activation takes another pass.
  void linear(const Chunk<T>& chunk, const Tile<T>& tile, const Layer* layer) const {
    const Step& step = chunk.step;
    const int width = chunk.operands[0].length;
    const bool is_relu = step.function == Activations::position<Relu>();
    Linear<T> product{nullptr,     nullptr,      step.size,          chunk.items,
                      chunk.at[0], chunk.at + 3, chunk.operands + 3, step.operand_count - 3};
    if (is_relu) product.floor = 0;
    if (chunk.operands[2].count) product.addend = chunk.at[2];
    if (chunk.operands[0].count == 1) product.y_stride = tile.place(chunk.operands[0], 0).stride;
    if (layer) {
      product.run(*layer, width, memory_.step);
    } else {
      product.weight = tile.at(chunk.operands[1], 0);
      product.bias = product.weight + int64_t{padded(width)} * step.size;
      product.run(0, width);
    }
    if (step.function != kNoActivation && !is_relu) {
      Steps<T>::map(step.function, chunk.at[0], chunk.at, chunk.items, width);
    }
  }

  const Plan& plan_;
  Memory& memory_;
  const int64_t stride_;
  const int tile_rows_;
  T* const scratch_;
};

template <typename Body>
void with_memory(Body body) {
  static thread_local Memory kept;
  Memory& memory = kept;
  body(memory);
  for (Workspace* each : {&memory.scratch, &memory.step, &memory.inputs, &memory.history}) {
    each->trim();
  }
}

template <typename T>
void run_range(const Plan& plan, int64_t first, int64_t end, Memory& memory) {
  const Runner<T> runner(plan, end - first, memory);
  const int64_t inputs = plan.inputs, outputs = plan.outputs, most = runner.tile_rows();
  T *x_buffer = nullptr, *y_buffer = nullptr;
  if (plan.x.dtype != kDType<T> || plan.y.dtype != kDType<T>) {
    x_buffer = memory.inputs.reserve<T>(most * (inputs + outputs));
    y_buffer = x_buffer + most * inputs;
  }
  for (; first < end; first += most) {
    const int rows = smaller(most, end - first);
    const Output y = plan.y + first * outputs;
    runner.run(readable(plan.x + first * inputs, rows * inputs, x_buffer), inputs,
               writable(y, y_buffer), rows, plan.step_count);
    commit(y_buffer, rows * outputs, y);
  }
}

// Answers a range of a series' windows.
class SeriesRunner {
 public:
  SeriesRunner(const Series& job, Memory& memory)
      : job_(job), memory_(memory), width_(job.plan->inputs / job.window) {}

  void run(int64_t first, int64_t end) const {
    for (int64_t from = first, to; job_.shared && from < end; from = to) {
      for (to = from + 1; to < end && continues(from, to);) ++to;
      const int64_t saving = (to - from) * (job_.plan->cost - job_.shared->cost);
      if (saving <= job_.window * (job_.shared->shared_cost + 16 * width_)) continue;
      one_by_one(first, from);
      together(from, first = to);
    }
    one_by_one(first, end);
  }

 private:
  int64_t start(int64_t answer) const { return job_.last[answer] + 1 - job_.window; }
  int64_t oldest(int64_t answer) const { return std::max(job_.first[answer], start(answer)); }

  bool continues(int64_t first, int64_t answer) const {
    return job_.last[answer] - job_.last[first] == answer - first &&
           oldest(answer) == std::max(oldest(first), start(answer));
  }

  // Copies `count` times' readings from time t on. Those before `oldest` repeat that one's.
  void copy_times(int64_t t, int64_t count, int64_t oldest, float* to, int64_t stride) const {
    for (const int64_t end = t + count; t < end; ++t, to += stride) {
      write_vector(to, width_, Steps<float>::reader(job_.x + std::max(t, oldest) * width_));
    }
  }

  // Whole windows that are evenly spaced are read where they lie.
  void one_by_one(int64_t first, int64_t end) const {
    if (first == end) return;
    const Plan& plan = *job_.plan;
    const Runner<float> runner(plan, end - first, memory_);
    for (; first < end; first += runner.tile_rows()) {
      const int rows = smaller(runner.tile_rows(), end - first);
      const int64_t gap = rows > 1 ? start(first + 1) - start(first) : 0;
      bool in_place = true;
      for (int r = 0; r < rows; ++r) in_place &= oldest(first + r) == start(first + r);
      for (int r = 0; r < rows; ++r) in_place &= start(first + r) == start(first) + r * gap;
      float* const y = job_.y + first * plan.outputs;
      if (in_place) {
        runner.run(job_.x + start(first) * width_, gap * width_, y, rows, plan.step_count);
        continue;
      }
      float* const x = memory_.inputs.reserve<float>(int64_t{rows} * plan.inputs);
      for (int64_t r = 0; r < rows; ++r) {
        copy_times(start(first + r), job_.window, oldest(first + r), x + r * plan.inputs, width_);
      }
      runner.run(x, plan.inputs, y, rows, plan.step_count);
    }
  }

  // The history has a line of slots for each time, and slides back when it is full.
  void together(int64_t first, int64_t end) const {
    const Plan& plan = *job_.shared;
    const int64_t back = job_.window - 1, line = plan.time_slots;
    const Runner<float> runner(plan, back + end - first, memory_);
    const int64_t room = smaller(back + end - first, 4 * back + 2 * kItems);
    float* const history = memory_.history.reserve<float>((back + room) * line);
    // The first window's early times look back at these, for values that no answer then reads.
    std::memset(history, 0, back * line * sizeof(float));
    int64_t used = 0;
    for (int64_t answer = first - back, rows; answer < end; answer += rows, used += rows) {
      rows = smaller(runner.tile_rows(), (answer < first ? first : end) - answer);
      if (used + rows > room) {
        std::memmove(history, history + std::exchange(used, 0) * line, back * line * sizeof(float));
      }
      float* const x = history + used * line;
      copy_times(job_.last[first] + answer - first, rows, oldest(first), x + back * line, line);
      runner.run(x, line, job_.y + std::max(answer, first) * plan.outputs, rows,
                 answer < first ? plan.shared_steps : plan.step_count);
    }
  }

  const Series& job_;
  Memory& memory_;
  const int64_t width_;
};

// A task of cheap rows is made of whole register blocks.
int64_t task_rows(const Plan& plan) { return plan.cost < 100000 ? 12 : 1; }

}  // namespace

template <>
Tasks Kernel<kVariant, Plan>::tasks(const Plan& job) {
  return {task_rows(job) > 1 ? ceil_div(job.rows, 12) : job.rows, task_rows(job) * job.cost};
}

template <>
void Kernel<kVariant, Plan>::run(const Plan& job, int64_t begin, int64_t end) {
  const int64_t first = begin * task_rows(job), last = smaller(end * task_rows(job), job.rows);
  with_memory([&](Memory& memory) {
    with_compute_type(job.x.dtype,
                      [&](auto zero) { run_range<decltype(zero)>(job, first, last, memory); });
  });
}

template <>
Tasks Kernel<kVariant, Series>::tasks(const Series& job) {
  return {job.answers, job.plan->cost};
}

template <>
void Kernel<kVariant, Series>::run(const Series& job, int64_t begin, int64_t end) {
  with_memory([&](Memory& memory) { SeriesRunner(job, memory).run(begin, end); });
}

}  // namespace sensorserve::cpu
