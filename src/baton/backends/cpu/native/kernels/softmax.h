// Attention of a tile of rows over one split, and the merging of splits.
#pragma once

#include "integer.h"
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

// Writes scores[row][column] for the columns before `end_column`, and rubbish up to a vector past them.
template <class Format, int kRows, bool kPrefetch>
[[gnu::noinline]] void score(const Attending& op, const float* queries, ptrdiff_t query_floats,
                             const SplitPages<Format>& pages, int end_column, float* scores,
                             PagePrefetcher<Format>& __restrict ahead) {
  using Vector = typename Format::Vector;
  constexpr int kVectors = tile_vectors(kRows);
  const ptrdiff_t key_stride = op.latent() ? kTurnedTokens : op.page_tokens;
  const auto runs = pages.runs_before(end_column);
  for (size_t first = 0; first < runs.size(); first += kVectors) {
    typename SplitPages<Format>::Run run[kVectors];
    for (int v = 0; v < kVectors; ++v) run[v] = runs[std::min(first + v, runs.size() - 1)];
    Vector sums[kRows][kVectors] = {};
    ptrdiff_t offset = 0;
    multiply_add(
        sums, ceil_div(op.key_dim, Format::kCellValues),
        [&](int r, ptrdiff_t cell) { return load<typename Format::Word>(queries + r * query_floats + cell); },
        [&](ptrdiff_t, Vector* keys) {
          for (int v = 0; v < kVectors; ++v) keys[v] = Format::load_keys(run[v].keys + offset);
          pin(offset += key_stride);
        },
        [&](int step) {
          if (kPrefetch) ahead.template step<kVectors * kLanes>(step);
        });
    for_tile<kRows, kVectors>([&](int r, int v) {
      const Vec sum = __builtin_convertvector(sums[r][v], Vec);
      store(scores + r * kScoreStride + run[v].column,
            Format::kScaled ? sum * load(pages.key_scales + run[v].column) : sum);
    });
  }
}

constexpr int kWeighWays = 4, kWeighColumns = kWeighWays * kLanes;

// Hides the scores in `all` that are not in `own`, and returns the top of the rest.
inline float mask_scores(float* scores, Range own, Range all) {
  if (own.empty()) own = {all.begin, all.begin};
  std::fill(scores + all.begin, scores + own.begin, -kInfinity);
  std::fill(scores + own.end, scores + all.end, -kInfinity);
  Vec tops = splat(-kInfinity);
  for (const float* some = scores + all.begin; some < scores + all.end; some += kWeighColumns)
    tops = max(tops, max(max(load(some), load(some + kLanes)), max(load(some + 2 * kLanes), load(some + 3 * kLanes))));
  return max_lanes(tops);
}

struct Weighed {
  // The second is what a weight of 1 is to be worth, once they are rounded.
  float sum, step;
};

// Turns scores into weights, in place. For integers, the weights also take in their values' scales.
template <class Format>
[[gnu::always_inline]] inline Weighed exponentiate_scores(float* scores, Range all, float scale, float top,
                                                          const float* value_scales) {
  // A row that sees nothing of the split has no top.
  const Vec shift = splat(top == -kInfinity ? 0 : -top);
  Sum sum, scaled_sum;
  Vec largest = {};
  for (int column = all.begin; column < all.end; column += kWeighColumns) {
    Vec weights[kWeighWays];
    for (int way = 0; way < kWeighWays; ++way)
      weights[way] = fma(load(scores + column + way * kLanes), splat(scale), shift);
    exp2_each(weights);
#pragma GCC unroll 4
    for (int i = 0; i < kWeighColumns; i += kLanes) {
      Vec some = weights[i / kLanes];
      sum.at(i) += some;
      if (Format::kScaled) scaled_sum.at(i) += some *= load(value_scales + column + i), largest = max(largest, some);
      store(scores + column + i, some);
    }
  }
  // Rounding adds half a step a token at most. Their sum times any 16-bit value then still fits 31 bits.
  constexpr float kMostSteps = 65500 - kSplitTokens / 2;
  const float step = std::max(scaled_sum.total() * (1 / kMostSteps), max_lanes(largest) * (1.f / 32766));
  return {sum.total(), std::max(step, kTinyScale)};
}

// Turns a tile's scores into weights, in place. `own(row)` gives the columns that a row sees. Each stage ends in a long
// chain of operations, so it is done for all the rows before the next.
template <class Format, class Own>
inline void weigh(float* scores, int rows, Own own, Range columns, const float* scales, const float* value_scales,
                  Partials out, float* steps) {
  const Range all{columns.begin / kWeighColumns * kWeighColumns, round_up(columns.end, kWeighColumns)};
  for (int r = 0; r < rows; ++r) out.top(r) = mask_scores(scores + r * kScoreStride, own(r), all) * scales[r];
  for (int r = 0; r < rows; ++r) {
    const Weighed row =
        exponentiate_scores<Format>(scores + r * kScoreStride, all, scales[r], out.top(r), value_scales);
    out.weight(r) = row.sum, steps[r] = row.step;
  }
  for (int r = 0; Format::kScaled && r < rows; ++r, scores += kScoreStride) {
    const float inverse = 1 / steps[r];
    for (int column = all.begin; column < all.end; column += kWeighColumns)
      for (int i = column; i < column + kWeighColumns; i += kLanes)
        store_rounded(reinterpret_cast<int16_t*>(scores) + i, load(scores + i) * inverse);
  }
}

template <class Format, int kRows, bool kPrefetch>
[[gnu::noinline]] void mix_values(const Attending& op, const float* weights, const float* steps,
                                  const SplitPages<Format>& pages, Range columns, Partials out,
                                  PagePrefetcher<Format>& __restrict ahead) {
  using Vector = typename Format::Vector;
  constexpr int kVectors = tile_vectors(kRows), kTokens = Format::kCellValues;
  const ptrdiff_t first = columns.begin / kTokens, count = columns.empty() ? 0 : ceil_div(columns.end, kTokens) - first;
  for (ptrdiff_t d = 0; d < op.value_dim; d += kVectors * kLanes) {
    Vector sums[kRows][kVectors] = {};
    multiply_add(
        sums, count,
        [&](int r, ptrdiff_t k) { return load<typename Format::Word>(weights + first + r * kScoreStride + k); },
        [&](ptrdiff_t k, Vector* loaded) {
          for (int v = 0; v < kVectors; v += 2)
            Format::load_values(pages.values + (first + k) * kTokens, d / kTokens + v * kLanes / kTokens, loaded + v);
        },
        [&](int step) {
          if (kPrefetch) ahead.template step<kVectors * kLanes>(step);
        });
    for_tile<kRows, kVectors / 2>([&](int r, int pair) {
      Format::store_mixed(sums[r][2 * pair], sums[r][2 * pair + 1], steps[r], out.values(r) + d + 2 * pair * kLanes);
    });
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
