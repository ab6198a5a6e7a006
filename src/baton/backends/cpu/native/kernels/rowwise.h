// Ops in which each token's row depends on that row alone.
#pragma once

#include <cmath>

#include "activation.h"
#include "portable.h"
#include "tile.h"

namespace baton::BATON_ISA {

inline void norm_group(const Norm& op, int row, int column) {
  const int width = op.group_width;
  const float *x = op.x[row] + column, *gate = op.gate.data ? op.gate[row] + column : nullptr;
  float* out = op.out[row] + column;
  const auto input = [&](int i, float filler) {
    const Vec value = load_some(x + i, width - i, filler);
    return gate ? value * silu(load_some(gate + i, width - i)) : value;
  };
  float mean = 0;
  if (op.centered) {
    Sum sum;
    for (int i = 0; i < width; i += kLanes) sum.at(i) += input(i, 0);
    mean = sum.total() / width;
  }
  Sum squares;
  for (int i = 0; i < width; i += kLanes) {
    const Vec deviation = input(i, mean) - mean;
    squares.at(i) = fma(deviation, deviation, squares.at(i));
  }
  const float scale = 1 / std::sqrt(squares.total() / width + op.epsilon);
  for (int i = 0; i < width; i += kLanes) {
    Vec value = (input(i, 0) - mean) * scale * load_some(op.weight + column + i, width - i);
    if (op.bias) value += load_some(op.bias + column + i, width - i);
    if (op.accumulate) value += load_some(out + i, width - i);
    store_some(out + i, width - i, value);
  }
}

inline void compute(const Norm& op, const Batch& batch, ThreadPool& pool) {
  for_rows(batch.rows, pool, [&](int row) {
    for (int column = 0; column < op.x.width; column += op.group_width) norm_group(op, row, column);
  });
}

inline void compute(const Elementwise& op, const Batch& batch, ThreadPool& pool) {
  for_rows(batch.rows, pool, [&](int row) {
    float* out = op.out[row];
    for (int i = 0; i < op.x.width; i += kLanes) {
      const int count = op.x.width - i;
      Vec value[] = {load_some(op.x[row] + i, count)};
      activate(op.activation, 0, value);
      if (op.factor.data) value[0] *= load_some(op.factor[row] + i, count);
      if (op.weight) value[0] *= load_some(op.weight + i, count);
      value[0] *= op.scale;
      store_some(out + i, count, op.accumulate ? value[0] + load_some(out + i, count) : value[0]);
    }
  });
}

inline void compute(const Reorder& op, const Batch& batch, ThreadPool& pool) {
  for_rows(batch.rows, pool, [&](int row) {
    for (int i = 0; i < op.out.width; ++i) op.out[row][i] = op.x[row][static_cast<int>(op.order[i])];
  });
}

inline void compute(const RopeAngles& op, const Batch& batch, ThreadPool& pool) {
  const int half = op.out.width / 2;
  for_rows(batch.rows, pool, [&](int row) {
    for (int i = 0; i < half; ++i) {
      // Rounded to fp32 before the cosine, as it was when the models were trained.
      const float angle = static_cast<float>(batch.positions[row]) * op.frequencies[i];
      const auto [cosine, sine] = portable::cos_and_sin(angle);
      op.out[row][i] = cosine * op.scale, op.out[row][half + i] = sine * op.scale;
    }
  });
}

inline void compute(const Rope& op, const Batch& batch, ThreadPool& pool) {
  const int half = op.angles.width / 2;
  for_rows(batch.rows, pool, [&](int row) {
    for (int i = 0; i < half; i += kLanes) {
      const int count = half - i;
      const Vec cosine = load_some(op.angles[row] + i, count), sine = load_some(op.angles[row] + half + i, count);
      for (float* head = op.out[row]; head < op.out[row] + op.out.width; head += op.head_dim) {
        const Vec first = load_some(head + i, count), second = load_some(head + half + i, count);
        store_some(head + i, count, first * cosine - second * sine);
        store_some(head + half + i, count, second * cosine + first * sine);
      }
    }
  });
}

}  // namespace baton::BATON_ISA
