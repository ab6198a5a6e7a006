// Which rows go through which matrix. A plain product is a bundle of one, which every row uses.
#pragma once

#include <vector>

#include "activation.h"
#include "packing.h"

namespace baton::BATON_ISA {

// Rows are taken in blocks that stay in the L2 cache, but never so few that reading the weights sets the pace.
constexpr int kRowBlockBytes = 320 * 1024, kMinBlockRows = 12 * kTileRows;

struct Product {
  Rows x, choices, out;
  Matrix matrix;
  const float* bias;
  Activation activation;
  float limit;
  bool accumulate;
  float scale;

  int parts() const { return out.width / matrix.outputs; }
  int input_parts() const { return x.width / matrix.inputs; }
  int matrix_of(int row, int part) const { return choices.data ? static_cast<int>(choices[row][part]) : part; }
};

// One part of one row.
template <class Input>
struct Use {
  const Input* x;
  float* out;
};

// A step's uses, sorted by matrix and cut into blocks. A use's result depends on no other, so the order is free.
template <class Input>
class UseBlocks {
 public:
  struct Block {
    int matrix;
    std::span<const Use<Input>> uses;
  };

  // `input(row, part)` gives the `input_bytes` that a tile reads.
  template <class InputOf>
  UseBlocks(const Product& op, int rows, int input_bytes, InputOf input) {
    thread_local std::vector<Use<Input>> uses;
    thread_local std::vector<Block> blocks;
    thread_local std::vector<int> ends;
    const int parts = op.parts(), input_step = op.input_parts() > 1;
    const auto for_uses = [&](auto visit) {
      for (int row = 0; row < rows; ++row)
        for (int part = 0; part < parts; ++part) visit(row, part, ends[op.matrix_of(row, part)]);
    };
    uses.resize(static_cast<size_t>(rows) * parts), blocks.clear(), ends.assign(op.matrix.count, 0);
    for_uses([](int, int, int& count) { ++count; });
    const int most_rows = std::max(kMinBlockRows, kRowBlockBytes / input_bytes);
    for (int matrix = 0, first = 0; matrix < op.matrix.count; ++matrix) {
      const int count = std::exchange(ends[matrix], first), end = first + count;
      const int block_rows = count ? round_up(ceil_div(count, ceil_div(count, most_rows)), kTileRows) : 0;
      for (; first < end; first = std::min(end, first + block_rows))
        blocks.push_back({matrix, std::span(uses).subspan(first, std::min(block_rows, end - first))});
    }
    for_uses([&](int row, int part, int& end) {
      uses[end++] = {input(row, part * input_step), op.out[row] + part * op.matrix.outputs};
    });
    all = blocks;
  }

  std::span<const Block> all;
};

inline UseBlocks<float> float_uses(const Product& op, int rows) {
  return {op, rows, op.matrix.inputs * int{sizeof(float)},
          [&](int row, int part) { return op.x[row] + part * op.matrix.inputs; }};
}

struct GroupWeights {
  // The second is that of the next task, which the same thread is likely to take.
  const std::byte *group, *next_group;
};

// A block of uses times a group of panels, whose outputs begin at `column`.
template <class Input>
struct ProductTask {
  std::span<const Use<Input>> uses;
  GroupWeights weights;
  const float* bias;
  int column;
};

template <class Input, class Work>
void for_product_tasks(const Product& op, const UseBlocks<Input>& blocks, ptrdiff_t panel_bytes, ThreadPool& pool,
                       Work work) {
  const int groups = group_count(op.matrix), tasks = blocks.all.size() * groups;
  const auto weights_of = [&](int task) {
    return op.matrix.data + (blocks.all[task / groups].matrix * groups + task % groups) * kGroupPanels * panel_bytes;
  };
  pool.for_each(tasks, [&](int task) {
    const auto [matrix, uses] = blocks.all[task / groups];
    const float* bias = op.bias ? op.bias + matrix * op.matrix.outputs * (op.matrix.gated ? 2 : 1) : nullptr;
    const std::byte* group = weights_of(task);
    const std::byte* next_group = task + 1 < tasks ? weights_of(task + 1) : group + kGroupPanels * panel_bytes;
    work(ProductTask<Input>{uses, {group, next_group}, bias, task % groups * kGroupPanels * panel_outputs(op.matrix)});
  });
}

// `sums` is [kRows][vectors], for the outputs from `column` on.
template <int kRows, class Input>
[[gnu::noinline]] void write_tile(const Product& __restrict op, const float* bias, const Vec* __restrict sums,
                                  const Use<Input>* __restrict uses, int column, int vectors) {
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
      float* out = uses[r].out + column;
      const Vec value = values[r] * op.scale;
      store_some(out, count, op.accumulate ? value + load_some(out, count) : value);
    }
  }
}

}  // namespace baton::BATON_ISA
