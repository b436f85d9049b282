// The simplest plan: linear layers with an activation between them, on weights as they are stored.
#pragma once

#include <algorithm>

#include "math/plan_check.h"

namespace sensorserve {

// One call's limits; ops/mlp/arguments.py mirrors them.
constexpr int kMaxLayers = 16;
constexpr int kMaxWidth = 1024;

// The plan points into this object, and at `layers`. Its constants are where those would be packed.
class MlpPlan : public Plan {
 public:
  // widths: [depth + 1], from the input on. With activate_input, x is activated too.
  MlpPlan(const Layer* layers, const int* widths, int depth, int activation, bool activate_input)
      : Plan{} {
    // The layers write to two ranges of scratch in turn.
    const int widest = padded(*std::max_element(widths, widths + depth));
    const int scratch = widths[0] + widths[depth], steps = depth + activate_input;
    const PlanHeader header{widths[0], widths[depth], scratch + 2 * widest, steps,
                            4 * depth + 2 * activate_input};
    int32_t *step = append(code_, header), *operand = step + steps * sizeof(Step) / 4;
    int32_t* address = operand + header.operand_count * sizeof(Operand) / 4;
    int operands = 0, source = 0;
    auto add_operand = [&](int length, int count, int at) {
      operand = append(operand, Operand{length, count, static_cast<int32_t>(address - code_)});
      *address++ = at, ++operands;
    };
    if (activate_input) {
      step = append(step, Step{StepKind::map, activation, 0, operands, 2});
      add_operand(widths[0], 1, source = scratch + widest);
      add_operand(widths[0], 1, 0);
    }
    for (int i = 0; i < depth; ++i) {
      const bool is_last = i + 1 == depth;
      const int target = is_last ? widths[0] : scratch + i % 2 * widest;
      const int weights = packed_size(widths[i + 1], widths[i]);
      step = append(step, Step{StepKind::linear, is_last ? kNoActivation : activation, widths[i],
                               operands, 4});
      add_operand(widths[i + 1], 1, target);
      add_operand(weights, 1, ~constant_count);
      add_operand(0, 0, 0);
      add_operand(widths[i], 1, source);
      constant_count += weights, source = target;
    }
    code = code_, code_size = address - code_, this->layers = layers;
    PlanCheck::read(*this);
  }
  MlpPlan(const MlpPlan&) = delete;

 private:
  template <typename Fields>
  static int32_t* append(int32_t* to, const Fields& fields) {
    std::memcpy(to, &fields, sizeof fields);
    return to + sizeof fields / 4;
  }

  int32_t code_[(sizeof(PlanHeader) + (kMaxLayers + 1) * (sizeof(Step) + 4 * sizeof(Operand))) / 4 +
                4 * (kMaxLayers + 1)];
};

}  // namespace sensorserve
