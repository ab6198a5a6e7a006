// Rows times packed weights, with bias, activation, gate and residual applied on the way out.
#pragma once

#include "packing.h"
#include "tile.h"

namespace baton::BATON_ISA {

// Rows are taken in blocks that stay in the L2 cache, but never so few that reading the weights sets the pace.
constexpr int kRowBlockBytes = 320 * 1024, kMinBlockRows = 12 * kTileRows;

// Walks over the next group's weights while this group is computed.
struct Prefetcher {
  const std::byte* next;
  ptrdiff_t bytes_per_input;
};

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
[[gnu::noinline]] void linear_tile(const Linear& op, int first_row, int panel, Prefetcher& prefetcher) {
  using Element = typename Format::Element;
  constexpr int kLinesPerInput = ceil_div(kVectors * kLanes * sizeof(Element), 64);
  const Element* weights = panel_data<Format>(op.matrix, panel);
  const ptrdiff_t panel_elements = ptrdiff_t{op.matrix.inputs} * kPanelWidth, step = prefetcher.bytes_per_input;
  const std::byte* ahead = prefetcher.next;
  Vec sums[kRows][kVectors] = {};
  multiply_add(sums, op.x[first_row], op.x.stride, op.matrix.inputs, [&](ptrdiff_t k, Vec* loaded) {
    for (int line = 0; line < kLinesPerInput; ++line) __builtin_prefetch(ahead + line * 64, 0, 2);
    ahead += step;
    for (int p = 0; p < kVectors / 2; ++p)
      Format::load_pair(weights + p * panel_elements + k * kPanelWidth, loaded + 2 * p);
  });
  prefetcher.next = ahead;
  Vec finished[kRows * kVectors];
  for_tile<kRows, kVectors>([&](int r, int v) { finished[r * kVectors + v] = sums[r][v]; });
  write_tile(op, finished, first_row, kRows, panel, kVectors);
}

template <class Format>
void linear_group(const Linear& op, int first_row, int rows, int group) {
  const int tiles = ceil_div(rows, kTileRows), vectors = tile_vectors(ceil_div(rows, tiles));
  const int passes = tiles * kGroupPanels * 2 / vectors;
  constexpr int kGroupBytesPerInput = kGroupPanels * kPanelWidth * sizeof(typename Format::Element);
  Prefetcher prefetcher{reinterpret_cast<const std::byte*>(panel_data<Format>(op.matrix, (group + 1) * kGroupPanels)),
                        ceil_div(kGroupBytesPerInput, passes)};
  for (int panel = group * kGroupPanels; panel < (group + 1) * kGroupPanels; panel += vectors / 2) {
    for_row_tiles(rows, [&](int first, int count) {
      with_row_count(count, [&](auto tile_rows) {
        constexpr int kRows = decltype(tile_rows)::value;
        if (vectors == 2) return linear_tile<Format, kRows, 2>(op, first_row + first, panel, prefetcher);
        linear_tile<Format, kRows, tile_vectors(kRows)>(op, first_row + first, panel, prefetcher);
      });
    });
  }
}

inline void linear(const Linear& op, const Batch& batch, ThreadPool& pool) {
  const int most_rows = std::max<int>(kMinBlockRows, kRowBlockBytes / sizeof(float) / op.matrix.inputs);
  const int block_rows = round_up(ceil_div(batch.rows, ceil_div(batch.rows, most_rows)), kTileRows);
  const int groups = group_count(op.matrix);
  with_format(op.matrix.type, [&]<class Format>(Format) {
    pool.for_each(ceil_div(batch.rows, block_rows) * groups, [&](int task) {
      const int first_row = task / groups * block_rows;
      linear_group<Format>(op, first_row, std::min(block_rows, batch.rows - first_row), task % groups);
    });
  });
}

}  // namespace baton::BATON_ISA
