// Each row through the low-rank matrices of its own adapter, which lie as backends/adapters.py says.
#pragma once

#include <vector>

#include "../ops.h"
#include "tile.h"

namespace baton::BATON_ISA {

constexpr int kAdapterPanel = 16, kAdapterVectors = kAdapterPanel / kLanes, kMaxRank = 512;
// Widening takes two registers more than other products do.
constexpr int kAdapterRows = std::min(kTileRows, std::max(1, (kAccumulators - 2) / (2 * kAdapterVectors)));

struct AdapterSite {
  int64_t offset, rank;
};

inline AdapterSite site_of(const Adapt& op, int row) {
  return op.row_adapters[row] ? reinterpret_cast<const AdapterSite*>(op.row_adapters[row])[op.site] : AdapterSite{};
}

// Multiplies up to kMaxRank outputs, and returns where their panels end. Even and odd inputs have sums of their own,
// since a decoding step has too few rows for each adapter to keep the multipliers busy.
template <int kRows>
[[gnu::noinline]] const uint32_t* through_panels(const uint32_t* pairs, int outputs, int inputs,
                                                 const float* const* rows, float (*__restrict results)[kMaxRank]) {
  constexpr int kLeadPairs = 512;
  const float* x[kRows];
  std::copy_n(rows, kRows, x);
  for (int column = 0; column < outputs; column += kAdapterPanel) {
    Vec even[kRows][kAdapterVectors] = {}, odd[kRows][kAdapterVectors] = {};
    const auto add = [&](auto& sums, ptrdiff_t k, bool is_odd) __attribute__((always_inline)) {
      Vec weights[kAdapterVectors];
      for (int v = 0; v < kAdapterVectors; ++v) {
        const Bits both = load<Bits>(pairs + v * kLanes);
        weights[v] = (Vec)(is_odd ? both & 0xffff0000 : both << 16);
      }
      for_tile<kRows, kAdapterVectors>([&](int r, int v) { add_product(sums[r][v], splat(x[r][k]), weights[v]); });
    };
#pragma GCC unroll 2
    for (ptrdiff_t k = 0; k < inputs - 1; k += 2, pairs += kAdapterPanel)
      __builtin_prefetch(pairs + kLeadPairs), add(even, k, false), add(odd, k + 1, true);
    if (inputs % 2) add(even, inputs - 1, false), pairs += kAdapterPanel;
    for_tile<kRows, kAdapterVectors>(
        [&](int r, int v) { store(results[r] + column + v * kLanes, even[r][v] + odd[r][v]); });
  }
  return pairs;
}

// The rows share an adapter.
template <int kRows>
void adapt_rows(const Adapt& op, const int* rows) {
  const auto [offset, rank] = site_of(op, rows[0]);
  const auto* scales = reinterpret_cast<const float*>(op.row_adapters[rows[0]] + offset);
  alignas(64) float narrow[kRows][kMaxRank], wide[kRows][kMaxRank];
  const float *x[kRows], *narrow_rows[kRows];
  for (int r = 0; r < kRows; ++r) x[r] = op.x[rows[r]], narrow_rows[r] = narrow[r];
  const auto* pairs = reinterpret_cast<const uint32_t*>(scales + round_up(rank, kAdapterPanel));
  pairs = through_panels<kRows>(pairs, rank, op.x.width, x, narrow);
  for (int r = 0; r < kRows; ++r)
    for (int i = 0; i < rank; i += kLanes) store(narrow[r] + i, load(narrow[r] + i) * load(scales + i));
  for (int first = 0; first < op.out.width; first += kMaxRank) {
    const int count = std::min(kMaxRank, op.out.width - first);
    // Another core may have written them last.
    for (int r = 0; r < kRows; ++r)
      for (int i = 0; i < count; i += 16) __builtin_prefetch(op.out[rows[r]] + first + i, 1);
    pairs = through_panels<kRows>(pairs, count, rank, narrow_rows, wide);
    const Vec scale = splat(op.scale);
    for (int r = 0; r < kRows; ++r) {
      float* out = op.out[rows[r]] + first;
      for (int i = 0; i < count; i += kLanes)
        store_some(out + i, count - i, fma(load(wide[r] + i), scale, load_some(out + i, count - i)));
    }
  }
}

inline void compute(const Adapt& op, const Batch& batch, ThreadPool& pool) {
  thread_local std::vector<int> rows;
  thread_local std::vector<std::span<const int>> all_tiles;
  auto& tiles = all_tiles;
  rows.clear(), tiles.clear();
  for (int row = 0; row < batch.rows; ++row)
    if (site_of(op, row).rank) rows.push_back(row);
  std::ranges::sort(rows, {}, [&](int row) { return std::pair(op.row_adapters[row], row); });
  for (auto first = rows.begin(), end = first; first != rows.end(); first = end) {
    end = std::find_if(first, rows.end(), [&](int row) { return op.row_adapters[row] != op.row_adapters[*first]; });
    for_row_tiles<kAdapterRows>(end - first, [&](int from, int count) { tiles.emplace_back(first + from, count); });
  }
  pool.for_each(tiles.size(), [&](int task) {
    with_row_count<kAdapterRows>(tiles[task].size(), [&](auto count) { adapt_rows<count>(op, tiles[task].data()); });
  });
}

}  // namespace baton::BATON_ISA
