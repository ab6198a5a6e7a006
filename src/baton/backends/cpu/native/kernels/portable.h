// Elementary functions whose bits depend on neither the processor nor the C library, as those of <cmath> do.
//
// Each is a Taylor series in fp64, cut off at a relative error of about 1e-10.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace baton::BATON_ISA::portable {

// The sum of term(n) * x^n, for n under kTerms.
template <int kTerms, class Term>
[[gnu::always_inline]] inline double series(double x, Term term) {
  double sum = term(kTerms - 1);
#pragma GCC unroll 16
  for (int n = kTerms - 2; n >= 0; --n) sum = sum * x + term(n);
  return sum;
}

constexpr auto kInverseFactorials = [] {
  std::array<double, 12> inverses{1};
  for (size_t n = 1; n < inverses.size(); ++n) inverses[n] = inverses[n - 1] / n;
  return inverses;
}();

// Adding it leaves the nearest integer in the low bits.
constexpr double kRounder = 0x1.8p52;

inline float exp(float power) {
  const double x = std::clamp(power, -200.f, 200.f), rounded = x * std::numbers::log2e + (kRounder + 1023);
  const double rest = x - (rounded - (kRounder + 1023)) * std::numbers::ln2;
  return series<9>(rest, [](int n) { return kInverseFactorials[n]; }) *
         std::bit_cast<double>(std::bit_cast<uint64_t>(rounded) << 52);
}

// For x above -1. With 1 + x = m * 2^e, log(m) is 2 * atanh((m - 1) / (m + 1)).
inline float log1p(double x) {
  const int exponent = static_cast<int>(std::bit_cast<uint64_t>((1 + x) * std::numbers::sqrt2) >> 52 & 0x7ff) - 1023;
  const double above_one = exponent ? (1 + x) * std::bit_cast<double>(uint64_t(1023 - exponent) << 52) - 1 : x;
  const double ratio = above_one / (above_one + 2);
  return exponent * std::numbers::ln2 + ratio * series<6>(ratio * ratio, [](int n) { return 2. / (2 * n + 1); });
}

struct Turn {
  float cosine, sine;
};

// At an angle of ten million, taking off the quarter turns adds an error of 1e-9.
inline Turn cos_and_sin(float angle) {
  const double rounded = angle * (2 * std::numbers::inv_pi) + kRounder;
  const double x = angle - (rounded - kRounder) * (std::numbers::pi / 2);
  const float cosine = series<6>(-x * x, [](int n) { return kInverseFactorials[2 * n]; });
  const float sine = x * series<6>(-x * x, [](int n) { return kInverseFactorials[2 * n + 1]; });
  const uint64_t quarters = std::bit_cast<uint64_t>(rounded);
  const float sign = quarters & 2 ? -1 : 1;
  return quarters & 1 ? Turn{-sign * sine, sign * cosine} : Turn{sign * cosine, sign * sine};
}

}  // namespace baton::BATON_ISA::portable
