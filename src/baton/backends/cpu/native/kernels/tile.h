// How work is cut into tiles and tasks, and the inner loop of the floating-point products.
#pragma once

#include <cstddef>
#include <type_traits>

#include "../thread_pool.h"
#include "simd.h"

namespace baton::BATON_ISA {

// How many vectors of outputs a tile of `rows` rows keeps in registers.
constexpr int tile_vectors(int rows) { return rows * 4 <= kAccumulators ? 4 : 2; }

// Inner loops are unrolled this far, and do their counting once a round. A core that shares its front
// end with another thread is bound by the number of instructions, not by its multipliers.
constexpr int kRoundSteps = 8;

// Prefetches step `index`'s share of a round's bytes. All of them at once would stall the reads that they are to help.
template <int kBytesPerStep, int kLocality>
[[gnu::always_inline]] inline void prefetch_step(const void* round, int index) {
  const int begin = index * kBytesPerStep;
#pragma GCC unroll 4
  for (int line = round_up(begin, 64); line < begin + kBytesPerStep; line += 64)
    __builtin_prefetch(static_cast<const std::byte*>(round) + line, 0, kLocality);
}

// sums[r][v] += input(r, k) * weights(k)[v], for k in order. A lane owns one output and adds its terms one by one, so
// neither the tile's shape nor the other rows can change a bit of it. `prefetch` gets each step's place in its round.
// With Ints, each input and weight is a pair of 16-bit integers.
template <class Vector, int kRows, int kVectors, class Input, class LoadWeights, class Prefetch>
[[gnu::always_inline]] inline void multiply_add(Vector (&sums)[kRows][kVectors], ptrdiff_t depth, Input input,
                                                LoadWeights load_weights, Prefetch prefetch) {
  const auto step = [&](ptrdiff_t k) __attribute__((always_inline)) {
    Vector weights[kVectors];
    load_weights(k, weights);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vector x = input(r, k) - Vector{};
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) add_product(sums[r][v], x, weights[v]);
    }
  };
  ptrdiff_t k = 0;
  for (; k + kRoundSteps <= depth; k += kRoundSteps) {
#pragma GCC unroll 8
    for (int i = 0; i < kRoundSteps; ++i) prefetch(i), step(k + i);
  }
#pragma GCC unroll 1
  for (; k < depth; ++k) step(k);
}

// Calls visit(r, v) over a tile, unrolled so that the tile stays in registers.
template <int kRows, int kVectors, class Visit>
[[gnu::always_inline]] inline void for_tile(Visit visit) {
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) visit(r, v);
}

// Calls work(rows) with `rows`, from 1 to kTileRows, as a compile-time constant.
template <int kRows = kTileRows, class Work>
inline void with_row_count(int rows, Work work) {
  if (rows == kRows) return work(std::integral_constant<int, kRows>{});
  if constexpr (kRows > 1) with_row_count<kRows - 1>(rows, work);
}

// Cuts `rows` into the fewest tiles, evenly: a last tile of one or two rows would leave the FMA units waiting.
template <int kMostRows = kTileRows, class Work>
inline void for_row_tiles(int rows, Work work) {
  for (int tiles = ceil_div(rows, kMostRows), first = 0; tiles > 0; --tiles) {
    const int count = ceil_div(rows - first, tiles);
    work(first, count);
    first += count;
  }
}

// Eight rows a task: for fewer, handing them to another thread costs more than the work.
template <class Work>
inline void for_rows(int rows, ThreadPool& pool, Work work) {
  constexpr int kTaskRows = 8;
  pool.for_each(ceil_div(rows, kTaskRows), [&](int task) {
    for (int row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) work(row);
  });
}

}  // namespace baton::BATON_ISA
