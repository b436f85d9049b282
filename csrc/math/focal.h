// Binary focal loss: alpha_t * q^gamma * -log(p), where p is the probability given to the target's
// class and q = 1 - p. scalars holds gamma and alpha. A target other than 0 or 1 gives NaN.
#pragma once

#include <cmath>

#include "math/inline.h"

namespace sensorserve {

struct FocalTerms {
  // alpha_t * q^gamma
  template <typename M, typename V>
  static SENSORSERVE_INLINE V weight(M m, V q, V target) {
    const auto gamma = m.scalars[0], alpha = m.scalars[1];
    const V alpha_t = target == 1 ? m.all(alpha) : target == 0 ? m.all(1 - alpha) : m.all(NAN);
    if (gamma == 2) return alpha_t * q * q;
    return gamma == 0 ? alpha_t : alpha_t * m.exp(gamma * m.log(q));
  }
};

// The logarithm is clamped at -100, as in binary_cross_entropy. A probability outside [0, 1] gives
// NaN.
struct FocalLoss : FocalTerms {
  static constexpr const char* kName = "focal_loss";
  static constexpr const char* kInputs[] = {"probabilities", "targets"};

  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V probability, V target) {
    const Terms<V> t = terms(m, probability, target);
    return weight(m, t.q, target) * (0 - t.log_p);
  }

  template <typename M, typename V>
  static SENSORSERVE_INLINE V backward(M m, V grad, V probability, V target) {
    const Terms<V> t = terms(m, probability, target);
    const V log_p_over_q = t.q == 0 ? m.all(-1) : t.log_p / t.q;
    const V log_slope = t.log_p <= -100 ? V{} : 1 / m.at_least(t.p, m.all(1e-12));
    const V slope = weight(m, t.q, target) * (m.scalars[0] * log_p_over_q - log_slope);
    return grad * (target == 1 ? slope : -slope);
  }

 private:
  template <typename V>
  struct Terms {
    V p, q, log_p;
  };

  template <typename M, typename V>
  static SENSORSERVE_INLINE Terms<V> terms(M m, V probability, V target) {
    const V p = target == 1 ? probability : 1 - probability;
    const V q = target == 1 ? 1 - probability : probability;
    // Adding what rounding took from p keeps the logarithm accurate where q is small.
    const V log_p = m.log(p) + ((1 - p) - q);
    return {p, q, q < 0 ? m.all(NAN) : m.at_least(log_p, m.all(-100))};
  }
};

struct FocalLossWithLogits : FocalTerms {
  static constexpr const char* kName = "focal_loss_with_logits";
  static constexpr const char* kInputs[] = {"logits", "targets"};

  template <typename M, typename V>
  static SENSORSERVE_INLINE V forward(M m, V logit, V target) {
    const Terms<V> t = terms(m, logit, target);
    return weight(m, t.q, target) * t.entropy;
  }

  template <typename M, typename V>
  static SENSORSERVE_INLINE V backward(M m, V grad, V logit, V target) {
    const Terms<V> t = terms(m, logit, target);
    const V slope = weight(m, t.q, target) * (m.scalars[0] * t.p * t.entropy + t.q);
    return grad * (target == 1 ? -slope : slope);
  }

 private:
  template <typename V>
  struct Terms {
    V p, q, entropy;
  };

  // With z the logit of q, everything follows from exp(-|z|), which cannot overflow.
  template <typename M, typename V>
  static SENSORSERVE_INLINE Terms<V> terms(M m, V logit, V target) {
    const V z = target == 1 ? -logit : logit;
    const V e = m.exp_of_negative(z < 0 ? z : -z);
    const V likelier = 1 / (1 + e), rarer = e * likelier;
    return {z < 0 ? likelier : rarer, z < 0 ? rarer : likelier, m.at_least(z, V{}) + log1p(m, e)};
  }

  // log(1 + x), for 0 <= x <= 1. In float it is x times a minimax fit with a relative error of
  // 5e-8, which spares a second division.
  template <typename M, typename V>
  static SENSORSERVE_INLINE V log1p(M m, V x) {
    if constexpr (sizeof(typename M::Scalar) == 8) {
      return m.log1p_of_fraction(x);
    } else {
      const V square = x * x;
      const auto pair = [=](float low, float high) { return m.fma(m.all(high), x, m.all(low)); };
      V sum = m.fma(m.all(0.0053648166f), square, pair(0.07920449f, -0.030065764f));
      sum = m.fma(sum, square, pair(0.19153653f, -0.13753799f));
      sum = m.fma(sum, square, pair(0.33321324f, -0.24857163f));
      return m.fma(sum, square, pair(1.0f, -0.49999648f)) * x;
    }
  }
};

}  // namespace sensorserve
