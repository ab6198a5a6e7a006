// The only file that knows an instruction set.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace baton::BATON_ISA {

// kAccumulators leaves four or more vector registers for weights, the broadcast input and constants.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24, kTileRows = 6;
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
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.4426950408889634f;

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int round_up(int count, int unit) { return ceil_div(count, unit) * unit; }

// Subtracting zero keeps every value, -0 included, so it compiles to a bare broadcast.
inline Vec splat(float value) { return value - Vec{}; }

// With a NaN, these give `b`. Given a constant, GCC would compare and blend.
#if defined(__AVX512F__)
inline Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
inline Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(__AVX2__)
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

inline Vec abs(Vec value) { return (Vec)((Bits)value & 0x7fffffff); }

inline float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Left to itself, GCC widens each half of the vector apart.
inline Vec widen_bfloat16(Halves halves) {
#if defined(__AVX512F__)
  return (Vec)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves) << 16);
#elif defined(__AVX2__)
  return (Vec)((Bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
  return (Vec)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

template <class Vector = Vec>
inline Vector load(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }

// The first `count` lanes, or all of them if there are more.
inline Vec load_some(const float* from, int count, float filler = 0) {
  if (count >= kLanes) [[likely]]
    return load(from);
  Vec value = splat(filler);
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

inline void store_some(float* to, int count, Vec value) {
  if (count >= kLanes) [[likely]]
    return store(to, value);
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

// Left to itself, GCC moves the sums of an unrolled tile from register to register.
inline void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

// Makes the compiler keep this one variable, where it would keep a copy for each unrolled step.
template <class Value>
inline void pin(Value& value) {
  if constexpr (std::is_scalar_v<Value>) asm("" : "+r"(value));
#if defined(__x86_64__)
  else
    asm volatile("" : "+v"(value));
#endif
}

// add_quad_products gives sums[lane] + the sum over i < 4 of weights[lane][i] * inputs[i], a byte each. x86 multiplies
// unsigned bytes by signed ones, so there a weight is stored plus kWeightBias. Without VNNI it also adds pairs of
// products in 16 bits, so no two neighbouring inputs may add up to more than 128 in magnitude.
#if defined(__aarch64__)
constexpr int kWeightBias = 0;
inline Ints add_quad_products(Ints sums, Ints weights, Ints inputs) {
  const int8x16_t w = (int8x16_t)weights, x = (int8x16_t)inputs;
#if defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sums, w, x);
#else
  return (Ints)vpadalq_s16((int32x4_t)sums, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x)));
#endif
}
#else
constexpr int kWeightBias = 128;
inline Ints add_quad_products(Ints sums, Ints weights, Ints inputs) {
#if defined(__AVX512VNNI__)
  sums = (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
#elif defined(__AVX512F__)
  sums += (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs), _mm512_set1_epi16(1));
#elif defined(__AVX2__)
  // The ones stay in memory, because a tile needs all sixteen registers.
  static constexpr Ints kOnes = Ints{} + 0x10001;
  Ints products;
  asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
      : "+x"(sums), "=&x"(products)
      : "x"(weights), "x"(inputs), "m"(kOnes));
#else
  const __m128i w = (__m128i)weights, x = (__m128i)inputs;
  sums += (Ints)_mm_madd_epi16(w & _mm_set1_epi16(0xff), _mm_srai_epi16(_mm_slli_epi16(x, 8), 8));
  sums += (Ints)_mm_madd_epi16(_mm_srli_epi16(w, 8), _mm_srai_epi16(x, 8));
#endif
  // Otherwise the compiler does all of a tile's products before their sums, and runs out of registers.
  asm volatile("" : "+v"(sums));
  return sums;
}
#endif

// Where the products of bytes come in pairs of 16 bits, small weights can stay there for several steps, which saves a
// multiplication in each. The two halves of a lane wrap around, so only their final sums need to fit.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
constexpr bool kHalfSumsPay = true;
#if defined(__AVX512F__)
inline Ints products_in_halves(Ints w, Ints x) { return (Ints)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
#else
inline Ints products_in_halves(Ints w, Ints x) { return (Ints)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
#endif
inline Ints add_quad_products_in_halves(Ints sums, Ints weights, Ints inputs) {
  using Wrapping = uint16_t __attribute__((vector_size(sizeof(Ints))));
  pin(sums = (Ints)((Wrapping)sums + (Wrapping)products_in_halves(weights, inputs)));
  return sums;
}
#else
constexpr bool kHalfSumsPay = false;
Ints add_quad_products_in_halves(Ints sums, Ints weights, Ints inputs);
#endif

// The same as add_quad_products for pairs of 16-bit integers, with one pair of inputs in every lane. NEON does no more
// of those than of floats, and many Arm cores half as many.
#if defined(__aarch64__)
constexpr bool kPairsPay = false;
inline Ints add_pair_products(Ints sums, Ints weights, Ints inputs) {
  const int16x8_t w = (int16x8_t)weights, x = (int16x8_t)inputs;
  const int32x4_t with_first = vmlal_laneq_s16((int32x4_t)sums, vget_low_s16(vuzp1q_s16(w, w)), x, 0);
  return (Ints)vmlal_laneq_s16(with_first, vget_low_s16(vuzp2q_s16(w, w)), x, 1);
}
#else
constexpr bool kPairsPay = true;
inline Ints add_pair_products(Ints sums, Ints weights, Ints inputs) {
#if defined(__AVX512VNNI__)
  sums = (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
#elif defined(__AVX512F__)
  sums += (Ints)_mm512_madd_epi16((__m512i)weights, (__m512i)inputs);
#elif defined(__AVX2__)
  sums += (Ints)_mm256_madd_epi16((__m256i)weights, (__m256i)inputs);
#else
  sums += (Ints)_mm_madd_epi16((__m128i)weights, (__m128i)inputs);
#endif
  asm volatile("" : "+v"(sums));
  return sums;
}
#endif

inline void add_product(Ints& sums, Ints inputs, Ints weights) { sums = add_pair_products(sums, weights, inputs); }

template <class Value>
inline Shorts load_shorts(const void* from) {
  if constexpr (sizeof(Value) == 2) return load<Shorts>(from);
#if defined(__AVX512F__)
  return (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  using Eight = int8_t __attribute__((vector_size(8)));
  return __builtin_convertvector(load<Eight>(from), Shorts);
#endif
}

// Pairs the lanes of `a` and `b`. Of each eight, the first four go to pairs[0] and the others to pairs[1], since a
// shuffle is cheapest within 128 bits.
inline void zip_fours(Shorts a, Shorts b, Ints* pairs) {
#if defined(__AVX512F__)
  pairs[0] = (Ints)_mm512_unpacklo_epi16((__m512i)a, (__m512i)b);
  pairs[1] = (Ints)_mm512_unpackhi_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  pairs[0] = (Ints)_mm256_unpacklo_epi16((__m256i)a, (__m256i)b);
  pairs[1] = (Ints)_mm256_unpackhi_epi16((__m256i)a, (__m256i)b);
#else
  pairs[0] = (Ints)Shorts{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
  pairs[1] = (Ints)Shorts{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
#endif
}

// Vector kHalf of the two, with the lanes that zip_fours dealt out back in their order.
template <int kHalf>
inline Vec unzip_fours(Vec first, Vec second) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Vec{((kHalf * kLanes + kLane) & 4 ? second : first)[(kHalf * kLanes + kLane) / 8 * 4 + kLane % 4]...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// Asked to narrow by four at once, GCC goes lane by lane.
inline Bytes low_bytes(Ints values) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)values);
#elif defined(__AVX2__)
  const __m256i halves = _mm256_shuffle_epi8((__m256i)values, _mm256_set1_epi32(0x0c080400));
  return (Bytes)_mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
#else
  return __builtin_convertvector(__builtin_convertvector(values, Halves), Bytes);
#endif
}

template <bool kSigned>
inline Ints widen_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Ints)(kSigned ? _mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from))
                        : _mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from)));
