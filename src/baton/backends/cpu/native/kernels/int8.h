// Products in 8 bits, with a scale for each block of inputs: one per output for weights, one per row for activations.
//
// Activations carry outliers, which would leave the rest of their block few bits. So both sides of a block first go
// through the same Hadamard transform, which spreads an outlier over the block and leaves the product as it was.
// A block's sum is exact, so its order does not matter.
#pragma once

#include <bit>
#include <cmath>
#include <vector>

#include "product.h"
#include "tile.h"

namespace baton::BATON_ISA {

constexpr int kBlockInputs = 64, kBlockVectors = kBlockInputs / kLanes, kBlockQuads = kBlockInputs / 4;
// The first rounds to 127. Below the second, a reciprocal could overflow.
constexpr float kLargestByte = 127.49f, kTinyScale = 1e-36f;

// The Hadamard transform of a block. Done twice, it gives the block back, times kBlockInputs.
struct Rotated {
  Vec vectors[kBlockVectors];

  // Zeros follow the `count` values.
  [[gnu::always_inline]] Rotated(const float* values, int count) {
#pragma GCC unroll 16
    for (int i = 0; i < kBlockVectors; ++i)
      vectors[i] = within_vector(load_some(values + i * kLanes, count - i * kLanes));
#pragma GCC unroll 4
    for (int distance = 1; distance < kBlockVectors; distance *= 2) {
#pragma GCC unroll 16
      for (int i = 0; i < kBlockVectors; ++i) {
        if (i & distance) continue;
        const Vec low = vectors[i], high = vectors[i + distance];
        vectors[i] = low + high, vectors[i + distance] = low - high;
      }
    }
  }

  // With kPairs, the sums of neighbours count too. NaN if a value is not finite, since such a one reaches every lane.
  template <bool kPairs>
  float largest_magnitude() const {
    Vec largest = {};
    for (const Vec some : vectors) {
      largest = max(largest, abs(some));
      if (kPairs) largest = max(largest, abs(some + swap_lanes<1>(some)));
    }
    return max_lanes(largest) + (vectors[0][0] - vectors[0][0]);
  }

  // Summed as integers, so that it is the same for every vector width.
  float rounding_error(float scale) const {
    Ints total = {};
    for (const Vec some : vectors) {
      const Vec steps = some * (1 / scale), error = steps - __builtin_convertvector(round_to_int(steps), Vec);
      total += round_to_int(error * error * 65536);
    }
    return sum_lanes(__builtin_convertvector(total, Vec));
  }

  // Writes each value over `scale`, rounded, plus `bias`. Returns the sum of the rounded values.
  int round(float scale, int bias, void* bytes) const {
    // Zeros, or a block with a NaN, which its scale passes on.
    if (!(scale > kTinyScale)) return std::memset(bytes, bias, kBlockInputs), 0;
    const float inverse = 1 / scale;
    Ints total = {};
    for (int i = 0; i < kBlockVectors; ++i) {
      const Ints rounded = round_to_int(vectors[i] * inverse);
      const Bytes some = low_bytes(rounded + bias);
      std::memcpy(static_cast<std::byte*>(bytes) + i * kLanes, &some, sizeof some);
      total += rounded;
    }
    return static_cast<int>(sum_lanes(__builtin_convertvector(total, Vec)));
  }

 private:
  template <int kDistance = 1>
  static Vec within_vector(Vec value) {
    Vec signs;
    for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & kDistance ? -1 : 1;
    value = fma(value, signs, swap_lanes<kDistance>(value));
    if constexpr (2 * kDistance == kLanes)
      return value;
    else
      return within_vector<2 * kDistance>(value);
  }
};

// A panel is a run of blocks. Each has its bf16 scales, and then its weights as [input / 4][output][input % 4].
struct Int8 {
  static constexpr int kScaleBytes = 2 * kPanelWidth, kQuadBytes = 4 * kPanelWidth;
  static constexpr int kBlockBytes = kScaleBytes + kBlockInputs * kPanelWidth;

  static int blocks(const Matrix& matrix) { return ceil_div(matrix.inputs, kBlockInputs); }
  static ptrdiff_t panel_bytes(const Matrix& matrix) { return ptrdiff_t{blocks(matrix)} * kBlockBytes; }

  // `source` is one output's weights in fp32.
  static void write_output(const Matrix& matrix, std::byte* panel, int vector, int lane, const std::byte* source) {
    for (int first = 0; first < matrix.inputs; first += kBlockInputs, panel += kBlockBytes) {
      const Rotated block(reinterpret_cast<const float*>(source) + first, matrix.inputs - first);
      const uint16_t scale_bits = best_scale(block);
      reinterpret_cast<uint16_t*>(panel)[BFloat16::place(vector, lane)] = scale_bits;
      uint8_t bytes[kBlockInputs];
      block.round(step_size(scale_bits), kWeightBias, bytes);
      for (int k = 0; k < kBlockInputs; k += 4) std::memcpy(panel + offset(k, vector, lane), bytes + k, 4);
    }
  }

