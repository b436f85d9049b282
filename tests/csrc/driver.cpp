// Checks one CPU variant's plan without torch, so that it can run on an emulated processor.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "cpu/kernels.h"
#include "math/mlp_plan.h"

using namespace sensorserve;

namespace {

std::mt19937 generator(1);

template <typename T>
std::vector<T> random_values(size_t count, double scale) {
  std::vector<T> values(count);
  for (T& value : values) value = std::normal_distribution<>(0, scale)(generator);
  return values;
}

double activate(int activation, double x) {
  if (activation == Activations::position<Silu>()) return x / (1 + std::exp(-x));
  return x > 0 ? x : activation == Activations::position<Elu>() ? std::expm1(x) : 0;
}

template <typename T>
std::vector<double> plain(const Layer* layers, const int* widths, int depth, int activation,
                          const T* x) {
  std::vector<double> in(x, x + widths[0]);
  for (int i = 0; i < depth; ++i) {
    const T *weight = static_cast<const T*>(layers[i].weight.data),
            *bias = static_cast<const T*>(layers[i].bias.data);
    std::vector<double> out(bias, bias + widths[i + 1]);
    for (int n = 0; n < widths[i + 1]; ++n) {
      for (int k = 0; k < widths[i]; ++k) out[n] += weight[n * widths[i] + k] * in[k];
      if (i + 1 < depth) out[n] = activate(activation, out[n]);
    }
    in = out;
  }
  return in;
}

template <typename T>
bool random_network_is_right(int rows, double tolerance) {
  auto width = [] { return 1 + static_cast<int>(generator() % (generator() % 2 ? 6 : 70)); };
  const int depth = 1 + rows % 4, activation = generator() % 3;
  int widths[5] = {width()};
  std::vector<T> weights[4], biases[4];
  Layer layers[4];
  for (int i = 0; i < depth; ++i) {
    widths[i + 1] = width();
    weights[i] = random_values<T>(widths[i + 1] * widths[i], 1 / std::sqrt(widths[i]));
    biases[i] = random_values<T>(widths[i + 1], 0.5);
    layers[i] = {{weights[i].data(), kDType<T>}, {biases[i].data(), kDType<T>}};
  }
  MlpPlan mlp(layers, widths, depth, activation, false);
  auto forward = [&](const T* x, T* y, int count) {
    using Kernel = cpu::Kernel<cpu::Variant::SENSORSERVE_VARIANT, Plan>;
    mlp.rows = count, mlp.x = {x, kDType<T>}, mlp.y = {y, kDType<T>};
    Kernel::run(mlp, 0, Kernel::tasks(mlp).count);
  };
  const std::vector<T> x = random_values<T>(rows * mlp.inputs, 1);
  std::vector<T> y(rows * mlp.outputs, NAN), alone(mlp.outputs);
  forward(x.data(), y.data(), rows);
  for (int row = 0; row < rows; ++row) {
    const T* const inputs = &x[row * mlp.inputs];
    forward(inputs, alone.data(), 1);
    if (std::memcmp(alone.data(), &y[row * mlp.outputs], sizeof(T) * alone.size())) return false;
    const std::vector<double> expected = plain(layers, widths, depth, activation, inputs);
    for (int n = 0; n < mlp.outputs; ++n) {
      if (!(std::abs(alone[n] - expected[n]) <= tolerance * (1 + std::abs(expected[n])))) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

int main() {
  int wrong = 0;
  for (int rows = 1; rows <= 100; ++rows) {
    wrong += !random_network_is_right<float>(rows, 1e-5);
    wrong += !random_network_is_right<double>(rows, 1e-12);
  }
  std::printf("%d wrong\n", wrong);
  return wrong != 0;
}
