// Reads a plan's code, and proves that its steps keep within their memory.
#pragma once

#include <algorithm>
#include <cstring>

#include "math/plan.h"
#include "math/trees.h"

namespace sensorserve {

class PlanCheck {
 public:
  static constexpr int kSound = -1, kHeader = -2;

  // Fills in the plan's header and costs, from its code and its number of constants. Returns
  // kSound, kHeader, or the number of the first step that is not valid.
  static int read(Plan& plan) {
    if (plan.code_size < kHeaderSize) return kHeader;
    std::memcpy(static_cast<PlanHeader*>(&plan), plan.code, sizeof(PlanHeader));
    const int64_t tables = kHeaderSize + int64_t{plan.step_count} * (sizeof(Step) / 4) +
                           int64_t{plan.operand_count} * (sizeof(Operand) / 4);
    if (plan.inputs < 1 || plan.outputs < 1 || plan.slots > kMaxSlots ||
        plan.slots < int64_t{plan.inputs} + plan.outputs || plan.step_count < 1 ||
        plan.operand_count < 1 || tables > plan.code_size || plan.shared_steps < 0 ||
        plan.shared_steps > plan.step_count || plan.time_slots < 0) {
      return kHeader;
    }
    plan.cost = plan.shared_cost = plan.has_trees = 0;
    for (int i = 0; i < plan.step_count; ++i) {
      const Step& step = plan.steps()[i];
      if (step.operand_count < 2 || step.operand_count > kMaxOperands || step.first_operand < 0 ||
          step.first_operand > plan.operand_count - step.operand_count) {
        return i;
      }
      const PlanCheck check(plan, step);
      if (!check.is_within_memory(i < plan.shared_steps) || !check.fits_its_kind()) return i;
      plan.cost += check.cost();
      plan.has_trees |= step.kind == StepKind::trees;
      if (i < plan.shared_steps) plan.shared_cost = plan.cost;
    }
    return kSound;
  }

 private:
  static constexpr int kHeaderSize = sizeof(PlanHeader) / 4;

  PlanCheck(const Plan& plan, const Step& step)
      : plan_(plan), step_(step), operands_(plan.operands(step)), y_(operands_[0]) {}

  // A step writes outputs or scratch, and only a shared one writes among the inputs.
  bool is_within_memory(bool is_shared) const {
    const int64_t inputs = plan_.inputs, scratch = inputs + plan_.outputs;
    for (int i = 0; i < step_.operand_count; ++i) {
      const Operand& operand = operands_[i];
      if (operand.length < 0 || operand.count < 0 || operand.first < 0 ||
          operand.first > plan_.code_size - operand.count) {
        return false;
      }
      for (int j = 0; j < operand.count && operand.length; ++j) {
        const int64_t first = plan_.code[operand.first + j], end = first + operand.length;
        const bool inside = first < 0 ? i > 0 && ~first + operand.length <= plan_.constant_count
                            : first < inputs  ? (i > 0 || is_shared) && end <= inputs
                            : first < scratch ? !is_shared && end <= scratch
                                              : end <= plan_.slots;
        if (!inside) return false;
      }
    }
    return y_.length > 0 && y_.count > 0;
  }

  bool is(int i, int64_t length, int count) const {
    return length > 0 && operands_[i].length == length && operands_[i].count == count;
  }

  bool is_constant(int i, int64_t length, int alignment = 1) const {
    if (!is(i, length, 1)) return false;
    const int address = plan_.code[operands_[i].first];
    return address < 0 && ~address % alignment == 0;
  }

  // Whether the operands from `first` on are like y.
  bool are_like_y(int first) const {
    for (int i = first; i < step_.operand_count; ++i) {
      if (!is(i, y_.length, y_.count)) return false;
    }
    return true;
  }

