// Rows times packed weights, with bias, activation, gate and residual applied on the way out.
#pragma once

#include "matrix.h"
#include "unpacked.h"

namespace baton::BATON_ISA {

constexpr int kStreamLeadBytes = 768;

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
  for_product_tasks(op, blocks, panel_bytes, pool, [&](const ProductTask<Input>& task) {
    const auto uses = task.uses;
    const std::byte *group = task.weights.group, *next_group = task.weights.next_group;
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
      const int column = task.column + panel * panel_outputs(op.matrix);
      for_row_tiles(rows, [&](int first, int count) {
        with_row_count(count, [&](auto tile_rows) {
          constexpr int kRows = decltype(tile_rows)::value;
          // Another core may have written these rows last.
          for (int r = 0; r < kRows; ++r) __builtin_prefetch(uses[first + r].out + column, 1);
          if (vectors == 2)
            tile.template operator()<kRows, 2>(op.matrix, &uses[first], weights, prefetcher, totals);
          else
            tile.template operator()<kRows, tile_vectors(kRows)>(op.matrix, &uses[first], weights, prefetcher, totals);
          // The second stream has run on into the next group's first panel, but nothing has into its second.
          for (int line = 0; streams && line < kStreamLeadBytes; line += 64)
            __builtin_prefetch(next_group + panel_bytes + line);
          write_tile<kRows>(op, task.bias, totals, &uses[first], column, vectors);
        });
      });
    }
  });
}

template <class Format, class Stored>
void multiply_in(FloatFormat<Format, Stored>, const Product& op, int rows, ThreadPool& pool) {
  for_product_tiles(op, float_uses(op, rows), Format::panel_bytes(op.matrix), ceil_div(op.matrix.inputs, kRoundSteps),
                    pool, []<int kRows, int kVectors>(auto&&... all) { float_tile<Format, kRows, kVectors>(all...); });
}

template <class Format, class Block = typename Format::Block>
void multiply_in(Format, const Product& op, int rows, ThreadPool& pool) {
  for_product_tiles(op, RoundedRows<Format>(op, rows, pool).uses(op, rows), Format::panel_bytes(op.matrix),
                    Format::words(op.matrix) / kRoundSteps, pool,
                    []<int kRows, int kVectors>(auto&&... all) { integer_tile<Format, kRows, kVectors>(all...); });
}

inline void multiply_in(Grouped, const Product& op, int rows, ThreadPool& pool) {
  const auto in_integers = [&]<class Chunk>() {
    multiply_in_chunks<Chunk>(op, RoundedRows<Chunk>(op, rows, pool).uses(op, rows), pool);
  };
  const auto in_groups = [&]<int kInputs>() {
    if (fits_half_sums(op.matrix.groups)) return in_integers.operator()<IntegerChunk<kInputs, kHalfSumsPay>>();
    in_integers.operator()<IntegerChunk<kInputs, false>>();
  };
  if (op.matrix.groups.e4m3) return multiply_in_chunks<FloatChunk>(op, float_uses(op, rows), pool);
  if (op.matrix.groups.group_inputs == 16) return in_groups.operator()<16>();
  in_groups.operator()<32>();
}

inline void multiply(const Product& op, int rows, ThreadPool& pool) {
  with_product_format(op.matrix, [&](auto format) { multiply_in(format, op, rows, pool); });
}

inline void compute(const Linear& op, const Batch& batch, ThreadPool& pool) {
  multiply({op.x, {}, op.out, op.matrix, op.bias, op.activation, op.limit, op.accumulate, op.scale}, batch.rows, pool);
}

inline void compute(const BundledLinear& op, const Batch& batch, ThreadPool& pool) {
  multiply({op.x, op.choices, op.out, op.matrices, op.biases, op.activation, op.limit, false, 1}, batch.rows, pool);
}

}  // namespace baton::BATON_ISA
