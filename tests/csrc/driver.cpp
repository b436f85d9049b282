// Checks one CPU variant's row program without torch, so that it can run on an emulated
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
std::vector<double> plain(const Program& job, const T* x) {
  std::vector<double> in(x, x + job.inputs);
  for (int i = 0; i < job.step_count; ++i) {
    const Step& step = job.steps[i];
    const T *weight = static_cast<const T*>(step.constants),
            *bias = static_cast<const T*>(step.bias);
    std::vector<double> out(bias, bias + step.width);
    for (int n = 0; n < step.width; ++n) {
      for (int k = 0; k < step.inputs; ++k) out[n] += weight[n * step.inputs + k] * in[k];
      out[n] = activate(step.activation, out[n]);
    }
    in = out;
  }
  return in;
}

template <typename T>
bool random_network_is_right(int rows, double tolerance) {
  auto forward = [](Program job, const T* x, T* y, int rows) {
    using Kernel = cpu::Kernel<cpu::Variant::SENSORSERVE_VARIANT, Program>;
    job.rows = rows, job.x = {x, kDType<T>}, job.y = {y, kDType<T>};
    Kernel::run(job, 0, Kernel::tasks(job).count);
  };
  auto width = [] { return 1 + static_cast<int>(generator() % (generator() % 2 ? 6 : 70)); };
  Program mlp{{}, 1 + rows % 4, width(), 160, false};
  std::vector<T> weights[4], biases[4];
  for (int i = 0; i < mlp.step_count; ++i) {
    Step& step = mlp.steps[i];
    step.kind = StepKind::linear, step.activation = generator() % 3;
    step.from = i % 2 * 80, step.to = 80 - step.from;
    step.inputs = i ? mlp.steps[i - 1].width : mlp.inputs, step.width = width();
    weights[i] = random_values<T>(step.width * step.inputs, 1 / std::sqrt(step.inputs));
    biases[i] = random_values<T>(step.width, 0.5);
    step.constants = weights[i].data(), step.bias = biases[i].data();
  }
  const std::vector<T> x = random_values<T>(rows * mlp.inputs, 1);
  std::vector<T> y(rows * mlp.last().width, NAN), alone(mlp.last().width);
  forward(mlp, x.data(), y.data(), rows);
  for (int row = 0; row < rows; ++row) {
    forward(mlp, &x[row * mlp.inputs], alone.data(), 1);
    if (std::memcmp(alone.data(), &y[row * mlp.last().width], sizeof(T) * alone.size()))
      return false;
    const std::vector<double> expected = plain(mlp, &x[row * mlp.inputs]);
    for (int n = 0; n < mlp.last().width; ++n) {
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
