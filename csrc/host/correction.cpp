// Adds each output's correction from lab values to a batch of predictions in the host's memory.
//
// A correction is an offset plus a kernel term for each lab sample, as in inference/correction.py.
// Each row sums its terms in one fixed order, so its result does not depend on the batch.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "host/python.h"

namespace sensorserve::host {

constexpr int64_t kMaxAxes = 16;
constexpr double kFarthest = 1e6;  // On one axis, so that a squared distance fits a float.
constexpr int64_t kLanes = 4, kBlock = 4 * kLanes;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

struct Axis {
  double column, centre, weight;  // The column after the last input is the prediction itself.
};

struct Surface {
  const double* level_and_limit;
  const Axis* axes;
  int64_t axis_count;
  const float* points;  // [axes, samples]
  const float* gains;   // [samples]
  int64_t samples;      // A multiple of kBlock, padded with gains of zero.
};

struct Correction {
  const Surface* surfaces;
  int64_t inputs, outputs;
};

inline Lanes load(const float* from) {
  Lanes lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

inline double bumps(const Surface& surface, const float* place) {
  Lanes total{};
  for (int64_t first = 0; first < surface.samples; first += kBlock) {
    Lanes squares[kBlock / kLanes]{};
    for (int64_t axis = 0; axis < surface.axis_count; ++axis) {
      const float* points = surface.points + axis * surface.samples + first;
#pragma GCC unroll 4
      for (int64_t i = 0; i < kBlock / kLanes; ++i) {
        const Lanes apart = load(points + i * kLanes) - place[axis];
        squares[i] += apart * apart;
      }
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < kBlock / kLanes; ++i) {
      const Lanes s = squares[i];
      const Lanes reach =
          Lanes{std::sqrt(s[0]), std::sqrt(s[1]), std::sqrt(s[2]), std::sqrt(s[3])} + 1.0f;
      total += load(surface.gains + first + i * kLanes) / (reach * reach);
    }
  }
  return double{total[0]} + total[1] + total[2] + total[3];
}

void correct(const Correction* correction, int64_t rows,
             const double* readings,  // [rows, inputs], with no gaps
             const float* raw,        // [rows, outputs]
             float* corrected) {      // [rows, outputs]
  const int64_t inputs = correction->inputs, outputs = correction->outputs;
  for (int64_t row = 0; row < rows; ++row, readings += inputs) {
    for (int64_t output = 0; output < outputs; ++output, ++raw, ++corrected) {
      const Surface& surface = correction->surfaces[output];
      float place[kMaxAxes];
      for (int64_t i = 0; i < surface.axis_count; ++i) {
        const Axis& axis = surface.axes[i];
        const auto column = static_cast<int64_t>(axis.column);
        const double value = column == inputs ? *raw : readings[column];
        place[i] = std::clamp((value - axis.centre) * axis.weight, -kFarthest, kFarthest);
      }
      const double level = surface.level_and_limit[0], limit = surface.level_and_limit[1];
      *corrected = *raw + std::clamp(level + bumps(surface, place), -limit, limit);
    }
  }
}

SENSORSERVE_BUILTIN(correct, released_if_large);

}  // namespace sensorserve::host
