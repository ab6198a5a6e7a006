// Picks a token from each row of logits. The caller supplies the one random number that a row needs.
#pragma once

#include <cmath>
#include <utility>
#include <vector>

#include "../ops.h"
#include "portable.h"
#include "simd.h"

namespace baton::BATON_ISA {

struct Candidate {
  float logit, weight;
  int32_t token;
  // Ties go to the lower id. A strict order makes the kept set independent of how it is searched for.
  bool operator<(const Candidate& other) const {
    return logit > other.logit || (logit == other.logit && token < other.token);
  }
};

// NaN if any logit is NaN or infinite.
inline float top_logit(const float* logits, int count) {
  Vec tops = splat(-kInfinity), poison = {};
  for (int i = 0; i < count; i += kLanes) {
    const Vec some = load_some(logits + i, count - i, logits[0]);
    tops = max(tops, some);
    poison += some - some;
  }
  return max_lanes(tops) + sum_lanes(poison);
}

// Writes the adjusted logits, and returns the top of the first `count`.
inline float adjust(const float* logits, int width, int count, const Adjustment& change, float* adjusted) {
  std::copy_n(logits, width, adjusted);
  for (const int token : change.history) {
    const float logit = logits[token];
    adjusted[token] = logit > 0 ? logit / change.repetition_penalty : logit * change.repetition_penalty;
  }
  thread_local std::vector<int> counts;
  counts.resize(width);
  for (const int token : change.output) ++counts[token];
  for (const int token : change.output)
    if (const int times = std::exchange(counts[token], 0))
      adjusted[token] -= change.presence_penalty + change.frequency_penalty * times;
  for (size_t i = 0; i < change.biased_tokens.size(); ++i) adjusted[change.biased_tokens[i]] += change.biases[i];
  Bits lane_bits;
  for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1u << lane;
  Vec tops = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) {
    const uint32_t bits = change.allowed.empty() ? ~0u : static_cast<uint32_t>(change.allowed[i / 32]) >> i % 32;
    const Vec some = (lane_bits & bits) != 0 ? load_some(adjusted + i, count - i, -kInfinity) : splat(-kInfinity);
    store_some(adjusted + i, count - i, some);
    tops = max(tops, some);
  }
  return max_lanes(tops);
}

// Writes exp((logit - top) / temperature), or zero where that is below `least`, padded with zeros to whole vectors.
// Returns the sum.
inline double exponentiate(const float* logits, int count, float top, float temperature, float least, float* weights) {
  constexpr int kBlock = 512;  // fp32 sums this short lose nothing that matters
  double total = 0;
  for (int block = 0; block < count; block += kBlock) {
    Sum sum;
    for (int i = block; i < std::min(count, block + kBlock); i += kLanes) {
      Vec some = exp2((load_some(logits + i, count - i, -kInfinity) - top) * (kLog2E / temperature));
      some = some < least ? Vec{} : some;
      store(weights + i, some);
      sum.at(i) += some;
    }
    total += sum.total();
  }
  return total;
}

// The `wanted` likeliest tokens, best first.
inline void select_best(const float* logits, const float* weights, int count, int wanted,
                        std::vector<Candidate>& best) {
  best.clear();
  for (int token = 0; token < count && wanted > 0; ++token) {
    if (std::ssize(best) == wanted) {
      if (logits[token] <= best.front().logit) continue;
      std::pop_heap(best.begin(), best.end());
      best.pop_back();
    }
    best.push_back({logits[token], weights[token], token});
    std::push_heap(best.begin(), best.end());
  }
  std::sort_heap(best.begin(), best.end());
}

inline double mass(const Candidate* begin, const Candidate* end) {
  double total = 0;
  for (; begin < end; ++begin) total += begin->weight;
  return total;
}

// Keeps the fewest likeliest candidates whose weights reach `wanted_mass`, by halving instead of sorting.
inline void keep_nucleus(std::vector<Candidate>& candidates, double wanted_mass) {
  Candidate *low = candidates.data(), *high = low + candidates.size();
  while (high - low > 1) {
    Candidate* middle = low + (high - low) / 2;
    std::nth_element(low, middle, high);
    if (const double better = mass(low, middle); better >= wanted_mass) {
      high = middle;
    } else {
      wanted_mass -= better, low = middle;
    }
  }
  candidates.resize(high - candidates.data());
}

