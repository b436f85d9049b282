// A list of formulas. Jobs name a formula by its position, which passes through a C++ signature
// without making that a template.
#pragma once

#include <type_traits>

#include "math/inline.h"

namespace sensorserve {

template <typename... Formulas>
struct List {
  static constexpr int kSize = sizeof...(Formulas);

  template <typename... More>
  using With = List<Formulas..., More...>;

  template <typename Formula>
  static constexpr int position() {
    static_assert((std::is_same_v<Formula, Formulas> || ...), "the formula is not in the list");
    int position = 0;
    (void)((std::is_same_v<Formula, Formulas> || (++position, false)) || ...);
    return position;
  }

  // Calls body(formula) for each formula, in host code.
  template <typename Body>
  static void each(Body body) {
    (body(Formulas{}), ...);
  }

  // Calls body(formula) for the one at `position`, if there is one, in kernel code.
  template <typename Body>
  static SENSORSERVE_INLINE void visit(int position, Body body) {
    int i = 0;
    ((i++ == position ? body(Formulas{}) : void()), ...);
  }
};

}  // namespace sensorserve
