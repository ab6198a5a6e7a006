// What a page's cells hold, and how attention multiplies them. A cell is what one lane multiplies at once.
#pragma once

#include <cmath>

#include "int8.h"

namespace baton::BATON_ISA {

// fp32, or fp16 that is multiplied in fp32.
template <class Value>
struct FloatPages {
  static constexpr bool kHalves = sizeof(Value) == 2, kScaled = false;
  using Cell = Value;
  using Word = float;
  using Vector = Vec;
  static constexpr int kCellValues = 1;

  // Is its own inverse. Keys, values and queries go through it on their way in, and the mixed values on their way out.
  static void rotate(float*, int) {}

  // Turns a query into words, in place. `values` has room for whole vectors. Returns the scale.
  static float encode_query(float*, int) { return 1; }

  // The same for a key or a value, into cells. The scale is in bf16.
  static uint16_t encode(float* values, int count) {
    // Saturated, because an infinity would turn the zero weight of a masked position into NaN.
    constexpr float kLargest = 65504;
    for (int i = 0; kHalves && i < count; i += kLanes) {
      const Halves some = narrow(min(splat(kLargest), max(splat(-kLargest), load_some(values + i, count - i))));
      std::memcpy(reinterpret_cast<Cell*>(values) + i, &some, sizeof some);
    }
    return 0;
  }

  static Vec load_keys(const Cell* keys) { return kHalves ? widen(load<Halves>(keys)) : load(keys); }

  // Two vectors from `cell` on, of as many tokens as a cell has values.
  static void load_values(const Cell* const* tokens, ptrdiff_t cell, Vec* two) {
    two[0] = load_keys(tokens[0] + cell), two[1] = load_keys(tokens[0] + cell + kLanes);
  }

  static void store_mixed(Vec first, Vec second, float, float* to) { store(to, first), store(to + kLanes, second); }
};

// Pairs of integers, with a scale for each key and each value. Queries and weights are rounded to 16 bits, and the sums
// are exact. As in int16.h, 16-bit values are scaled by their length, which leaves them more precise than fp16.
template <class Value>
struct IntegerPages {
  static constexpr bool kBytes = sizeof(Value) == 1, kScaled = true;
  using Cell = std::conditional_t<kBytes, uint16_t, uint32_t>;
  using Word = int32_t;
  using Vector = Ints;
  static constexpr int kCellValues = 2;

  // A few channels of a key are far larger than the rest, and would leave those few of 8 bits. See int8.h.
  static void rotate(float* values, int count) {
    for (int first = 0; kBytes && first + kBlockInputs <= count; first += kBlockInputs) {
      const Rotated block(values + first, kBlockInputs);
      static_assert(kBlockInputs == 8 * 8);
      for (int i = 0; i < kBlockVectors; ++i) store(values + first + i * kLanes, block.vectors[i] / 8);
    }
  }

  static float encode_query(float* values, int count) {
    const float scale = std::max(scale_for_length(values, count, 65535), largest_magnitude(values, count) / 32767);
    round<int16_t>(values, count, scale);
    return scale;
  }

  static uint16_t encode(float* values, int count) {
    const float by_length = scale_for_length(values, count, 32767);
    if (!std::isfinite(by_length)) return 0x7fc0;
    const float least = kBytes ? std::max(by_length, largest_magnitude(values, count) / kLargestByte) : by_length;
    const uint16_t scale_bits = (std::bit_cast<uint32_t>(least) + 0xffff) >> 16;
    round<Value>(values, count, from_bfloat16(scale_bits));
    return scale_bits;
  }

  static Ints load_keys(const Cell* keys) {
    Ints pairs = (Ints)load_shorts<Value>(keys);
    return pin(pairs), pairs;
  }

  static void load_values(const Cell* const* tokens, ptrdiff_t cell, Ints* two) {
    zip_fours(load_shorts<Value>(tokens[0] + cell), load_shorts<Value>(tokens[1] + cell), two);
  }

  static void store_mixed(Ints first, Ints second, float step, float* to) {
    const Vec a = __builtin_convertvector(first, Vec) * step, b = __builtin_convertvector(second, Vec) * step;
    store(to, unzip_fours<0>(a, b)), store(to + kLanes, unzip_fours<1>(a, b));
  }

 private:
  // It leaves room for rounding, which adds sqrt(count) / 2 at most. The floor covers squares that are flushed to zero.
  static float scale_for_length(const float* values, int count, float length) {
    return std::sqrt(sum_of_squares(values, count) + 1e-30f) / (length - std::sqrt(static_cast<float>(count)));
  }

  static float largest_magnitude(const float* values, int count) {
    Vec largest = {};
    for (int i = 0; i < count; i += kLanes) largest = max(largest, abs(load_some(values + i, count - i)));
    return max_lanes(largest);
  }

  template <class Rounded>
  static void round(float* values, int count, float scale) {
    const float inverse = 1 / scale;
    for (int i = 0; i < count; i += kLanes) {
      const Vec some = load_some(values + i, count - i) * inverse;
      Rounded* to = reinterpret_cast<Rounded*>(values) + i;
      if constexpr (sizeof(Rounded) == 2) {
        store_rounded(to, some);
      } else {
        const Bytes bytes = low_bytes(round_to_int(some));
        std::memcpy(to, &bytes, sizeof bytes);
      }
    }
  }
};

}  // namespace baton::BATON_ISA
