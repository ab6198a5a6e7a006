// The causal convolution, and Mamba2's recurrence. Both go token by token, so a chunk's length cannot change a bit.
#pragma once

#include <array>

#include "activation.h"
#include "slots.h"

namespace baton::BATON_ISA {

// The weight is [taps][channels], and the state is the last inputs, as [taps - 1][channels].
inline void compute(const Convolution& op, const Batch& batch, ThreadPool& pool) {
  constexpr int kTaskChannels = 512, kWays = 4;
  const int channels = op.x.width, blocks = ceil_div(channels, kTaskChannels), history = op.taps - 1;
  pool.for_each(batch.span_count * blocks, [&](int task) {
    const Span& span = batch.spans[task / blocks];
    const int first = task % blocks * kTaskChannels, width = std::min(kTaskChannels, channels - first);
    for (int past = 0; past < history; ++past) begin_state(op.state, span, past * channels + first, width);
    float* tail = op.state.at<float>(span.target_slot) + first;
    const auto input = [&](int token) -> const float* {
      return token < 0 ? tail + (history + token) * channels : op.x[span.first_row + token] + first;
    };
    for (int token = 0; token < span.length; ++token) {
      const int row = span.first_row + token;
      if (token + kLeadRows < span.length)
        prefetch_ahead(op.x, row, first, width), prefetch_ahead(op.out, row, first, width);
      for (int column = 0; column < width; column += kWays * kLanes) {
        const auto each = [&](auto visit) {
          for (int way = 0, i = column; way < kWays; ++way, i += kLanes) visit(way, i, width - i);
        };
        Vec sums[kWays] = {};
        if (op.bias) each([&](int way, int i, int count) { sums[way] = load_some(op.bias + first + i, count); });
        for (int tap = 0; tap < op.taps; ++tap) {
          const float *weights = op.weight + tap * channels + first, *x = input(token - history + tap);
          each([&](int way, int i, int count) {
            sums[way] = fma(load_some(weights + i, count), load_some(x + i, count), sums[way]);
          });
        }
        activate(op.activation, 0, sums);
        each([&](int way, int i, int count) { store_some(op.out[row] + first + i, count, sums[way]); });
      }
    }
    for (int past = 0; past < history; ++past)
      std::copy_n(input(span.length - span.drafts - history + past), width, tail + past * channels);
  });
}

constexpr int kScanVectors = kStateBlockWidth / kLanes;

// Advances `width` channels of one head over some rows. Their state is [state_size][width], read from end to end.
// kWidth is the width, so that the loops unroll, or 0 for any.
template <int kWidth>
void scan_channels(const Scan& op, int first_row, int end_row, int head, int column, int some_width, float* state) {
  const int width = kWidth ? kWidth : some_width, vectors = ceil_div(width, kLanes), state_size = op.state_size;
  const int heads_per_group = op.dt.width / (op.b.width / state_size);
  const int group_column = head / heads_per_group * state_size;
  for (int row = first_row; row < end_row; ++row) {
    const float dt = std::clamp(softplus(op.dt[row][head] + op.dt_bias[head]), op.dt_min, op.dt_max);
    const Vec decay = splat(portable::exp(dt * op.a[head]));
    const float *b = op.b[row] + group_column, *c = op.c[row] + group_column;
    Vec inputs[kScanVectors] = {}, sums[kScanVectors] = {};
    for (int v = 0; v < vectors; ++v) {
      const Vec x = load_some(op.x[row] + column + v * kLanes, width - v * kLanes);
      inputs[v] = x * dt, sums[v] = x * op.d[head];
    }
    for (int n = 0; n < state_size; ++n) {
      const Vec into = splat(b[n]), out_of = splat(c[n]);
#pragma GCC unroll 16
      for (int v = 0; v < vectors; ++v) {
        float* cell = state + n * width + v * kLanes;
        const Vec next = fma(load_some(cell, width - v * kLanes), decay, inputs[v] * into);
        store_some(cell, width - v * kLanes, next);
        sums[v] = fma(next, out_of, sums[v]);
      }
    }
    for (int v = 0; v < vectors; ++v) store_some(op.out[row] + column + v * kLanes, width - v * kLanes, sums[v]);
  }
}

inline void compute(const Scan& op, const Batch& batch, ThreadPool& pool) {
  static constexpr std::array kBySixteens = {scan_channels<0>, scan_channels<16>, scan_channels<32>, scan_channels<48>,
                                             scan_channels<kStateBlockWidth>};
  const int heads = op.dt.width, head_dim = op.x.width / heads;
  pool.for_each(batch.span_count * heads, [&](int task) {
    const Span& span = batch.spans[task % batch.span_count];
    const int head = task / batch.span_count;
    for (int column = head * head_dim; column < (head + 1) * head_dim; column += kStateBlockWidth) {
      const int width = std::min(kStateBlockWidth, (head + 1) * head_dim - column);
      advance_state(op.state, span, ptrdiff_t{column} * op.state_size, width * op.state_size,
                    [&](float* state, int first_row, int end_row) {
                      kBySixteens[width % 16 ? 0 : width / 16](op, first_row, end_row, head, column, width, state);
                    });
    }
  });
}

}  // namespace baton::BATON_ISA
