// Checks one CPU variant's network kernels without torch, so that they can run on an emulated
// processor.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "cpu/kernels.h"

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
std::vector<double> plain(const Mlp& mlp, const T* x) {
  std::vector<double> in(x, x + mlp.inputs());
  for (int i = 0; i < mlp.depth; ++i) {
    const Layer& layer = mlp.layers[i];
    const T *weight = static_cast<const T*>(layer.weight.data),
            *bias = static_cast<const T*>(layer.bias.data);
    std::vector<double> out(bias, bias + layer.outputs);
    for (int k = 0; k < layer.inputs; ++k) {
      const double value = i || mlp.activate_input ? activate(mlp.activation, in[k]) : in[k];
      for (int n = 0; n < layer.outputs; ++n) out[n] += weight[n * layer.inputs + k] * value;
    }
    in = out;
  }
  return in;
}

template <typename T>
bool random_network_is_right(int rows, double tolerance) {
  auto forward = [](Mlp job, const T* x, T* y, int rows) {
    using Kernel = cpu::Kernel<cpu::Variant::SENSORSERVE_VARIANT, Mlp>;
    job.rows = rows, job.x = {x, kDType<T>}, job.y = {y, kDType<T>};
    Kernel::run(job, 0, Kernel::tasks(job).count);
  };
  auto width = [] { return 1 + static_cast<int>(generator() % (generator() % 2 ? 6 : 70)); };
  Mlp mlp{{}, 1 + rows % 4, static_cast<int>(generator() % Activations::kSize), rows % 5 == 0};
  std::vector<T> weights[4], biases[4];
  for (int i = 0, inputs = width(); i < mlp.depth; ++i) {
    const int outputs = width();
    weights[i] = random_values<T>(outputs * inputs, 1 / std::sqrt(inputs));
    biases[i] = random_values<T>(outputs, 0.5);
    mlp.layers[i] = {
        {weights[i].data(), kDType<T>}, {biases[i].data(), kDType<T>}, inputs, outputs};
    inputs = outputs;
  }
  const std::vector<T> x = random_values<T>(rows * mlp.inputs(), 1);
  std::vector<T> y(rows * mlp.outputs(), NAN), alone(mlp.outputs());
  forward(mlp, x.data(), y.data(), rows);
  for (int row = 0; row < rows; ++row) {
    forward(mlp, &x[row * mlp.inputs()], alone.data(), 1);
    if (std::memcmp(alone.data(), &y[row * mlp.outputs()], sizeof(T) * alone.size())) return false;
    const std::vector<double> expected = plain(mlp, &x[row * mlp.inputs()]);
    for (int n = 0; n < mlp.outputs(); ++n) {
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
