// 16-bit weights as 16-bit integers, of which x86 multiplies twice as many at once as it does floats.
//
// A block is scaled by its length as a vector, since no sum of products can exceed the product of the two lengths. The
// weights' scale is a power of two, so a bf16 weight stays exact unless it is under 1/128 of its block's length.
#pragma once

#include <cmath>

#include "integer.h"

namespace baton::BATON_ISA {

struct Int16 : IntegerFormat<int16_t, 128, 16> {
  static constexpr int kBias = 0, kBlockVectors = kBlockInputs / kLanes;
  // Rounding lengthens a block by sqrt(128) / 2 at most. The product of the two then still fits 31 bits.
  static constexpr float kWeightLength = 32750, kInputLength = 65500;

  static Ints add_products(Ints sums, Ints weights, Ints inputs) { return add_pair_products(sums, weights, inputs); }

  static void round_inputs(const Matrix&, const float* values, int count, Block& block) {
    const Values some([&](int i) { return load_some(values + i, count - i); });
    block.scale = std::max(some.length() / kInputLength, some.largest_magnitude() / 32767);
    some.round(block.scale, block.words);
  }

  // `source` is one output's weights, in the matrix's type.
  static void write_output(const Matrix& matrix, std::byte* panel, int vector, int lane, const std::byte* source) {
    for (int first = 0; first < matrix.inputs; first += kBlockInputs, panel += kBlockBytes) {
      uint16_t stored[kBlockInputs];
      const int count = std::min(kBlockInputs, matrix.inputs - first);
      if (count < kBlockInputs)
        std::memset(stored, 0, sizeof stored), std::memcpy(stored, source + 2 * first, 2 * count);
      const auto* from = count < kBlockInputs ? stored : reinterpret_cast<const uint16_t*>(source) + first;
      const Values some([&](int i) {
        const Halves halves = load<Halves>(from + i);
        return matrix.type == WeightType::float16 ? widen(halves) : widen_bfloat16(halves);
      });
      const float least = some.length() / kWeightLength;
      const uint16_t scale_bits =
          std::isfinite(least) ? (std::bit_cast<uint32_t>(least) + 0x7fffff) >> 23 << 7 : 0x7fc0;
      some.round(from_bfloat16(scale_bits), stored);
      write_block(panel, vector, lane, scale_bits, stored, ceil_div(count, kWordInputs));
    }
  }

  template <class Take>
  static void read_output(const Matrix& matrix, const std::byte* panel, int vector, int lane, Take take) {
    for (int first = 0; first < matrix.inputs; first += kBlockInputs, panel += kBlockBytes) {
      const float scale = scale_of(panel, vector, lane);
      for (int k = 0; k < std::min(kBlockInputs, matrix.inputs - first); ++k)
        take(first + k, weight_of(panel, k, vector, lane) * scale);
    }
  }

 private:
  struct Values {
    Vec vectors[kBlockVectors];

    template <class Load>
    [[gnu::always_inline]] explicit Values(Load load_from) {
      for (int i = 0; i < kBlockVectors; ++i) vectors[i] = load_from(i * kLanes);
    }

    // The floor covers squares that are flushed to zero.
    [[gnu::always_inline]] float length() const {
      Vec squares[kBlockVectors];
      for (int i = 0; i < kBlockVectors; ++i) squares[i] = vectors[i] * vectors[i];
      return std::sqrt(sum_in_halves(squares) + 1e-30f);
    }

    [[gnu::always_inline]] float largest_magnitude() const {
      Vec largest = {};
      for (const Vec some : vectors) largest = max(largest, abs(some));
      return max_lanes(largest);
    }

    [[gnu::always_inline]] void round(float scale, void* to) const {
      const float inverse = 1 / scale;
      for (int i = 0; i < kBlockVectors; ++i) store_rounded(static_cast<Halves*>(to) + i, vectors[i] * inverse);
    }
  };
};

}  // namespace baton::BATON_ISA
