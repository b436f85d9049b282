// The formula, and its slope, for every device.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define SNAKE_ANYWHERE __host__ __device__
#else
#define SNAKE_ANYWHERE
#endif

template <typename T>
SNAKE_ANYWHERE T snake_at(T x, bool slope) {
  return slope ? 1 + std::sin(2 * x) : x + std::sin(x) * std::sin(x);
}

// In snake.cu. It returns null, or CUDA's words for what went wrong.
template <typename T>
const char* snake_on_gpu(const T* x, T* y, int64_t count, bool slope, void* stream);
