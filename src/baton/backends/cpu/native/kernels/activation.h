// The activations of backends/graph.py.
#pragma once

#include "../ops.h"
#include "simd.h"

namespace baton::BATON_ISA {

// Of a gated matrix, these are the gates.
template <int kWays>
[[gnu::always_inline]] inline void activate(Activation activation, float limit, Vec (&values)[kWays]) {
  // Replaces each x by finish(x, 2^power(x)).
  const auto through_exp2 = [&](auto power, auto finish) __attribute__((always_inline)) {
    Vec powers[kWays];
    for (int way = 0; way < kWays; ++way) powers[way] = min(splat(127), power(values[way]));
    exp2_each(powers);
    for (int way = 0; way < kWays; ++way) values[way] = finish(values[way], powers[way]);
  };
  const auto negated = [](Vec x) { return x * -kLog2E; };
  const auto times_sigmoid = [](Vec x, Vec e) { return x / (1.f + e); };
  switch (activation) {
    case Activation::none:
      return;
    case Activation::silu:
      return through_exp2(negated, times_sigmoid);
    case Activation::gelu_tanh:
      // (1 + tanh(u)) / 2 is the sigmoid of 2u, with u = sqrt(2 / pi) * (x + 0.044715 x^3).
      return through_exp2(
          [](Vec x) { return x * fma(x * x, splat(0.044715f), splat(1)) * (-2 * 0.7978845608f * kLog2E); },
          times_sigmoid);
    case Activation::relu2:
      for (Vec& value : values) value = max(Vec{}, value) * max(Vec{}, value);
      return;
    case Activation::sigmoid:
      return through_exp2(negated, [](Vec, Vec e) { return 1.f / (1.f + e); });
    case Activation::soft_cap:
      return through_exp2([&](Vec x) { return x * (-2 * kLog2E / limit); },
                          [&](Vec, Vec e) { return (1.f - e) / (1.f + e) * limit; });
    case Activation::clamped_swiglu:
      for (Vec& value : values) value = min(splat(limit), value);
      return through_exp2([](Vec x) { return x * (-1.702f * kLog2E); }, times_sigmoid);
  }
}

// What an activated gate is multiplied by.
inline Vec gate_factor(Activation activation, float limit, Vec up) {
  return activation == Activation::clamped_swiglu ? min(splat(limit), max(splat(-limit), up)) + 1.f : up;
}

}  // namespace baton::BATON_ISA