  bool fits_its_kind() const {
    const int count = step_.operand_count, function = step_.function, size = step_.size;
    const int64_t width = y_.length, length = operands_[1].length;
    const int positions = y_.count;
    const bool reduces = (function == 0 || function == 1) && size >= 1;
    switch (step_.kind) {
      case StepKind::copy:
        return count == 2 && (are_like_y(1) || is(1, 1, positions));
      case StepKind::map:
        return function >= 0 && function < Functions::kSize && count == 1 + arity(function) &&
               are_like_y(1);
      case StepKind::encode:
        return count == 3 && is(1, width, positions) && is(2, 5 * width, positions);
      case StepKind::linear:
        return count >= 4 && linear_fits();
      case StepKind::dot:
        return count % 2 == 0 && are_like_y(1);
      case StepKind::reduce:
        return reduces && are_like_y(1);
      case StepKind::fold:
        return reduces && count == 2 && width == 1 && is(1, length, positions);
      case StepKind::layer_norm:
        return count == 3 && is(1, width, positions) && is_constant(2, 2 * width + 1);
      case StepKind::softmax:
        return count == 2 && are_like_y(1);
      case StepKind::gather:
        return count == 3 && is(1, 1, positions) && is(2, operands_[2].length, 1);
      case StepKind::product:
        return count == 3 && is(1, length, positions) &&
               (function == 0 ? is(2, width, length) : function == 1 && is(2, length, width));
      case StepKind::attention:
        return count == 7 && attention_fits();
      case StepKind::scan:
        return count == 4 && scan_fits();
      case StepKind::trees:
        return count == kTreeOperands && is(1, length, positions) && trees_fit();
    }
    return false;
  }

  bool linear_fits() const {
    int64_t inputs = 0;
    for (int i = 3; i < step_.operand_count; inputs += operands_[i++].length) {
      if (!is(i, operands_[i].length, y_.count)) return false;
    }
    const int last = operands_[2].count ? Activations::position<Relu>() : Activations::kSize - 1;
    return inputs == step_.size && step_.function >= kNoActivation && step_.function <= last &&
           is_constant(1, packed_size(y_.length, inputs), kPanel) &&
           (operands_[2].count == 0 || is(2, y_.length, y_.count));
  }

  bool attention_fits() const {
    const int heads = step_.size, depth = operands_[1].length, keys = operands_[3].count;
    const Operand& visible = operands_[5];
    const int32_t* const counts = plan_.code + visible.first;
    return heads >= 1 && depth % heads == 0 && y_.length % heads == 0 && is(1, depth, y_.count) &&
           is_constant(2, 1) && is(3, depth, keys) && is(4, y_.length, keys) &&
           visible.count == y_.count &&
           std::all_of(counts, counts + y_.count, [&](int n) { return n >= 1 && n <= keys; }) &&
           (operands_[6].count == 0 || is(6, keys, y_.count) ||
            is(6, int64_t{heads} * keys, y_.count));
  }

  bool scan_fits() const {
    int64_t gates = 0;
    int i = 0;
    Cells::each([&](auto cell) { gates += i++ == step_.function ? cell.kGates : 0; });
    const int64_t width = step_.size, state = gates == LstmCell::kGates ? 2 * width : width;
    const Operand& x = operands_[2];
    return is(2, gates * width, x.count) && x.count >= y_.count &&
           (y_.length == width || y_.length == state) &&
           is_constant(1, packed_size(x.length, width), kPanel) &&
           (operands_[3].count == 0 || is(3, state, 1));
  }

  bool trees_fit() const {
    const auto is_table = [&](int i, int fields) {
      return is_constant(i, operands_[i].length) && operands_[i].length % fields == 0;
    };
    return is_table(kTrees, kTreeFields) && is_table(kNodes, kNodeFields) &&
           is_table(kLeaves, y_.length) &&
           (operands_[kTests].count == 0 ||
            (is_table(kRankings, kRankingFields) && is_table(kTests, kTestFields)));
  }

  int64_t cost() const {
    constexpr int64_t kValue = 16;  // Loading, changing and storing one.
    const int64_t values = int64_t{y_.length} * y_.count;
    switch (step_.kind) {
      case StepKind::linear:
        return values * (kValue + step_.size);
      case StepKind::product:
        return values * (kValue + operands_[1].length);
      case StepKind::attention:
        return (y_.length + operands_[1].length + 2 * kValue * step_.size) * y_.count *
               operands_[3].count;
      case StepKind::scan:
        return (kValue + step_.size) * operands_[2].length * operands_[2].count;
      case StepKind::trees:  // A sweep takes a few cycles for each tree, and a walk for each level.
        return int64_t{y_.count} * (operands_[kTrees].length / kTreeFields) *
               (y_.length + (operands_[kTests].count ? 4 : 4 * smaller(step_.size, 20)) * kValue);
      case StepKind::fold:
        return values * (8 * kValue + operands_[1].length);
      default:
        return values * (kValue + 2 * step_.operand_count);
    }
  }

  const Plan& plan_;
  const Step& step_;
  const Operand* const operands_;
  const Operand& y_;
};

}  // namespace sensorserve
