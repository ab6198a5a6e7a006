// Weights in 8 bits, with a scale for each output and block of inputs.
//
// Activations are rounded to 16 bits, with a scale for each row. On AVX2 that multiplies as fast as 8 bits would, and
// it has room for the outliers that activations carry. A block's sum is exact, so its order does not matter.
#pragma once

#include <bit>
#include <vector>

#include "packing.h"
#include "tile.h"

namespace baton::BATON_ISA {

// A panel is a run of blocks. Each has its bf16 scales, and then its weights as [input / 2][output][input % 2].
struct Int8 {
  static constexpr int kBlockInputs = 64;
  static constexpr int kScaleBytes = 2 * kPanelWidth, kPairBytes = 2 * kPanelWidth;
  static constexpr int kBlockBytes = kScaleBytes + kBlockInputs * kPanelWidth;

  static int blocks(const Matrix& matrix) { return ceil_div(matrix.inputs, kBlockInputs); }
  static ptrdiff_t panel_bytes(const Matrix& matrix) { return ptrdiff_t{blocks(matrix)} * kBlockBytes; }

  // `source` is one output's weights in fp32.
  static void write_output(const Matrix& matrix, std::byte* panel, int vector, int lane, const std::byte* source) {
    const float* weights = reinterpret_cast<const float*>(source);
    for (int first = 0; first < matrix.inputs; first += kBlockInputs, panel += kBlockBytes) {
      const int count = std::min(kBlockInputs, matrix.inputs - first);
      const float exact_scale = largest_magnitude(weights + first, count) / 127;
      // Rounded up, so that the largest weight still fits.
      const uint16_t scale_bits = (std::bit_cast<uint32_t>(exact_scale) + 0xffff) >> 16;
      reinterpret_cast<uint16_t*>(panel)[BFloat16::place(vector, lane)] = scale_bits;
      const float scale = std::bit_cast<float>(uint32_t{scale_bits} << 16), inverse = scale > 1e-36f ? 1 / scale : 0;
      for (int i = 0; i < count; i += kLanes) {
        const Ints rounded = round_to_int(load_some(weights + first + i, count - i) * inverse);
        for (int k = i; k < std::min(count, i + kLanes); ++k)
          panel[offset(k, vector, lane)] = static_cast<std::byte>(rounded[k - i]);
      }
    }
  }

  static float read(const std::byte* panel, int input, int vector, int lane) {
    const std::byte* block = panel + input / kBlockInputs * kBlockBytes;
    const auto weight = static_cast<int8_t>(block[offset(input % kBlockInputs, vector, lane)]);
    return BFloat16::read(block, 0, vector, lane) * weight;
  }

  // NaN if a value is not finite.
  static float largest_magnitude(const float* values, int count) {
    Vec largest = {}, poison = {};
    for (int i = 0; i < count; i += kLanes) {
      const Vec some = load_some(values + i, count - i);
      largest = max(largest, max(some, -some));
      poison += some - some;
    }
    return max_lanes(largest) + sum_lanes(poison);
  }

 private:
  static int offset(int input, int vector, int lane) {
    return kScaleBytes + input / 2 * kPairBytes + (vector * kLanes + lane) * 2 + input % 2;
  }
};

// The input of one product, as [block][row][kBlockInputs], so that a tile's rows lie at fixed distances.
class RoundedRows {
 public:
  RoundedRows(const Rows& x, int rows, ThreadPool& pool) : rows_(rows) {
    thread_local std::vector<int16_t> values;
    thread_local std::vector<float> scales;
    const int padded_width = round_up(x.width, Int8::kBlockInputs);
    values.resize(std::max(values.size(), static_cast<size_t>(rows) * padded_width));
    scales.resize(std::max<size_t>(scales.size(), rows));
    values_ = values.data(), scales_ = scales.data();
    for_rows(rows, pool, [&](int row) {
      scales_[row] = Int8::largest_magnitude(x[row], x.width) / 32767;
      const float inverse = scales_[row] > 1e-36f ? 1 / scales_[row] : 0;
      for (int i = 0; i < padded_width; i += kLanes) {
        const Halves some = __builtin_convertvector(round_to_int(load_some(x[row] + i, x.width - i) * inverse), Halves);
        std::memcpy(block(row, i / Int8::kBlockInputs) + i % Int8::kBlockInputs, &some, sizeof some);
      }
    });
  }

  int16_t* block(int row, ptrdiff_t index) const { return values_ + (index * rows_ + row) * Int8::kBlockInputs; }
  float scale(int row) const { return scales_[row]; }

 private:
  int rows_;
  int16_t* values_;
  float* scales_;
};

template <int kRows, int kVectors>
[[gnu::noinline]] void int8_tile(const Matrix& matrix, const RoundedRows& x, int first_row, const std::byte* weights,
                                 Prefetcher& prefetcher, Vec* __restrict totals) {
  const ptrdiff_t panel_bytes = Int8::panel_bytes(matrix);
  Prefetcher ahead = prefetcher;
  std::fill_n(totals, kRows * kVectors, Vec{});
  for (int block = 0; block < Int8::blocks(matrix); ++block, weights += Int8::kBlockBytes) {
    const int16_t* inputs = x.block(first_row, block);
    Ints sums[kRows][kVectors] = {};
#pragma GCC unroll 2
    for (ptrdiff_t pair = 0; pair < Int8::kBlockInputs / 2; ++pair) {
      ahead.step<kVectors / 2, Int8::kPairBytes>();
      BytePairs loaded[kVectors];
      for (int v = 0; v < kVectors; ++v)
        loaded[v] = load_byte_pairs(weights + v / 2 * panel_bytes + Int8::kScaleBytes + pair * Int8::kPairBytes +
                                    v % 2 * 2 * kLanes);
      for_tile<kRows, kVectors>([&](int r, int v) {
        sums[r][v] = add_pair_products(sums[r][v], loaded[v], inputs + r * Int8::kBlockInputs + 2 * pair);
      });
    }
    Vec scales[kVectors];
    for (int v = 0; v < kVectors; v += 2)
      BFloat16::load_pair(reinterpret_cast<const uint16_t*>(weights + v / 2 * panel_bytes), scales + v);
    for_tile<kRows, kVectors>([&](int r, int v) {
      totals[r * kVectors + v] = fma(__builtin_convertvector(sums[r][v], Vec), scales[v], totals[r * kVectors + v]);
    });
    // Keeps the totals in memory, because the sums need all the registers.
    asm volatile("" : : "r"(totals) : "memory");
  }
  for_tile<kRows, kVectors>([&](int r, int v) { totals[r * kVectors + v] *= x.scale(first_row + r); });
  prefetcher = ahead;
}

}  // namespace baton::BATON_ISA
