// The only file that knows an instruction set.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace baton::BATON_ISA {

// kAccumulators leaves four or more vector registers for weights, the broadcast input and constants.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24, kTileRows = 8;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12, kTileRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 24, kTileRows = 6;
#else
constexpr int kLanes = 4, kAccumulators = 8, kTileRows = 4;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.4426950408889634f;

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int round_up(int count, int unit) { return ceil_div(count, unit) * unit; }

// Subtracting zero keeps every value, -0 included, so it compiles to a bare broadcast.
inline Vec splat(float value) { return value - Vec{}; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }

template <class Vector = Vec>
inline Vector load(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }

// The first `count` lanes, or all of them if there are more.
inline Vec load_some(const float* from, int count, float filler = 0) {
  if (count >= kLanes) return load(from);
  Vec value = splat(filler);
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

inline void store_some(float* to, int count, Vec value) {
  if (count >= kLanes) return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

#if defined(__AVX512F__)
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec widen(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves); }
inline Halves narrow(Vec value) { return (Halves)_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__AVX2__)
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec widen(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
inline Halves narrow(Vec value) { return (Halves)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
inline Vec fma(Vec a, Vec b, Vec c) { return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
inline Vec widen(Halves halves) { return (Vec)vcvt_f32_f16((float16x4_t)halves); }
inline Halves narrow(Vec value) { return (Halves)vcvt_f16_f32((float32x4_t)value); }
#else
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

// fp16's exponent bias is 112 below fp32's. Its subnormals count units of 2^-24, which is the last place of 0.5f.
inline Vec widen(Halves halves) {
  const Bits bits = __builtin_convertvector(halves, Bits), size = bits & 0x7fff;
  const Bits normal = (size << 13) + (size >= 0x7c00 ? Bits{} + (224 << 23) : Bits{} + (112 << 23));
  const Bits subnormal = (Bits)((Vec)((Bits)splat(0.5f) + size) - 0.5f);
  return (Vec)((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// For values within fp16's range, and NaN. Ties round to even.
inline Halves narrow(Vec value) {
  const Bits bits = (Bits)value, size = bits & 0x7fffffff;
  const Bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits subnormal = (Bits)((Vec)size + 0.5f) - (Bits)splat(0.5f);
  const Bits finite = size < (113 << 23) ? subnormal : normal;
  return __builtin_convertvector((size > 0x7f800000 ? Bits{} + 0x7e00 : finite) | (bits >> 16 & 0x8000), Halves);
}
#endif

// add_pair_products gives sums[lane] + weights[lane][0] * inputs[0] + weights[lane][1] * inputs[1].
#if defined(__aarch64__)
using BytePairs = int16x4x2_t;
inline BytePairs load_byte_pairs(const std::byte* from) {
  const int16x4_t both = load<int16x4_t>(from);
  return {vshr_n_s16(vshl_n_s16(both, 8), 8), vshr_n_s16(both, 8)};
}
inline Ints add_pair_products(Ints sums, BytePairs weights, const int16_t* inputs) {
  return (Ints)vmlal_n_s16(vmlal_n_s16((int32x4_t)sums, weights.val[0], inputs[0]), weights.val[1], inputs[1]);
}
#else
using BytePairs = Ints;
inline BytePairs load_byte_pairs(const std::byte* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(from));
  return (Ints)_mm_srai_epi16(_mm_unpacklo_epi8(bytes, bytes), 8);
#endif
}
inline Ints add_pair_products(Ints sums, BytePairs weights, const int16_t* inputs) {
  const Ints pair = Ints{} + load<int32_t>(inputs);
#if defined(__AVX512VNNI__)
  sums = (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)weights, (__m512i)pair);
#elif defined(__AVX512F__)
  sums += (Ints)_mm512_madd_epi16((__m512i)weights, (__m512i)pair);
#elif defined(__AVX2__)
  sums += (Ints)_mm256_madd_epi16((__m256i)weights, (__m256i)pair);
#else
  sums += (Ints)_mm_madd_epi16((__m128i)weights, (__m128i)pair);
#endif
  // Otherwise the compiler does all of a tile's products before their sums, and runs out of registers.
  asm volatile("" : "+v"(sums));
  return sums;
}
#endif

// For magnitudes below 2^22. Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
inline Ints round_to_int(Vec value) { return (Ints)((Bits)(value + 12582912.f) - (Bits)splat(12582912.f)); }

template <class Combine>
inline float fold_lanes(Vec value, Combine combine) {
  float lanes[kLanes];
  store(lanes, value);
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2)
    for (int lane = 0; lane < half; ++lane) lanes[lane] = combine(lanes[lane], lanes[lane + half]);
  return lanes[0];
}

inline float sum_lanes(Vec value) {
  return fold_lanes(value, [](float a, float b) { return a + b; });
}

inline float max_lanes(Vec value) {
  return fold_lanes(value, [](float a, float b) { return a > b ? a : b; });
}

// Exactly 0 from -127 down, and exactly 1 at 0. Relative error is under 2e-7.
inline Vec exp2(Vec x) {
  x = min(splat(127), max(splat(-127), x));
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits; the 127 is the exponent's bias.
  const Vec rounder = splat(12582912.f + 127), rounded = x + rounder, fraction = x - (rounded - rounder);
  Vec series = splat(1.5403530e-4f);  // ln(2)^k / k!, from k = 6 down
  for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 2.4022651e-1f, 6.9314718e-1f, 1.f})
    series = fma(series, fraction, splat(term));
  return series * (Vec)((Bits)rounded << 23);
}

inline Vec silu(Vec x) { return x / (1.f + exp2(x * -kLog2E)); }

// (1 + tanh(u)) / 2 is the sigmoid of 2u, with u = sqrt(2 / pi) * (x + 0.044715 x^3).
inline Vec gelu_tanh(Vec x) {
  return x / (1.f + exp2(x * fma(x * x, splat(0.044715f), splat(1)) * (-2 * 0.7978845608f * kLog2E)));
}

}  // namespace baton::BATON_ISA
