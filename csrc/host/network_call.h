#pragma once

#include <cstdint>

namespace sensorserve {

// One call of a prepared network, on plain memory.
struct NetworkCall {
  const void* network;
  int64_t rows;
  const void* x;  // [rows, inputs], in float32 or, if the network takes that, float64.
  float* y;       // [rows, outputs]
};

// One call of a network over time, on windows of a series that are never copied out of it. Answer
// i's window is the rows max(t, first[i]), for t from last[i] - window + 1 to last[i].
struct SeriesCall {
  const void* network;
  int64_t answers, window;
  const float* x;               // [rows, inputs], scaled
  const int64_t *first, *last;  // [answers]
  float* y;                     // [answers, outputs]
};

// A prepared network, with the functions that run it. Each returns false if it fails. A served
// model guards its indices, so for it that means that memory has run out.
struct Network {
  const void* prepared;
  bool (*run)(const NetworkCall*);
  bool (*run_series)(const SeriesCall*);
  int64_t tiny_rows;      // This many take only a few microseconds, so the caller keeps the GIL.
  int64_t takes_float64;  // Such a network has no window.
};

}  // namespace sensorserve
