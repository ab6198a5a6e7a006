// Chooses each row's experts, and adds up what they give. Their products are in linear.h.
#pragma once

#include <vector>

#include "activation.h"
#include "tile.h"

namespace baton::BATON_ISA {

// Below every key that can still be chosen, since those are held to finite values.
constexpr float kTaken = -kInfinity, kLargestFloat = std::numeric_limits<float>::max();

inline Vec as_key(Vec value) { return min(max(value, splat(-kLargestFloat)), splat(kLargestFloat)); }

inline float highest(const float* values, int count) {
  Vec tops = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) tops = max(load_some(values + i, count - i, -kInfinity), tops);
  return max_lanes(tops);
}

inline int first_highest(const float* keys, int count) {
  return std::find(keys, keys + count, highest(keys, count)) - keys;
}

// `scores` is padded to whole vectors.
inline void score_experts(Scoring scoring, const float* logits, int experts, float* scores) {
  const float top = scoring == Scoring::softmax ? highest(logits, experts) : 0;
  Sum sum;
  for (int i = 0; i < experts; i += kLanes) {
    Vec some[] = {load_some(logits + i, experts - i, -kInfinity)};
    if (scoring == Scoring::softmax)
      sum.at(i) += some[0] = exp2((some[0] - top) * kLog2E);
    else
      activate(Activation::sigmoid, 0, some);
    store(scores + i, some[0]);
  }
  if (scoring != Scoring::softmax) return;
  for (int i = 0; i < experts; i += kLanes) store(scores + i, load(scores + i) / sum.total());
}

inline void drop_groups(const Route& op, float* keys, float* group_keys) {
  const int size = op.logits.width / op.groups;
  for (int group = 0; group < op.groups; ++group) {
    float* own = keys + group * size;
    const int best = first_highest(own, size);
    const float first = std::exchange(own[best], kTaken);
    group_keys[group] = as_key(splat(first + highest(own, size)))[0];
    own[best] = first;
  }
  for (int kept = 0; kept < op.kept_groups; ++kept) group_keys[first_highest(group_keys, op.groups)] = kTaken;
  for (int group = 0; group < op.groups; ++group)
    if (group_keys[group] != kTaken) std::fill_n(keys + group * size, size, kTaken);
}

inline void compute(const Route& op, const Batch& batch, ThreadPool& pool) {
  const int experts = op.logits.width, padded = round_up(experts, kLanes), top_k = op.out.width / 2;
  for_rows(batch.rows, pool, [&](int row) {
    thread_local std::vector<float> scratch;
    scratch.resize(2 * padded + op.groups);
    float *scores = scratch.data(), *keys = scores + padded, *choices = op.out[row], *weights = choices + top_k;
    score_experts(op.scoring, op.logits[row], experts, scores);
    for (int i = 0; i < experts; i += kLanes)
      store(keys + i, as_key(load(scores + i) + (op.bias ? load_some(op.bias + i, experts - i) : Vec{})));
    if (op.kept_groups < op.groups) drop_groups(op, keys, keys + padded);
    float total = 0;
    for (int rank = 0; rank < top_k; ++rank) {
      const int expert = first_highest(keys, experts);
      keys[expert] = kTaken, choices[rank] = expert;
      total += weights[rank] = scores[expert];
    }
    for (int rank = 0; rank < top_k; ++rank) {
      if (op.normalized) weights[rank] /= total + op.epsilon;
      if (op.expert_scales) weights[rank] *= op.expert_scales[static_cast<int>(choices[rank])];
    }
  });
}

inline void compute(const WeightedSum& op, const Batch& batch, ThreadPool& pool) {
  const int width = op.out.width;
  for_rows(batch.rows, pool, [&](int row) {
    const float *x = op.x[row], *weights = op.weights[row];
    float* out = op.out[row];
    for (int i = 0; i < width; i += kLanes) {
      Vec sum = {};
      for (int part = 0; part < op.weights.width; ++part)
        sum = fma(load_some(x + part * width + i, width - i), splat(weights[part]), sum);
      sum *= op.scale;
      store_some(out + i, width - i, op.accumulate ? sum + load_some(out + i, width - i) : sum);
    }
  });
}

}  // namespace baton::BATON_ISA
