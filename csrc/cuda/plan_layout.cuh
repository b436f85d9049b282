// Where a block keeps what a plan needs, and how many rows it takes at a time.
//
// Shared memory goes first to a scan's state, then to its weights, then to the slots, and then to
// all the constants. Slots or states that find no room there lie in a workspace in global memory.
#pragma once

#include "cuda/launch.cuh"
#include "math/plan.h"

namespace sensorserve::cuda {

// Each thread may have 64 sums in registers, so three such blocks fill a multiprocessor. A block
// that has one to itself may be twice as large.
constexpr int kTileThreads = 128;

// Code of up to this many integers, such as any MlpPlan's, goes with the plan's launch.
constexpr int kShortCode = 512;

// Vectors start on a multiple of this many values wherever the kernel chooses their place.
constexpr int kQuad = 4;

SENSORSERVE_ANYWHERE int whole_quads(int count) { return (count + kQuad - 1) & -kQuad; }

// Where a row starts, if rows have `line` values, an odd multiple of 16. The gaps let a warp meet
// every bank once, whether it takes 16 neighbouring values of two rows, 8 of four, or 4 of eight.
SENSORSERVE_ANYWHERE int row_start(int row, int line) {
  return row * line + 8 * (row >> 1) + 4 * (row >> 2);
}

// The length of a line of a dense matrix, such that eight neighbouring lines start in other banks.
SENSORSERVE_ANYWHERE int matrix_line(int width) { return whole_quads(width) | kQuad; }

// How many queries of one head each have their scores at one time.
SENSORSERVE_ANYWHERE int score_lines(int64_t queries, int keys) {
  return smaller(queries, keys < 128 ? 2048 / keys : 16);
}

// A scan's weights in shared memory have an odd number of lines in each panel, so that a warp
// can read a line of two panels at once.
SENSORSERVE_ANYWHERE int64_t kept_weights(int gates, int width) {
  return packed_size(gates, width | 1);
}

struct Layout {
  int log_rows, threads;
  // A row's line has its inputs, outputs and scratch, and then spare values for one step's own use.
  int output_shift, scratch_shift, spare, slot_line;
  int state_line;  // A row's h, what its cell keeps, and the sums of its gates.
  // How many values each of these takes. Those in shared memory lie in this order.
  // `weights` is for one scan's at a time. The first three are 0 if they get no room there.
  int code, weights, constants, states, slots;
  bool shared_states, shared_slots;

  SENSORSERVE_ANYWHERE int64_t global_values() const {
    return (shared_states ? 0 : states) + (shared_slots ? 0 : slots);
  }
  int64_t shared_values() const {
    return int64_t{code} + weights + constants + states + slots - global_values();
  }
};

// Chooses the layout for a plan's number of rows, on the current device.
class Planner {
 public:
  explicit Planner(const Plan& plan)
      : plan_(plan),
        value_bytes_(element_bytes(compute_dtype(plan.x.dtype))),
        processors_(multiprocessors()),
        whole_(max_shared_bytes() / value_bytes_) {
    measure_rows();
    share_out();
    // Two blocks fit on a multiprocessor with half each. CUDA keeps 1 KiB for every block.
    const int64_t half = whole_ / 2 - 1024 / value_bytes_;
    const int64_t room = layout_.shared_values() <= half ? half : whole_;
    choose_rows(room);
    const bool few = tiles() <= processors_;
    if (layout_.shared_values() + plan.constant_count + kQuad <= (few ? whole_ : room)) {
      layout_.constants = whole_quads(plan.constant_count);
    }
    const bool has_work_for_more = widest_ << layout_.log_rows > 2 * kTileThreads;
    layout_.threads = kTileThreads << ((few || room > half) && has_work_for_more);
  }

  const Layout& layout() const { return layout_; }
  size_t shared_bytes() const { return layout_.shared_values() * value_bytes_; }

  // The blocks' part of the workspace. It is at most 1 MiB for each multiprocessor, or one row's.
  int64_t global_bytes() const {
    const int64_t tile = layout_.global_values() * value_bytes_;
    return std::min(tiles() * tile, std::max(tile, processors_ * kGlobalBytes));
  }

