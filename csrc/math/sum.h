#pragma once

#include "math/array.h"

namespace sensorserve {

// y[o][p][i] = scale * the sum of x[o][j][i] over the j of part p. A long sum is taken in parts,
// which a second job adds up: that spreads the work, limits rounding, and needs no atomics.
struct Sum {
  Input x;   // [outer, length, inner]
  Output y;  // [outer, parts(), inner]
  int64_t outer, length, inner;
  int64_t part_length;
  double scale;

  SENSORSERVE_ANYWHERE int64_t parts() const { return ceil_div(length, part_length); }
};

}  // namespace sensorserve
