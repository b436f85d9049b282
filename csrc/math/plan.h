// A plan: a list of steps that take each row of a batch by itself from its inputs to its outputs.
// For a model over time a row is a whole window. ops/plan/steps.py mirrors this file.
//
// A row has a line of slots: its inputs, then its outputs, then scratch. A step works on vectors of
// adjacent slots. It repeats for each of its positions, such as the times in a window, and a table
// gives each operand's address at each position. So a slice, a transpose, padding or a
// convolution's taps cost nothing, and a position that no output needs is simply left out.
//
// No kernel reorders a row's arithmetic, which gives a row the same bits in any batch, whichever
// tile, thread or device handles it. There are three orders:
//   a chain        sum = start;  for k in 0..n: sum = fma(a[k], b[k], sum)
//   in turn        total = x[0]; for k in 1..n: total = combine(total, x[k])
//   partial sums   value j joins partial sum j % 16, in order; those are then folded in halves
#pragma once

#include "math/array.h"
#include "math/cells.h"
#include "math/functions.h"

namespace sensorserve {

constexpr int kPanel = 16;  // A packed weight is [outputs / kPanel][inputs][kPanel], zero-padded.
constexpr int kPartialSums = 16;
constexpr int kMaxOperands = 68;
constexpr int kMaxSlots = 1 << 24;

// Each kind's operands, in order. y is what it writes, and `width` is the length of y. An operand
// has an address for each position, unless it is marked: ! has one, * has its own number of them,
// and ? may have none.
enum class StepKind : int32_t {
  // y, x. An x of length 1 is repeated.
  copy,
  // y, then the arguments of the one of Functions that `function` names.
  map,
  // y, x, [shift, scale, offset, low, high]: clamp(fma(x + shift, scale, offset), low, high).
  encode,
  // y, [packed weight, bias]!, addend?, x...: activation(a chain from the bias over the x, end to
  // end) + addend. `function` is the activation, and `size` the number of inputs. With an addend,
  // the activation is ReLU or none.
  linear,
  // y, start, a, b, a, b, ...: a chain for each of y's values.
  dot,
  // y, x...: the x in turn, by the Reduction that `function` names. A sum is divided by `size`.
  reduce,
  // y, x: the same along x, for a y of length 1. A sum takes partial sums.
  fold,
  // y, x, [weight, bias, eps]!
  layer_norm,
  // y, x
  softmax,
  // y, index, table!: row number `index` of the table. One outside it gives NaN, and is a fault.
  gather,
  // y, a, b*: a times the matrix whose rows are the b, or with `function` 1 whose columns they are.
  // Each is a chain from 0.
  product,
  // y, q, scale!, keys*, values*, visible, mask?. Each vector holds `size` heads, end to end.
  // `visible` has length 0: in place of an address it gives how many keys the query sees. The mask
  // is [keys] or [heads, keys]. For each head, t = a chain from 0 of key and q, * scale + mask;
  // e = exp(t - the largest t); y = a chain from 0 of values and e, * (1 / partial sums of e).
  attention,
  // y*, [packed weight, bias]!, x*, state?!. For each x in turn, the one of Cells that `function`
  // names takes x, the linear layer of its last h, and its state. `size` is the length of h. The y
  // take the states after the last few x. A state is h or, where it has that length, [h, c].
  scan,
  // y, x, trees!, nodes!, leaves!, rankings?!, tests?!: 0, and then each tree's leaf in turn. No
  // path
  // has more than `size` nodes. From `function` rows on, a CPU sweeps; see math/trees.h.
  trees,
};

enum class Reduction : int32_t { sum, maximum };

struct Operand {
  int32_t length;  // Of each vector.
  int32_t count;   // Of addresses.
  int32_t first;   // Where they start in the plan's code.
};

struct Step {
  StepKind kind;
  int32_t function, size;
  int32_t first_operand, operand_count;
};

// A plan's code is 32-bit integers: this, the steps, their operands, and then the addresses.
// An address is a slot's number or, if it is negative, the complement of a constant's.
struct PlanHeader {
  int32_t inputs, outputs, slots;  // `slots` counts all three kinds.
  int32_t step_count, operand_count;
  // These are 0, except in the form of a plan for consecutive windows; see Series.
  int32_t shared_steps, time_slots;
};

struct Layer {
  Input weight;  // [outputs, inputs]
  Input bias;    // [outputs]
};

SENSORSERVE_ANYWHERE int padded(int count) { return (count + kPanel - 1) / kPanel * kPanel; }

SENSORSERVE_ANYWHERE int64_t packed_index(int n, int k, int inputs) {
  return (int64_t{n} / kPanel * inputs + k) * kPanel + n % kPanel;
}

// Of a packed weight and its bias, each padded to whole panels.
SENSORSERVE_ANYWHERE int64_t packed_size(int outputs, int inputs) {
  return padded(outputs) * (int64_t{inputs} + 1);
}

struct Plan : PlanHeader {
  const int32_t* code;  // On the host.
  int64_t code_size;
  const void* constants;  // In the compute type.
  int64_t constant_count;
  // If it is not null, each linear step takes its weight and bias from here, in the dtype of x.
  const Layer* layers;
  int64_t cost, shared_cost;  // For each row, roughly, in multiply-adds.
  bool has_trees;
  int64_t rows;
  Input x;      // [rows, inputs]
  Output y;     // [rows, outputs]
  bool* fault;  // If it is not null, a CPU sets it for an index outside its table.

  SENSORSERVE_ANYWHERE const Step* steps() const {
    return reinterpret_cast<const Step*>(code + sizeof(PlanHeader) / sizeof *code);
  }
  SENSORSERVE_ANYWHERE const Operand* operands(const Step& step) const {
    return reinterpret_cast<const Operand*>(steps() + step_count) + step.first_operand;
  }
};

// Windows over one array of readings, in float32. Answer i's window is the rows max(t, first[i]),
// for t from last[i] - window + 1 to last[i].
//
// `shared` is the same plan for consecutive windows. Its input has `time_slots` for each time: the
// readings, and then the values that depend only on the readings up to that time. Its first
// `shared_steps` write those for the window's last time, and the later windows find them there.
struct Series {
  const Plan* plan;
  const Plan* shared;  // Or null.
  int64_t answers, window;
  const float* x;  // [rows, plan->inputs / window]
  const int64_t *first, *last;
  float* y;  // [answers, plan->outputs]
};

}  // namespace sensorserve
