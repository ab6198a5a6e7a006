// Weights and activations in 8 bits.
//
// Activations carry outliers, which would leave the rest of their block few bits. So both sides of a block first go
// through the same Hadamard transform, which spreads an outlier over the block and leaves the product as it was.
#pragma once

#include <cmath>

#include "integer.h"

namespace baton::BATON_ISA {

constexpr int kBlockInputs = 64, kBlockVectors = kBlockInputs / kLanes;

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

struct Int8 : IntegerFormat<uint8_t, kBlockInputs, kBlockInputs> {
  static constexpr int kBias = kWeightBias;

  static Ints add_products(Ints sums, Ints weights, Ints inputs) { return add_quad_products(sums, weights, inputs); }

  static void round_inputs(const Matrix&, const float* values, int count, Block& rounded) {
    const Rotated block(values, count);
    // Two neighbours then add up to 128 at most, once rounded.
    rounded.scale = block.largest_magnitude<true>() / kLargestByte;
    rounded.correction = -kBias * block.round(rounded.scale, 0, rounded.words);
  }

  // `source` is one output's weights in fp32.
  static void write_output(const Matrix& matrix, std::byte* panel, int vector, int lane, const std::byte* source) {
    for (int first = 0; first < matrix.inputs; first += kBlockInputs, panel += kBlockBytes) {
      const Rotated block(reinterpret_cast<const float*>(source) + first, matrix.inputs - first);
      const uint16_t scale_bits = best_scale(block);
      uint8_t bytes[kBlockInputs];
      block.round(step_size(scale_bits), kBias, bytes);
      write_block(panel, vector, lane, scale_bits, bytes, kBlockWords);
    }
  }

  template <class Take>
  static void read_output(const Matrix& matrix, const std::byte* panel, int vector, int lane, Take take) {
    for (int first = 0; first < matrix.inputs; first += kBlockInputs, panel += kBlockBytes) {
      float stored[kBlockInputs];
      for (int k = 0; k < kBlockInputs; ++k) stored[k] = static_cast<int8_t>(weight_of(panel, k, vector, lane) - kBias);
      const Rotated block(stored, kBlockInputs);
      const float scale = scale_of(panel, vector, lane);
      for (int k = 0; k < std::min(kBlockInputs, matrix.inputs - first); ++k)
        take(first + k, block.vectors[k / kLanes][k % kLanes] * scale);
    }
  }

  // The stored scale also undoes the gain of the two transforms.
  static float step_size(uint16_t scale_bits) { return from_bfloat16(scale_bits) * kBlockInputs; }

  // Of the four smallest scales that fit, the one that the weights lie closest to multiples of.
  static uint16_t best_scale(const Rotated& block) {
    const float exact = block.largest_magnitude<false>() / (kLargestByte * kBlockInputs);
    const uint16_t smallest = (std::bit_cast<uint32_t>(exact) + 0xffff) >> 16;
    if (!(exact > kTinyScale)) return std::isnan(exact) ? 0x7fc0 : 0;
    float errors[4];
    for (int i = 0; i < 4; ++i) errors[i] = block.rounding_error(step_size(smallest + i));
    return smallest + (std::min_element(errors, errors + 4) - errors);
  }
};

}  // namespace baton::BATON_ISA