  template <class Take>
  static void read_output(const Matrix& matrix, const std::byte* panel, int vector, int lane, Take take) {
    for (int first = 0; first < matrix.inputs; first += kBlockInputs, panel += kBlockBytes) {
      float stored[kBlockInputs];
      for (int k = 0; k < kBlockInputs; ++k)
        stored[k] = static_cast<int8_t>(static_cast<int>(panel[offset(k, vector, lane)]) - kWeightBias);
      const Rotated block(stored, kBlockInputs);
      Vec scales[2];
      BFloat16::load_pair(reinterpret_cast<const uint16_t*>(panel), scales);
      for (int k = 0; k < std::min(kBlockInputs, matrix.inputs - first); ++k)
        take(first + k, block.vectors[k / kLanes][k % kLanes] * scales[vector][lane]);
    }
  }

  // The stored scale also undoes the gain of the two transforms.
  static float step_size(uint16_t scale_bits) {
    return std::bit_cast<float>(uint32_t{scale_bits} << 16) * kBlockInputs;
  }

  // Of the four smallest scales that fit, the one that the weights lie closest to multiples of.
  static uint16_t best_scale(const Rotated& block) {
    const float exact = block.largest_magnitude<false>() / (kLargestByte * kBlockInputs);
    const uint16_t smallest = (std::bit_cast<uint32_t>(exact) + 0xffff) >> 16;
    if (!(exact > kTinyScale)) return std::isnan(exact) ? 0x7fc0 : 0;
    float errors[4];
    for (int i = 0; i < 4; ++i) errors[i] = block.rounding_error(step_size(smallest + i));
    return smallest + (std::min_element(errors, errors + 4) - errors);
  }

  static int offset(int input, int vector, int lane) {
    return kScaleBytes + input / 4 * kQuadBytes + (vector * kLanes + lane) * 4 + input % 4;
  }
};

struct RoundedBlock {
  int32_t quads[kBlockQuads];
  // Takes the weights' bias back out of a sum.
  int32_t correction;
  float scale;
};

// The inputs of one product.
class RoundedRows {
 public:
  RoundedRows(const Product& op, int rows, ThreadPool& pool)
      : parts_(op.input_parts()), part_blocks_(Int8::blocks(op.matrix)) {
    thread_local std::vector<RoundedBlock> blocks;
    blocks.resize(std::max(blocks.size(), static_cast<size_t>(rows) * parts_ * part_blocks_));
    blocks_ = blocks.data();
    const int inputs = op.matrix.inputs;
    for_rows(rows, pool, [&](int row) {
      for (int part = 0; part < parts_; ++part) {
        RoundedBlock* rounded = at(row, part);
        for (int first = 0; first < inputs; first += kBlockInputs, ++rounded) {
          const Rotated block(op.x[row] + part * inputs + first, inputs - first);
          // Two neighbours then add up to 128 at most, once rounded.
          rounded->scale = block.largest_magnitude<true>() / kLargestByte;
          rounded->correction = -kWeightBias * block.round(rounded->scale, 0, rounded->quads);
        }
      }
    });
  }

  RoundedBlock* at(ptrdiff_t row, int part) const { return blocks_ + (row * parts_ + part) * part_blocks_; }

 private:
  int parts_, part_blocks_;
  RoundedBlock* blocks_;
};

template <int kRows, int kVectors>
[[gnu::noinline]] void int8_tile(const Matrix& matrix, const Use<RoundedBlock>* uses, const std::byte* weights,
                                 Prefetcher& prefetcher, Vec* __restrict totals) {
  const ptrdiff_t panel_bytes = Int8::panel_bytes(matrix);
  const int blocks = Int8::blocks(matrix);
  Prefetcher ahead = prefetcher;
  for_tile<kRows, kVectors>([&](int r, int v) { totals[r * kVectors + v] = Vec{}; });
  for (int block = 0; block < blocks; ++block, weights += Int8::kBlockBytes) {
    const RoundedBlock* inputs[kRows];
    for (int r = 0; r < kRows; ++r) inputs[r] = uses[r].x + block;
    Ints sums[kRows][kVectors];
    for_tile<kRows, kVectors>([&](int r, int v) { sums[r][v] = Ints{} + inputs[r]->correction; });
#pragma GCC unroll 1
    for (ptrdiff_t first = 0; first < kBlockQuads; first += kRoundSteps) {
#pragma GCC unroll 8
      for (int step = 0; step < kRoundSteps; ++step) {
        ahead.step<Int8::kBlockBytes / kBlockQuads, kVectors / 2>(step);
        const std::byte* quads = weights + Int8::kScaleBytes + (first + step) * Int8::kQuadBytes;
        Ints loaded[kVectors];
        for (int v = 0; v < kVectors; ++v)
          pin(loaded[v] = load<Ints>(quads + v / 2 * panel_bytes + v % 2 * sizeof(Ints)));
        for_tile<kRows, kVectors>([&](int r, int v) {
          sums[r][v] = add_quad_products(sums[r][v], loaded[v], Ints{} + inputs[r]->quads[first + step]);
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
  }
  prefetcher = ahead;
}

}  // namespace baton::BATON_ISA
