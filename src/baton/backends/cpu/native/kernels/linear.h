// Rows times packed weights, with bias, activation, gate and residual applied on the way out.
#pragma once

#include "activation.h"
#include "matrix.h"
#include "product.h"

namespace baton::BATON_ISA {

constexpr int kStreamLeadBytes = 768;

// `sums` is [kRows][vectors], for the outputs from `column` on.
template <int kRows>
[[gnu::noinline]] void write_tile(const Product& __restrict op, const float* bias, const Vec* __restrict sums,
                                  float* const (&__restrict rows)[kRows], int column, int vectors) {
  const int outputs = op.matrix.outputs, step = op.matrix.gated ? 2 : 1;
  for (int v = 0; v < vectors && column < outputs; v += step, column += kLanes) {
    const int count = outputs - column;
    const Vec own_bias = bias ? load_some(bias + column, count) : Vec{};
    Vec values[kRows];
    for (int r = 0; r < kRows; ++r) values[r] = sums[r * vectors + v] + own_bias;
    activate(op.activation, op.limit, values);
    if (op.matrix.gated) {
      const Vec up_bias = bias ? load_some(bias + outputs + column, count) : Vec{};
      for (int r = 0; r < kRows; ++r)
        values[r] *= gate_factor(op.activation, op.limit, sums[r * vectors + v + 1] + up_bias);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      float* out = rows[r] + column;
      const Vec value = values[r] * op.scale;
      store_some(out, count, op.accumulate ? value + load_some(out, count) : value);
    }
  }
}

template <class Format, int kRows, int kVectors>
[[gnu::noinline]] void float_tile(const Matrix& matrix, const Use<float>* uses, const std::byte* panel,
                                  Prefetcher& prefetcher, Vec* totals) {
  using Element = typename Format::Element;
  const auto* weights = reinterpret_cast<const Element*>(panel);
  const ptrdiff_t panel_elements = ptrdiff_t{matrix.inputs} * kPanelWidth;
  Prefetcher ahead = prefetcher;
  Vec sums[kRows][kVectors] = {};
  const float* x[kRows];
  for (int r = 0; r < kRows; ++r) x[r] = uses[r].x;
  multiply_add(
      sums, matrix.inputs, [&](int r, ptrdiff_t k) { return x[r][k]; },
      [&](ptrdiff_t k, Vec* loaded) {
        for (int p = 0; p < kVectors / 2; ++p)
          Format::load_pair(weights + p * panel_elements + k * kPanelWidth, loaded + 2 * p);
      },
      [&](int step) { ahead.step<kPanelWidth * sizeof(Element), kVectors / 2>(step); });
  prefetcher = ahead;
  for_tile<kRows, kVectors>([&](int r, int v) { totals[r * kVectors + v] = sums[r][v]; });
}

// `tile.operator()<rows, vectors>(matrix, uses, weights, prefetcher, totals)` takes `rounds` rounds over its inputs.
template <class Input, class Tile>
void for_product_tiles(const Product& op, const UseBlocks<Input>& blocks, ptrdiff_t panel_bytes, int rounds,
                       ThreadPool& pool, Tile tile) {
  const int groups = group_count(op.matrix), tasks = blocks.all.size() * groups;
  const auto weights_of = [&](int task) {
    return op.matrix.data + (blocks.all[task / groups].matrix * groups + task % groups) * kGroupPanels * panel_bytes;
  };
  pool.for_each(tasks, [&](int task) {
    const auto [matrix, uses] = blocks.all[task / groups];
    const float* bias = op.bias ? op.bias + matrix * op.matrix.outputs * (op.matrix.gated ? 2 : 1) : nullptr;
    const std::byte* group = weights_of(task);
    const std::byte* next_group = task + 1 < tasks ? weights_of(task + 1) : group + kGroupPanels * panel_bytes;
    const int rows = uses.size(), tiles = ceil_div(rows, kTileRows), vectors = tile_vectors(ceil_div(rows, tiles));
    // A single pass over the group is bound by memory, and does best just ahead of itself. Several passes have the
    // time to fetch the whole next group.
    const int passes = tiles * 2 * kGroupPanels / vectors;
    const bool streams = passes == 1;
    Prefetcher prefetcher{streams ? group + kStreamLeadBytes : next_group, panel_bytes,
                          ceil_div(panel_bytes, passes * rounds)};
    Vec totals[kAccumulators];
    for (int panel = 0; panel < kGroupPanels; panel += vectors / 2) {
      const std::byte* weights = group + panel * panel_bytes;
      const int column = (task % groups * kGroupPanels + panel) * panel_outputs(op.matrix);
      for_row_tiles(rows, [&](int first, int count) {
        with_row_count(count, [&](auto tile_rows) {
          constexpr int kRows = decltype(tile_rows)::value;
          float* out[kRows];
          // Another core may have written these rows last.
          for (int r = 0; r < kRows; ++r) __builtin_prefetch((out[r] = uses[first + r].out) + column, 1);
          if (vectors == 2)
            tile.template operator()<kRows, 2>(op.matrix, &uses[first], weights, prefetcher, totals);
          else
            tile.template operator()<kRows, tile_vectors(kRows)>(op.matrix, &uses[first], weights, prefetcher, totals);
          // The second stream has run on into the next group's first panel, but nothing has into its second.
          for (int line = 0; streams && line < kStreamLeadBytes; line += 64)
            __builtin_prefetch(next_group + panel_bytes + line);
          write_tile<kRows>(op, bias, totals, out, column, vectors);
        });
      });
    }
  });
}

template <class Format, class Stored>
void multiply_in(FloatFormat<Format, Stored>, const Product& op, int rows, ThreadPool& pool) {
  const UseBlocks<float> blocks(op, rows, sizeof(float) * op.matrix.inputs,
                                [&](int row, int part) { return op.x[row] + part * op.matrix.inputs; });
  for_product_tiles(op, blocks, Format::panel_bytes(op.matrix), ceil_div(op.matrix.inputs, kRoundSteps), pool,
                    []<int kRows, int kVectors>(auto&&... all) { float_tile<Format, kRows, kVectors>(all...); });
}

template <class Format, class Block = typename Format::Block>
void multiply_in(Format, const Product& op, int rows, ThreadPool& pool) {
  const RoundedRows<Format> x(op, rows, pool);
  const UseBlocks<Block> blocks(op, rows, sizeof(Block) * Format::blocks(op.matrix),
                                [&](int row, int part) { return x.at(row, part); });
  for_product_tiles(op, blocks, Format::panel_bytes(op.matrix), Format::words(op.matrix) / kRoundSteps, pool,
                    []<int kRows, int kVectors>(auto&&... all) { integer_tile<Format, kRows, kVectors>(all...); });
}

inline void multiply(const Product& op, int rows, ThreadPool& pool) {
  with_product_format(op.matrix.type, [&](auto format) { multiply_in(format, op, rows, pool); });
}

inline void compute(const Linear& op, const Batch& batch, ThreadPool& pool) {
  multiply({op.x, {}, op.out, op.matrix, op.bias, op.activation, op.limit, op.accumulate, op.scale}, batch.rows, pool);
}

inline void compute(const BundledLinear& op, const Batch& batch, ThreadPool& pool) {
  multiply({op.x, op.choices, op.out, op.matrices, op.biases, op.activation, op.limit, false, 1}, batch.rows, pool);
}

}  // namespace baton::BATON_ISA
