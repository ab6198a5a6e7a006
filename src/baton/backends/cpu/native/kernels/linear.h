// Rows times packed weights, with bias, activation, gate and residual applied on the way out.
#pragma once

#include "matrix.h"
#include "tile.h"

namespace baton::BATON_ISA {

// Rows are taken in blocks that stay in the L2 cache, but never so few that reading the weights sets the pace.
constexpr int kRowBlockBytes = 320 * 1024, kMinBlockRows = 12 * kTileRows;

constexpr int kStreamLeadBytes = 768;

inline Vec activate(Activation activation, Vec x) {
  if (activation == Activation::silu) return silu(x);
  return activation == Activation::gelu_tanh ? gelu_tanh(x) : x;
}

// `sums` is [rows][vectors], for the outputs from `panel` on.
[[gnu::noinline]] inline void write_tile(const Linear& op, const Vec* sums, int first_row, int rows, int panel,
                                         int vectors) {
  const int outputs = op.matrix.outputs, step = op.matrix.gated ? 2 : 1;
  int column = panel * panel_outputs(op.matrix);
  for (int v = 0; v < vectors && column < outputs; v += step, column += kLanes) {
    const int count = outputs - column;
    const Vec bias = op.bias ? load_some(op.bias + column, count) : Vec{};
    const Vec up_bias = op.bias && op.matrix.gated ? load_some(op.bias + outputs + column, count) : Vec{};
    for (int r = 0; r < rows; ++r) {
      Vec value = activate(op.activation, sums[r * vectors + v] + bias);
      if (op.matrix.gated) value *= sums[r * vectors + v + 1] + up_bias;
      value *= op.scale;
      float* out = op.out[first_row + r] + column;
      store_some(out, count, op.accumulate ? value + load_some(out, count) : value);
    }
  }
}

template <class Format, int kRows, int kVectors>
[[gnu::noinline]] void float_tile(const Linear& op, int first_row, const std::byte* panel, Prefetcher& prefetcher,
                                  Vec* totals) {
  using Element = typename Format::Element;
  const auto* weights = reinterpret_cast<const Element*>(panel);
  const ptrdiff_t panel_elements = ptrdiff_t{op.matrix.inputs} * kPanelWidth;
  Prefetcher ahead = prefetcher;
  Vec sums[kRows][kVectors] = {};
  multiply_add(sums, op.x[first_row], op.x.stride, op.matrix.inputs, [&](ptrdiff_t k, Vec* loaded) {
    ahead.step<kVectors / 2, kPanelWidth * sizeof(Element)>();
    for (int p = 0; p < kVectors / 2; ++p)
      Format::load_pair(weights + p * panel_elements + k * kPanelWidth, loaded + 2 * p);
  });
  prefetcher = ahead;
  for_tile<kRows, kVectors>([&](int r, int v) { totals[r * kVectors + v] = sums[r][v]; });
}

// `tile.operator()<rows, vectors>(first_row, weights, prefetcher, totals)` takes `steps` steps over its inputs.
template <class Tile>
void for_linear_tiles(const Linear& op, int all_rows, ptrdiff_t panel_bytes, int steps, ThreadPool& pool, Tile tile) {
  const int most_rows = std::max<int>(kMinBlockRows, kRowBlockBytes / sizeof(float) / op.matrix.inputs);
  const int block_rows = round_up(ceil_div(all_rows, ceil_div(all_rows, most_rows)), kTileRows);
  const int groups = group_count(op.matrix);
  pool.for_each(ceil_div(all_rows, block_rows) * groups, [&](int task) {
    const int first_row = task / groups * block_rows, rows = std::min(block_rows, all_rows - first_row);
    const int first_panel = task % groups * kGroupPanels, end_panel = first_panel + kGroupPanels;
    const int tiles = ceil_div(rows, kTileRows), vectors = tile_vectors(ceil_div(rows, tiles));
    // A single pass over the group is bound by memory, and does best just ahead of itself. Several passes have the
    // time to fetch the whole next group.
    const bool streams = tiles == 1 && vectors == 2 * kGroupPanels;
    const std::byte* ahead =
        op.matrix.data + first_panel * panel_bytes + (streams ? kStreamLeadBytes : 2 * panel_bytes);
    Prefetcher prefetcher{ahead, ahead + panel_bytes, ceil_div(panel_bytes, tiles * steps)};
    Vec totals[kAccumulators];
    for (int panel = first_panel; panel < end_panel; panel += vectors / 2) {
      const std::byte* weights = op.matrix.data + panel * panel_bytes;
      for_row_tiles(rows, [&](int first, int count) {
        with_row_count(count, [&](auto tile_rows) {
          constexpr int kRows = decltype(tile_rows)::value;
          if (vectors == 2) return tile.template operator()<kRows, 2>(first_row + first, weights, prefetcher, totals);
          tile.template operator()<kRows, tile_vectors(kRows)>(first_row + first, weights, prefetcher, totals);
        });
        // The second stream has run on into the next group's first panel, but nothing has into its second.
        for (int line = 0; streams && line < kStreamLeadBytes; line += 64)
          __builtin_prefetch(weights + 3 * panel_bytes + line);
        write_tile(op, totals, first_row + first, count, panel, vectors);
      });
    }
  });
}

template <class Format>
void linear_in(Format, const Linear& op, int rows, ThreadPool& pool) {
  for_linear_tiles(op, rows, Format::panel_bytes(op.matrix), op.matrix.inputs, pool,
                   [&]<int kRows, int kVectors>(auto&&... rest) { float_tile<Format, kRows, kVectors>(op, rest...); });
}

inline void linear_in(Int8, const Linear& op, int rows, ThreadPool& pool) {
  const RoundedRows x(op.x, rows, pool);
  for_linear_tiles(op, rows, Int8::panel_bytes(op.matrix), Int8::blocks(op.matrix) * Int8::kBlockInputs / 2, pool,
                   [&]<int kRows, int kVectors>(auto&&... rest) { int8_tile<kRows, kVectors>(op.matrix, x, rest...); });
}

inline void linear(const Linear& op, const Batch& batch, ThreadPool& pool) {
  with_format(op.matrix.type, [&](auto format) { linear_in(format, op, batch.rows, pool); });
}

}  // namespace baton::BATON_ISA