#elif defined(__AVX2__)
  const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(from));
  return (Ints)(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  const auto* bytes = static_cast<const std::conditional_t<kSigned, int8_t, uint8_t>*>(from);
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

// Sixteen values plus `bias`, over and over.
inline Bits byte_table(const int8_t (&values)[16], int bias) {
  uint8_t bytes[sizeof(Bits)];
  for (size_t i = 0; i < sizeof bytes; ++i) bytes[i] = values[i % 16] + bias;
  return load<Bits>(bytes);
}

// Each byte of `places` is under 16.
inline Bits look_up_bytes(Bits table, Bits places) {
#if defined(__AVX512F__)
  return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)places);
#elif defined(__AVX2__)
  return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)places);
#elif defined(__aarch64__)
  return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)places);
#else
  using Sixteen = uint8_t __attribute__((vector_size(16)));
  Sixteen found;
  for (int i = 0; i < 16; ++i) found[i] = ((Sixteen)table)[((Sixteen)places)[i]];
  return (Bits)found;
#endif
}

// Lane i gets lane i ^ kDistance.
template <int kDistance>
inline Vec swap_lanes(Vec value) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Vec{value[kLane ^ kDistance]...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// For magnitudes below 2^22. Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
inline Ints round_to_int(Vec value) { return (Ints)((Bits)(value + 12582912.f) - (Bits)splat(12582912.f)); }

// Writes the nearest 16-bit integers.
inline void store_rounded(void* to, Vec value) {
  const Halves some = __builtin_convertvector((Bits)(value + 12582912.f), Halves);
  std::memcpy(to, &some, sizeof some);
}

template <int kDistance = kLanes / 2, class Combine>
inline float fold_lanes(Vec value, Combine combine) {
  value = combine(value, swap_lanes<kDistance>(value));
  if constexpr (kDistance == 1)
    return value[0];
  else
    return fold_lanes<kDistance / 2>(value, combine);
}

inline float sum_lanes(Vec value) {
  return fold_lanes(value, [](Vec a, Vec b) { return a + b; });
}

// Adds the second half of the values to the first until one is left, which is one order for every vector width.
template <int kVectors>
[[gnu::always_inline]] inline float sum_in_halves(Vec (&values)[kVectors]) {
#pragma GCC unroll 8
  for (int half = kVectors / 2; half; half /= 2)
    for (int i = 0; i < half; ++i) values[i] += values[i + half];
  return sum_lanes(values[0]);
}

// A sum that rounds alike for every vector width: term i goes to lane i % 16, and the lanes are added in halves.
class Sum {
 public:
  // For the vector of terms that begins at `first`.
  Vec& at(unsigned first) { return lanes_[first / kLanes % std::size(lanes_)]; }
  float total() const {
    Sum copy = *this;
    return sum_in_halves(copy.lanes_);
  }

 private:
  Vec lanes_[16 / kLanes] = {};
};

inline float sum_of_squares(const float* values, int count) {
  Sum squares;
  for (int i = 0; i < count; i += kLanes) {
    const Vec some = load_some(values + i, count - i);
    squares.at(i) = fma(some, some, squares.at(i));
  }
  return squares.total();
}

inline float max_lanes(Vec value) {
  return fold_lanes(value, [](Vec a, Vec b) { return max(a, b); });
}

// For powers up to 127. Exactly 0 from -127 down, and exactly 1 at 0. Relative error is under 3e-7.
// Each is one long chain of operations, so several go stage by stage.
template <int kWays>
[[gnu::always_inline]] inline void exp2_each(Vec (&values)[kWays]) {
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits; the 127 is the exponent's bias.
  const Vec rounder = splat(12582912.f + 127);
  Vec rounded[kWays], fractions[kWays];
  for (int way = 0; way < kWays; ++way) {
    const Vec x = max(splat(-127), values[way]);
    rounded[way] = x + rounder;
    fractions[way] = x - (rounded[way] - rounder);
    values[way] = splat(1.32647274e-03f);  // A minimax fit of 2^x from -0.5 to 0.5, from x^5 down
  }
  for (float term : {9.67151297e-03f, 5.55073375e-02f, 2.40222421e-01f, 6.93146978e-01f, 1.f}) {
    for (int way = 0; way < kWays; ++way) values[way] = fma(values[way], fractions[way], splat(term));
    if constexpr (kWays > 1)
      for (Vec& value : values) pin(value);
  }
  for (int way = 0; way < kWays; ++way) values[way] *= (Vec)((Bits)rounded[way] << 23);
}

inline Vec exp2(Vec x) {
  Vec one[] = {min(splat(127), x)};
  exp2_each(one);
  return one[0];
}

inline Vec silu(Vec x) { return x / (1.f + exp2(x * -kLog2E)); }

}  // namespace baton::BATON_ISA
