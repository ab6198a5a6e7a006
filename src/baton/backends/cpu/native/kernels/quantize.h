// Makes weights of four bits while a model loads. Every instruction set gives the same, so that their workers can pair.
#pragma once

#include <bit>
#include <cmath>

#include "grouped.h"

namespace baton::BATON_ISA {

class RunOfWeights {
 public:
  RunOfWeights(const float* values, int count, const int8_t* levels) : levels_(levels) {
    for (int i = 0; i < kVectors; ++i) vectors_[i] = load_some(values + i * kLanes, count - i * kLanes);
  }

  // Tries the largest weight at and around each end of the levels, and fits a scale to the codes that follow.
  float best_scale() const {
    Vec top = {}, bottom = {};
    for (const Vec some : vectors_) top = max(top, some), bottom = max(bottom, -some);
    const float largest = max_lanes(top) > max_lanes(bottom) ? max_lanes(top) : -max_lanes(bottom);
    if (std::abs(largest) < 1e-18f) return 0 * sum([&](int i) { return vectors_[i]; });
    float best = kInfinity * 0, best_fit = -1;
    for (const float level :
         {1.1f * levels_[0], 1.f * levels_[0], 0.9f * levels_[0], 1.05f * levels_[15], 0.95f * levels_[15]}) {
      Vec near[kVectors];
      for (int i = 0; i < kVectors; ++i)
        near[i] = nearest(vectors_[i] * (level / largest), [&](int code) { return levels_[code]; });
      const float along = sum([&](int i) { return near[i] * vectors_[i]; }),
                  squares = sum([&](int i) { return near[i] * near[i]; });
      if (along * (along / squares) > best_fit) best = along / squares, best_fit = along * best;
    }
    return best;
  }

  void write_codes(float scale, int count, std::byte* to) const {
    uint8_t codes[kRunInputs];
    for (int i = 0; i < kVectors; ++i) {
      const Bytes some =
          low_bytes(round_to_int(nearest(vectors_[i] * (scale != 0 ? 1 / scale : 0), [](int code) { return code; })));
      std::memcpy(codes + i * kLanes, &some, sizeof some);
    }
    std::memcpy(to, codes, std::min(count, kRunInputs));
  }

 private:
  static constexpr int kVectors = kRunInputs / kLanes;

  template <class ValueOf>
  [[gnu::always_inline]] Vec nearest(Vec x, ValueOf value_of) const {
    Vec value = splat(value_of(0));
#pragma GCC unroll 15
    for (int code = 1; code < 16; ++code)
      value = x > 0.5f * (levels_[code - 1] + levels_[code]) ? splat(value_of(code)) : value;
    return value;
  }

  template <class Term>
  [[gnu::always_inline]] static float sum(Term term) {
    Vec terms[kVectors];
    for (int i = 0; i < kVectors; ++i) terms[i] = term(i);
    return sum_in_halves(terms);
  }

  Vec vectors_[kVectors];
  const int8_t* levels_;
};

// Writes a record of backends/grouped.py for each row: the codes of the rising `levels`, and a bf16 scale for each 32.
inline void quantize(const float* values, int rows, int inputs, const int8_t* levels, std::byte* records) {
  for (int row = 0; row < rows; ++row, values += inputs) {
    std::byte* scales = records + inputs;
    for (int first = 0; first < inputs; first += kRunInputs, scales += 2) {
      const RunOfWeights run(values + first, inputs - first, levels);
      const float scale = run.best_scale();
      const uint16_t bits = std::isfinite(scale) ? (std::bit_cast<uint32_t>(scale) + 0x8000) >> 16 : 0x7fc0;
      std::memcpy(scales, &bits, 2);
      run.write_codes(std::bit_cast<float>(uint32_t{bits} << 16), inputs - first, records + first);
    }
    records = scales;
  }
}

}  // namespace baton::BATON_ISA
