// Products in integers, with a scale for each block of inputs: one per output for weights, one per row for activations.
//
// A block's sum is exact, so its order does not matter. int8.h and int16.h say how values are rounded.
#pragma once

#include <bit>
#include <vector>

#include "product.h"

namespace baton::BATON_ISA {

// The first rounds to 127. Below the second, a reciprocal could overflow.
constexpr float kLargestByte = 127.49f, kTinyScale = 1e-36f;

// A word is the 32 bits of neighbouring inputs that one lane multiplies at once. A panel is a run of blocks. Each has
// its bf16 scales, and then its weights as [word][output]. Inputs are padded to a multiple of kPadding.
template <class Value, int kInputs, int kPadding>
struct IntegerFormat {
  static constexpr int kBlockInputs = kInputs, kWordInputs = 4 / sizeof(Value), kBlockWords = kInputs / kWordInputs;
  static constexpr int kScaleBytes = 2 * kPanelWidth, kStepBytes = 4 * kPanelWidth;
  static constexpr int kBlockBytes = kScaleBytes + kBlockWords * kStepBytes;
  static_assert(kPadding % (kRoundSteps * kWordInputs) == 0);

  // Of one row's activations.
  struct Block {
    int32_t words[kBlockWords];
    // Takes the weights' bias back out of a sum.
    int32_t correction;
    float scale;
  };

  static int blocks(const Matrix& matrix) { return ceil_div(matrix.inputs, kBlockInputs); }
  static int words(const Matrix& matrix) { return round_up(matrix.inputs, kPadding) / kWordInputs; }
  static ptrdiff_t panel_bytes(const Matrix& matrix) {
    return ptrdiff_t{blocks(matrix)} * kScaleBytes + ptrdiff_t{words(matrix)} * kStepBytes;
  }

  static void write_block(std::byte* block, int vector, int lane, uint16_t scale_bits, const void* values, int words) {
    reinterpret_cast<uint16_t*>(block)[BFloat16::place(vector, lane)] = scale_bits;
    for (int word = 0; word < words; ++word)
      std::memcpy(block + offset(word * kWordInputs, vector, lane), static_cast<const std::byte*>(values) + 4 * word,
                  4);
  }

  static float scale_of(const std::byte* block, int vector, int lane) {
    return from_bfloat16(reinterpret_cast<const uint16_t*>(block)[BFloat16::place(vector, lane)]);
  }

  static Value weight_of(const std::byte* block, int input, int vector, int lane) {
    return load<Value>(block + offset(input, vector, lane));
  }

 private:
  static int offset(int input, int vector, int lane) {
    return kScaleBytes + input / kWordInputs * kStepBytes + (vector * kLanes + lane) * 4 +
           input % kWordInputs * sizeof(Value);
  }
};

// The inputs of one product.
template <class Format>
class RoundedRows {
 public:
  using Block = typename Format::Block;

  RoundedRows(const Product& op, int rows, ThreadPool& pool)
      : parts_(op.input_parts()), part_blocks_(Format::blocks(op.matrix)) {
    thread_local std::vector<Block> blocks;
    blocks.resize(std::max(blocks.size(), static_cast<size_t>(rows) * parts_ * part_blocks_));
    blocks_ = blocks.data();
    const int inputs = op.matrix.inputs;
    for_rows(rows, pool, [&](int row) {
      for (int part = 0; part < parts_; ++part) {
        Block* block = at(row, part);
        for (int first = 0; first < part_blocks_ * Format::kBlockInputs; first += Format::kBlockInputs)
          Format::round_inputs(op.matrix, op.x[row] + part * inputs + first, inputs - first, *block++);
      }
    });
  }

  UseBlocks<Block> uses(const Product& op, int rows) const {
    return {op, rows, part_blocks_ * int{sizeof(Block)}, [&](int row, int part) { return at(row, part); }};
  }

 private:
  Block* at(ptrdiff_t row, int part) const { return blocks_ + (row * parts_ + part) * part_blocks_; }

  int parts_, part_blocks_;
  Block* blocks_;
};

template <class Format, int kRows, int kVectors>
[[gnu::noinline]] void integer_tile(const Matrix& matrix, const Use<typename Format::Block>* uses,
                                    const std::byte* weights, Prefetcher& prefetcher, Vec* __restrict totals) {
  const ptrdiff_t panel_bytes = Format::panel_bytes(matrix);
  Prefetcher ahead = prefetcher;
  for_tile<kRows, kVectors>([&](int r, int v) { totals[r * kVectors + v] = Vec{}; });
  for (int block = 0, words = Format::words(matrix); words > 0; ++block, words -= Format::kBlockWords) {
    const typename Format::Block* inputs[kRows];
    for (int r = 0; r < kRows; ++r) inputs[r] = uses[r].x + block;
    Ints sums[kRows][kVectors];
    for_tile<kRows, kVectors>([&](int r, int v) { sums[r][v] = Ints{} + (Format::kBias ? inputs[r]->correction : 0); });
    const ptrdiff_t block_words = std::min(words, Format::kBlockWords);
#pragma GCC unroll 1
    for (ptrdiff_t first = 0; first < block_words; first += kRoundSteps) {
#pragma GCC unroll 8
      for (int step = 0; step < kRoundSteps; ++step) {
        ahead.step<Format::kBlockBytes / Format::kBlockWords, kVectors / 2>(step);
        const std::byte* some = weights + Format::kScaleBytes + (first + step) * Format::kStepBytes;
        Ints loaded[kVectors];
        for (int v = 0; v < kVectors; ++v)
          pin(loaded[v] = load<Ints>(some + v / 2 * panel_bytes + v % 2 * sizeof(Ints)));
        for_tile<kRows, kVectors>([&](int r, int v) {
          sums[r][v] = Format::add_products(sums[r][v], loaded[v], Ints{} + inputs[r]->words[first + step]);
        });
      }
    }
    Vec scales[kVectors], input_scale;
    for (int v = 0; v < kVectors; v += 2)
      BFloat16::load_pair(reinterpret_cast<const uint16_t*>(weights + v / 2 * panel_bytes), scales + v);
    for_tile<kRows, kVectors>([&](int r, int v) {
      if (v == 0) input_scale = splat(inputs[r]->scale);
      Vec& total = totals[r * kVectors + v];
      total = fma(__builtin_convertvector(sums[r][v], Vec) * input_scale, scales[v], total);
    });
    // Keeps the totals in memory, because the sums need all the registers.
    asm volatile("" : : "r"(totals) : "memory");
    weights += Format::kBlockBytes;
  }
  prefetcher = ahead;
}

}  // namespace baton::BATON_ISA
