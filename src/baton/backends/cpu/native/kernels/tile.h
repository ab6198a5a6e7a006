// How work is cut into tiles and tasks, and the inner loop of the floating-point products.
#pragma once

#include <cstddef>
#include <type_traits>

#include "../thread_pool.h"
#include "simd.h"

namespace baton::BATON_ISA {

// How many vectors of outputs a tile of `rows` rows keeps in registers.
constexpr int tile_vectors(int rows) { return rows * 4 <= kAccumulators ? 4 : 2; }

// sums[r][v] += x[r][k] * weights(k)[v], for k in order. A lane owns one output and adds its terms one by one, so
// neither the tile's shape nor the other rows can change a bit of it.
template <int kRows, int kVectors, class LoadWeights>
[[gnu::always_inline]] inline void multiply_add(Vec (&sums)[kRows][kVectors], const float* x, ptrdiff_t x_stride,
                                                int depth, LoadWeights load_weights) {
#pragma GCC unroll 2
  for (ptrdiff_t k = 0; k < depth; ++k) {
    Vec weights[kVectors];
    load_weights(k, weights);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vec input = splat(x[r * x_stride + k]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(input, weights[v], sums[r][v]);
    }
  }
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
template <class Work>
inline void for_row_tiles(int rows, Work work) {
  for (int tiles = ceil_div(rows, kTileRows), first = 0; tiles > 0; --tiles) {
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
