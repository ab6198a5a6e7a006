// Which rows go through which matrix. A plain product is a bundle of one, which every row uses.
#pragma once

#include <vector>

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

}  // namespace baton::BATON_ISA
