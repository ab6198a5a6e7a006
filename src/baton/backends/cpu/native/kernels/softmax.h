// Attention of a tile of rows over one split, and the merging of splits.
#pragma once

#include "pages.h"
#include "tile.h"

namespace baton::BATON_ISA {

constexpr int kScoreStride = kSplitTokens + kLanes;

// Attention over some positions before its division: per row, the top score, the sum of weights, the weighted values.
struct Partials {
  float* data;
  int stride;
  static int row_floats(int value_dim) { return kLanes + round_up(value_dim, 4 * kLanes); }
  float& top(int row) const { return data[row * stride]; }
  float& weight(int row) const { return data[row * stride + 1]; }
  float* values(int row) const { return data + row * stride + kLanes; }
  Partials from(int row) const { return {data + ptrdiff_t{row} * stride, stride}; }
};

// Writes scores[row][column] for the columns of `runs`, and rubbish up to a vector past them.
template <int kRows, bool kPrefetch>
[[gnu::noinline]] void score(const Attending& op, const float* queries, std::span<const Run> runs, float* scores,
                             PagePrefetcher& __restrict ahead) {
  constexpr int kVectors = tile_vectors(kRows);
  const ptrdiff_t key_stride = op.latent() ? kTurnedTokens : op.page_tokens, key_dim = op.key_dim;
  for (size_t first = 0; first < runs.size(); first += kVectors) {
    Run run[kVectors];
    for (int v = 0; v < kVectors; ++v) run[v] = runs[std::min(first + v, runs.size() - 1)];
    Vec sums[kRows][kVectors] = {};
    ptrdiff_t offset = 0;
    multiply_add(
        sums, key_dim, [&](int r, ptrdiff_t d) { return queries[r * key_dim + d]; },
        [&](ptrdiff_t, Vec* keys) {
          for (int v = 0; v < kVectors; ++v) keys[v] = widen(load<Halves>(run[v].data + offset));
          pin(offset += key_stride);
        },
        [&](int step) {
          if (kPrefetch) ahead.step<kVectors * kLanes>(step);
        });
    for_tile<kRows, kVectors>([&](int r, int v) { store(scores + r * kScoreStride + run[v].column, sums[r][v]); });
  }
}

// Turns the scores in `own` into weights and the rest of `all` into zeros. A position always falls in the same lane.
inline void weigh(float* scores, Range own, Range all, float scale, float& top, float& weight) {
  constexpr int kWays = 4, kWidth = kWays * kLanes;
  const int begin = all.begin / kWidth * kWidth, end = round_up(all.end, kWidth);
  if (own.empty()) {
    std::fill(scores + begin, scores + end, 0.f);
    top = -kInfinity, weight = 0;
    return;
  }
  std::fill(scores + begin, scores + own.begin, -kInfinity);
  std::fill(scores + own.end, scores + end, -kInfinity);
  Vec tops = splat(-kInfinity), total = {};
  for (const float* some = scores + begin; some < scores + end; some += kWidth)
    tops = max(tops, max(max(load(some), load(some + kLanes)), max(load(some + 2 * kLanes), load(some + 3 * kLanes))));
  top = max_lanes(tops) * scale;
  const Vec shift = splat(-top);
  for (float* some = scores + begin; some < scores + end; some += kWidth) {
    Vec weights[kWays];
    for (int way = 0; way < kWays; ++way) weights[way] = fma(load(some + way * kLanes), splat(scale), shift);
    exp2_each(weights);
    for (int way = 0; way < kWays; ++way) store(some + way * kLanes, weights[way]), total += weights[way];
  }
  weight = sum_lanes(total);
}

template <int kRows, bool kPrefetch>
[[gnu::noinline]] void mix_values(const Attending& op, const float* weights, std::span<const Run> runs, int end_column,
                                  Partials out, PagePrefetcher& __restrict ahead) {
  constexpr int kVectors = tile_vectors(kRows);
  const ptrdiff_t token_stride = op.key_dim;
  for (ptrdiff_t d = 0; d < op.value_dim; d += kVectors * kLanes) {
    Vec sums[kRows][kVectors] = {};
    for (const Run& run : runs) {
      const uint16_t* values = run.data + d;
      const float* own_weights = weights + run.column;
      multiply_add(
          sums, std::min(run.count, end_column - run.column),
          [&](int r, ptrdiff_t token) { return own_weights[r * kScoreStride + token]; },
          [&](ptrdiff_t, Vec* loaded) {
            for (int v = 0; v < kVectors; ++v) loaded[v] = widen(load<Halves>(values + v * kLanes));
            pin(values += token_stride);
          },
          [&](int step) {
            if (kPrefetch) ahead.step<kVectors * kLanes>(step);
          });
    }
    for_tile<kRows, kVectors>([&](int r, int v) { store(out.values(r) + d + v * kLanes, sums[r][v]); });
  }
}

inline void clear(Partials partials, int rows) {
  std::fill_n(partials.data, rows * partials.stride, 0.f);
  for (int row = 0; row < rows; ++row) partials.top(row) = -kInfinity;
}

inline void merge(Partials total, Partials part, int rows, int value_dim) {
  for (int row = 0; row < rows; ++row) {
    if (part.weight(row) == 0) continue;
    const float top = std::max(total.top(row), part.top(row));
    const Vec kept = exp2(splat(total.top(row) - top)), added = exp2(splat(part.top(row) - top));
    total.top(row) = top;
    total.weight(row) = total.weight(row) * kept[0] + part.weight(row) * added[0];
    for (int d = 0; d < value_dim; d += kLanes)
      store(total.values(row) + d, fma(load(part.values(row) + d), added, load(total.values(row) + d) * kept));
  }
}

}  // namespace baton::BATON_ISA
