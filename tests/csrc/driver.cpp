// Checks one CPU variant's kernels without torch, so that they can run under sanitizers and on
// emulated processors. Buffers have their exact sizes, so a sanitizer sees any overrun.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "cpu/mlp.h"

using namespace sensorserve;

namespace {

std::mt19937 generator(1);

template <typename T>
std::vector<T> random_values(size_t count, double scale) {
  std::vector<T> values(count);
  for (T& value : values) value = std::normal_distribution<>(0, scale)(generator);
  return values;
}

double activate(Activation activation, double x) {
  if (activation == Activation::silu) return x / (1 + std::exp(-x));
  return x > 0 ? x : activation == Activation::elu ? std::expm1(x) : 0;
}

template <typename T>
std::vector<double> plain(const Mlp<T>& mlp, const T* x) {
  std::vector<double> in(x, x + mlp.inputs());
  for (int i = 0; i < mlp.depth; ++i) {
    const Layer<T>& layer = mlp.layers[i];
    std::vector<double> out(layer.bias, layer.bias + layer.outputs);
    for (int k = 0; k < layer.inputs; ++k) {
      const double value = i || mlp.activate_input ? activate(mlp.activation, in[k]) : in[k];
      for (int n = 0; n < layer.outputs; ++n) out[n] += layer.weight[n * layer.inputs + k] * value;
    }
    in = out;
  }
  return in;
}

template <typename T>
bool random_network_is_right(int rows, double tolerance) {
  constexpr auto forward = cpu::mlp_forward<cpu::Variant::SENSORSERVE_VARIANT, T>;
  auto width = [] { return 1 + static_cast<int>(generator() % (generator() % 2 ? 6 : 70)); };
  Mlp<T> mlp{{}, 1 + rows % 4, Activation(generator() % kActivationCount), rows % 5 == 0};
  std::vector<T> weights[4], biases[4];
  for (int i = 0, inputs = width(); i < mlp.depth; ++i) {
    const int outputs = width();
    weights[i] = random_values<T>(outputs * inputs, 1 / std::sqrt(inputs));
    biases[i] = random_values<T>(outputs, 0.5);
    mlp.layers[i] = {weights[i].data(), biases[i].data(), inputs, outputs};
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