// The index at which the running sum of weights passes `target`.
template <class Weight>
inline int draw(int count, double target, Weight weight) {
  int chosen = 0;
  for (int index = 0; index < count && target >= 0; ++index)
    if (const float share = weight(index); share > 0) chosen = index, target -= share;
  return chosen;
}

inline int sample(const float* logits, int count, float top, const Pick& pick, float* weights,
                  std::vector<Candidate>& candidates) {
  double total = exponentiate(logits, count, top, pick.temperature, pick.min_p, weights);
  const auto candidates_mass = [&] { return mass(candidates.data(), candidates.data() + candidates.size()); };
  if (pick.top_k > 0 && pick.top_k < count) {
    select_best(logits, weights, count, pick.top_k, candidates);
    total = candidates_mass();
  } else if (pick.top_p < 1) {
    // Tokens below this weigh less, all together, than what top-p leaves out.
    const float floor = std::min(1., (1 - pick.top_p) * total / count);
    candidates.clear();
    for (int token = 0; token < count; ++token)
      if (weights[token] >= floor) candidates.push_back({logits[token], weights[token], token});
  } else {
    return draw(count, pick.uniform * total, [&](int token) { return weights[token]; });
  }
  if (pick.top_p < 1) keep_nucleus(candidates, pick.top_p * total);
  const auto weight = [&](int index) { return candidates[index].weight; };
  return candidates[draw(candidates.size(), pick.uniform * candidates_mass(), weight)].token;
}

// Only the first `count` of the `width` logits belong to tokens. The rest pad the output head: they are never picked,
// but they count towards logprobs, which are the model's own.
inline Picked pick_row(const float* logits, int width, int count, const Pick& pick) {
  thread_local std::vector<float> weights, adjusted;
  thread_local std::vector<Candidate> candidates;
  weights.resize(round_up(width, kLanes));
  Picked picked{};
  const float top = top_logit(logits, count);
  const float top_of_all = width == count ? top : std::max(top_logit(logits + count, width - count), top);
  const float* steered = logits;
  float steered_top = top;
  if (pick.adjustment) {
    adjusted.resize(width);
    steered = adjusted.data(), steered_top = adjust(logits, width, count, *pick.adjustment, adjusted.data());
  }
  if (top != top || top_of_all != top_of_all || !std::isfinite(steered_top)) {
    picked.token = -1;
    return picked;
  }
  if (pick.known_token >= 0) {
    picked.token = pick.known_token;
  } else if (pick.temperature == 0) {
    // The bound guards against a denormal top, which the sum above flushes to zero.
    picked.token = std::min<int>(count - 1, std::find(steered, steered + count, steered_top) - steered);
  } else {
    picked.token = sample(steered, count, steered_top, pick, weights.data(), candidates);
  }
  if (pick.top_logprobs < 0) return picked;
  const float log_total = portable::log1p(exponentiate(logits, width, top_of_all, 1, 0, weights.data()) - 1);
  picked.logprob = logits[picked.token] - top_of_all - log_total;
  // Ties go to the lower id, as in the list of the likeliest.
  const float own = logits[picked.token];
  int rank = 1;
  for (int token = 0; token < count; ++token)
    rank += (logits[token] > own) | ((logits[token] == own) & (token < picked.token));
  picked.rank = rank;
  select_best(logits, weights.data(), count, std::min(pick.top_logprobs, kMaxTopLogprobs), candidates);
  for (const Candidate& candidate : candidates) {
    picked.top_tokens[picked.top_count] = candidate.token;
    picked.top_logprobs[picked.top_count++] = candidate.logit - top_of_all - log_total;
  }
  return picked;
}

inline void pick(Rows logits, int vocab_size, int rows, const Pick* picks, Picked* picked, ThreadPool& pool) {
  pool.for_each(rows, [&](int row) { picked[row] = pick_row(logits[row], logits.width, vocab_size, picks[row]); });
}

}  // namespace baton::BATON_ISA
