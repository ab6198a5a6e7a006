// Gated DeltaNet's recurrence. It goes token by token, so a chunk's length cannot change a bit.
#pragma once

#include "slots.h"

namespace baton::BATON_ISA {

// What all the channels of a head need of each of a span's tokens.
class DeltaTokens {
 public:
  DeltaTokens(const DeltaRule& op, const Span& span, int head)
      : first_row_(span.first_row), key_floats_(round_up(op.key_dim, kLanes)) {
    thread_local std::vector<float> scratch;
    // One more, because the last token also reads the key of the next.
    scratch.resize(std::max<size_t>(scratch.size(), (span.length + 1) * stride()));
    data_ = scratch.data();
    const int column = head / (op.dt.width / (op.k.width / op.key_dim)) * op.key_dim;
    for (int row = first_row_; row < first_row_ + span.length; ++row) {
      prefetch_ahead(op.k, row, column, op.key_dim), prefetch_ahead(op.q, row, column, op.key_dim);
      prefetch_ahead(op.dt, row, head, 1), prefetch_ahead(op.beta, row, head, 1);
      normalize(op.k[row] + column, op.key_dim, 1, key(row));
      normalize(op.q[row] + column, op.key_dim, 1 / std::sqrt(static_cast<float>(op.key_dim)), query(row));
      decay(row) = portable::exp(op.a[head] * softplus(op.dt[row][head] + op.dt_bias[head]));
      strength(row) = 1 / (1 + portable::exp(-op.beta[row][head]));
    }
  }

  float* key(int row) const { return data_ + (row - first_row_) * stride(); }
  float* query(int row) const { return key(row) + key_floats_; }
  float& decay(int row) const { return query(row)[key_floats_]; }
  float& strength(int row) const { return query(row)[key_floats_ + 1]; }

 private:
  ptrdiff_t stride() const { return 2 * key_floats_ + kLanes; }

  static void normalize(const float* x, int count, float length, float* out) {
    const float scale = length / std::sqrt(sum_of_squares(x, count) + 1e-6f);
    for (int i = 0; i < count; i += kLanes) store(out + i, load_some(x + i, count - i) * scale);
  }

  int first_row_, key_floats_;
  float* data_;
};

// Three sets of so many vectors stay in registers.
constexpr int kDeltaVectors = kAccumulators >= 24 ? 4 : 2, kDeltaWidth = kDeltaVectors * kLanes;

// Advances `some_width` channels from `column` on, whose state has rows `stride` apart. kWhole says that they fill the
// vectors. The pass that updates the state for one token also finds what it recalls for the next.
template <bool kWhole>
void delta_channels(const DeltaRule& op, const DeltaTokens& tokens, int first_row, int end_row, int column,
                    int some_width, float* state, ptrdiff_t stride) {
  const int width = kWhole ? kDeltaWidth : some_width, key_dim = op.key_dim;
  const auto each = [&](auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int v = 0; v < kDeltaVectors; ++v) visit(v, v * kLanes, width - v * kLanes);
  };
  Vec recalled[kDeltaVectors] = {};
  for (int n = 0; n < key_dim; ++n) {
    const Vec key = splat(tokens.key(first_row)[n]);
    each([&](int v, int i, int count) {
      recalled[v] = fma(load_some(state + n * stride + i, count), key, recalled[v]);
    });
  }
  for (int row = first_row; row < end_row; ++row) {
    const float *keys = tokens.key(row), *queries = tokens.query(row), *next_keys = tokens.key(row + 1);
    prefetch_ahead(op.v, row, column, width), prefetch_ahead(op.out, row, column, width);
    const Vec decay = splat(tokens.decay(row));
    Vec changes[kDeltaVectors], sums[kDeltaVectors] = {};
    each([&](int v, int i, int count) {
      changes[v] = (load_some(op.v[row] + column + i, count) - recalled[v] * decay) * tokens.strength(row);
      recalled[v] = Vec{};
    });
    for (int n = 0; n < key_dim; ++n) {
      const Vec key = splat(keys[n]), query = splat(queries[n]), next_key = splat(next_keys[n]);
      each([&](int v, int i, int count) {
        const Vec cell = fma(changes[v], key, load_some(state + n * stride + i, count) * decay);
        store_some(state + n * stride + i, count, cell);
        sums[v] = fma(cell, query, sums[v]), recalled[v] = fma(cell, next_key, recalled[v]);
      });
    }
    each([&](int v, int i, int count) { store_some(op.out[row] + column + i, count, sums[v]); });
  }
}

inline void compute(const DeltaRule& op, const Batch& batch, ThreadPool& pool) {
  const int heads = op.dt.width, head_dim = op.v.width / heads;
  pool.for_each(batch.span_count * heads, [&](int task) {
    const Span& span = batch.spans[task % batch.span_count];
    const int head = task / batch.span_count;
    const DeltaTokens tokens(op, span, head);
    for (int column = head * head_dim; column < (head + 1) * head_dim; column += kStateBlockWidth) {
      const int width = std::min(kStateBlockWidth, (head + 1) * head_dim - column);
      advance_state(op.state, span, ptrdiff_t{column} * op.key_dim, width * op.key_dim,
                    [&](float* state, int first_row, int end_row) {
                      for (int i = 0; i < width; i += kDeltaWidth)
                        (width - i >= kDeltaWidth ? delta_channels<true>
                                                  : delta_channels<false>)(op, tokens, first_row, end_row, column + i,
                                                                           width - i, state + i, width);
                    });
    }
  });
}

}  // namespace baton::BATON_ISA