  template <typename Kernel>
  int64_t blocks(Kernel* kernel) const {
    const int64_t tile = layout_.global_values() * value_bytes_;
    const int64_t most = tile ? global_bytes() / tile : tiles();
    if (most <= processors_) return most;
    return std::min(most, processors_ * resident_blocks(kernel, layout_.threads, shared_bytes()));
  }

 private:
  static constexpr int64_t kGlobalBytes = 1 << 20, kLongestLine = 1 << 28;

  int64_t tiles() const { return ceil_div(plan_.rows, 1 << layout_.log_rows); }

  template <typename Visit>
  void each_step(Visit visit) const {
    std::for_each_n(plan_.steps(), plan_.step_count,
                    [&](const Step& step) { visit(step, plan_.operands(step)); });
  }

  // See plan_sequence.cuh for what its steps keep in the spare values.
  void measure_rows() {
    int64_t spare = 0;
    each_step([&](const Step& step, const Operand* operands) {
      const int64_t width = operands[0].length, positions = operands[0].count;
      const int64_t depth = operands[1].length;
      if (step.kind == StepKind::linear) {
        widest_ = std::max(widest_, width * positions);
      } else if (step.kind == StepKind::scan) {
        const int gates = operands[2].length;
        widest_ = std::max<int64_t>(widest_, gates);
        layout_.state_line = std::max(layout_.state_line, line(2 * whole_quads(step.size) + gates));
      } else if (step.kind == StepKind::product) {
        spare = std::max(spare, depth * matrix_line(width));
      } else if (step.kind == StepKind::attention) {
        const int64_t heads = step.size, keys = operands[3].count;
        const int64_t scores = score_lines(positions * heads, keys);
        spare = std::max(spare, depth * matrix_line(keys) + scores * matrix_line(keys + 1) +
                                    keys * heads * whole_quads(width / heads));
      }
    });
    if (spare > kLongestLine) throw std::length_error("a step's matrix has over 2^28 values");
    layout_.output_shift = whole_quads(plan_.inputs) - plan_.inputs;
    layout_.scratch_shift = layout_.output_shift + whole_quads(plan_.outputs) - plan_.outputs;
    layout_.spare = whole_quads(plan_.slots + layout_.scratch_shift);
    layout_.slot_line = line(layout_.spare + spare);
  }

  // What is in shared memory depends on one row's needs, and so not on the batch.
  void share_out() {
    set_rows(0);
    const int64_t code = ceil_div(plan_.code_size * sizeof(int32_t), value_bytes_);
    if (plan_.code_size <= kShortCode || code <= whole_ / 16) layout_.code = whole_quads(code);
    auto fits = [&](int64_t values) { return layout_.shared_values() + values <= whole_; };
    layout_.shared_states = fits(layout_.states);
    each_step([&](const Step& step, const Operand* operands) {
      if (step.kind != StepKind::scan) return;
      const int64_t more = kept_weights(operands[2].length, step.size) - layout_.weights;
      if (more > 0 && fits(more)) layout_.weights += more;
    });
    layout_.shared_slots = fits(layout_.slots);
  }

  // A taller tile reuses each weight more often, until the largest patches fill the block. It must
  // also fit, and leave a tile for half of the multiprocessors.
  void choose_rows(int64_t room) {
    for (int log_rows = 1; log_rows <= 7; ++log_rows) {
      const int64_t rows = 1 << log_rows;
      const bool is_useful = rows <= 32 || rows / 2 * widest_ < 48 * kTileThreads;
      set_rows(log_rows);
      if (!is_useful || 2 * plan_.rows < rows * processors_ || layout_.shared_values() > room ||
          layout_.global_values() * value_bytes_ > kGlobalBytes) {
        return set_rows(log_rows - 1);
      }
    }
  }

  void set_rows(int log_rows) {
    layout_.log_rows = log_rows;
    layout_.slots = row_start(1 << log_rows, layout_.slot_line);
    layout_.states = layout_.state_line ? row_start(1 << log_rows, layout_.state_line) : 0;
  }

  static int line(int values) { return padded(values) | kPanel; }

  const Plan& plan_;
  const int64_t value_bytes_, processors_;
  const int64_t whole_;  // The most values that a block can have in shared memory.
  int64_t widest_ = 1;   // The most sums that a row has at one time.
  Layout layout_{};
};

}  // namespace sensorserve::cuda
