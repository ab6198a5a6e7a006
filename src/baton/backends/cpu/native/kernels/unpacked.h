// Products with quantized weights. A few runs at a time are unpacked into the L1 cache, where every tile of rows reads
// them. So formats differ only in the unpacking, and its cost is shared by all the rows.
#pragma once

#include "grouped.h"
#include "integer.h"

namespace baton::BATON_ISA {

constexpr int kGroupVectors = 2 * kGroupPanels;

// Runs ahead along the two panels of a group and on into the next group, a share at a time.
class ChunkPrefetcher {
 public:
  ChunkPrefetcher(const GroupWeights& weights, ptrdiff_t panel_bytes, ptrdiff_t lead_bytes, int shares)
      : next_(weights.group + std::min(lead_bytes, panel_bytes)),
        end_(weights.group + panel_bytes),
        next_group_(weights.next_group),
        panel_bytes_(panel_bytes),
        share_bytes_(ceil_div(panel_bytes, shares)) {}

  [[gnu::always_inline]] void share() {
    for (owed_bytes_ += share_bytes_; owed_bytes_ > 0; owed_bytes_ -= 64, next_ += 64) {
      if (next_ >= end_) [[unlikely]]
        next_ = next_group_, end_ = next_ + panel_bytes_;
      __builtin_prefetch(next_, 0, 2), __builtin_prefetch(next_ + panel_bytes_, 0, 2);
    }
  }

 private:
  const std::byte *next_, *end_, *next_group_;
  ptrdiff_t panel_bytes_, share_bytes_, owed_bytes_ = 0;
};

// Weights as bytes, times activations that are rounded to 8 bits with a scale for each group.
template <int kInputs>
struct IntegerChunk {
  static constexpr int kRuns = 8, kBlockInputs = kInputs, kRunGroups = kRunInputs / kInputs, kSteps = kInputs / 4;

  struct Block {
    int32_t words[kSteps];
    // Takes the unpacked weights' bias back out of a sum.
    int32_t correction;
    float scale, negated_sum;
  };
  using Input = Block;

  static int blocks(const Matrix& matrix) { return ceil_div(matrix.inputs, kRunInputs) * kRunGroups; }

  static void round_inputs(const Matrix& matrix, const float* values, int count, Block& block) {
    constexpr int kVectors = kInputs / kLanes;
    const Groups& groups = matrix.groups;
    // As in int8.h, if the weights fill their bytes.
    const bool limits_pairs = groups.bits == 8 || groups.has_levels;
    Vec some[kVectors], largest = {}, not_finite = {};
    for (int i = 0; i < kVectors; ++i) {
      some[i] = load_some(values + i * kLanes, count - i * kLanes);
      largest = max(largest, abs(some[i])), not_finite += some[i] - some[i];
      if (limits_pairs) largest = max(largest, abs(some[i] + swap_lanes<1>(some[i])));
    }
    block.scale = std::max(max_lanes(not_finite == 0 ? largest : splat(kInfinity)) / kLargestByte, kTinyScale);
    const float inverse = 1 / block.scale;
    Ints total = {};
    for (int i = 0; i < kVectors; ++i) {
      const Ints rounded = round_to_int(some[i] * inverse);
      const Bytes bytes = low_bytes(rounded);
      std::memcpy(reinterpret_cast<std::byte*>(block.words) + i * kLanes, &bytes, sizeof bytes);
      total += rounded;
    }
    const float sum = sum_lanes(__builtin_convertvector(total, Vec));
    const int bias = groups.has_levels ? kWeightBias : groups.center + (groups.bits == 8 ? kWeightBias - 128 : 0);
    block.correction = -bias * round_to_int(splat(sum))[0], block.negated_sum = -sum * block.scale;
  }

  template <int kBits>
  void unpack(const Matrix& matrix, const GroupedLayout& any_layout, const std::byte* group, int first_run, int runs,
              ChunkPrefetcher& __restrict ahead) {
    const Groups groups = matrix.groups;
    const GroupedLayout layout = any_layout;
    const ptrdiff_t panel_bytes = layout.panel_bytes();
    const Bits table = byte_table(groups.levels, kWeightBias);
    for (int run = 0; run < runs; ++run) {
      ahead.share();
      const std::byte *block = group + layout.block_of(first_run + run),
                      *start = group + layout.start_of(first_run + run);
#pragma GCC unroll 4
      for (int v = 0; v < kGroupVectors; ++v) {
        const ptrdiff_t panel = v / 2 * panel_bytes;
        for (int g = 0; g < kRunGroups; ++g)
          factors_[run * kRunGroups + g][v] = GroupFactors::of(groups, layout, block + panel, start + panel, g, v % 2);
        Bits words[kBits];
        for (int word = 0; word < kBits; ++word)
          words[word] = load<Bits>(start + panel + layout.words_at + (2 * word + v % 2) * sizeof(Bits));
        const auto keep = [&](auto finish) __attribute__((always_inline)) {
#pragma GCC unroll 8
          for (int step = 0; step < kRunSteps; ++step)
            steps_[run * kRunSteps + step][v] = (Ints)finish(CodeWords<kBits>::unpack(words, step));
        };
        if (kBits == 4 && groups.has_levels)
          keep([&](Bits codes) { return look_up_bytes(table, codes); });
        else
          keep([](Bits codes) { return kBits == 8 && !kWeightBias ? codes ^ 0x80808080 : codes; });
      }
    }
  }

  // `totals` is [row][kGroupVectors].
  template <int kRows, int kVectors>
  [[gnu::noinline]] void add_to(const Matrix& matrix, const Use<Block>* uses, int first_run, int runs, int first_vector,
                                ChunkPrefetcher& __restrict ahead, Vec* __restrict totals) const {
    const bool subtracts = matrix.groups.subtracts();
    const Block* rows[kRows];
    for (int r = 0; r < kRows; ++r) rows[r] = uses[r].x + first_run * kRunGroups;
    for (int g = 0; g < runs * kRunGroups; ++g) {
      if (g % kRunGroups == 0) ahead.share();
      Ints sums[kRows][kVectors];
      for_tile<kRows, kVectors>([&](int r, int v) { sums[r][v] = Ints{} + rows[r][g].correction; });
#pragma GCC unroll 8
      for (int step = 0; step < kSteps; ++step) {
        Ints loaded[kVectors];
        for (int v = 0; v < kVectors; ++v) pin(loaded[v] = steps_[g * kSteps + step][first_vector + v]);
        for_tile<kRows, kVectors>([&](int r, int v) {
          sums[r][v] = add_quad_products(sums[r][v], loaded[v], Ints{} + rows[r][g].words[step]);
        });
      }
      const auto finish = [&](auto subtracting) __attribute__((always_inline)) {
        for_tile<kRows, kVectors>([&](int r, int v) {
          const GroupFactors& factors = factors_[g][first_vector + v];
          Vec& total = totals[r * kGroupVectors + first_vector + v];
          Vec sum = fma(__builtin_convertvector(sums[r][v], Vec) * rows[r][g].scale, factors.scale, total);
          total = subtracting ? fma(splat(rows[r][g].negated_sum), factors.subtracted, sum) : sum;
        });
      };
      subtracts ? finish(std::true_type{}) : finish(std::false_type{});
      // Keeps the totals in memory, because the sums need all the registers.
      if constexpr (kRows > 2) asm volatile("" : : "r"(totals) : "memory");
    }
  }

 private:
  Ints steps_[kRuns * kRunSteps][kGroupVectors];
  GroupFactors factors_[kRuns * kRunGroups][kGroupVectors];
};

// FP8 spans more than 16-bit integers do, so it is multiplied in fp32.
struct FloatChunk {
  static constexpr int kRuns = 2;
  using Input = float;

  template <int>
  void unpack(const Matrix& matrix, const GroupedLayout& layout, const std::byte* group, int first_run, int runs,
              ChunkPrefetcher& __restrict ahead) {
    for (int run = 0; run < runs; ++run) {
      ahead.share();
      for (int v = 0; v < kGroupVectors; ++v) {
        const std::byte *panel = group + v / 2 * layout.panel_bytes(),
                        *start = panel + layout.start_of(first_run + run);
        const Vec scale =
            GroupFactors::of(matrix.groups, layout, panel + layout.block_of(first_run + run), start, 0, v % 2).scale;
        for (int step = 0; step < kRunSteps; ++step) {
          const Bits codes = load<Bits>(start + layout.words_at + (2 * step + v % 2) * sizeof(Bits));
          for (int i = 0; i < 4; ++i)
            weights_[run * kRunInputs + 4 * step + i][v] = from_e4m3(codes << (24 - 8 * i)) * scale;
        }
      }
    }
  }

  template <int kRows, int kVectors>
  [[gnu::noinline]] void add_to(const Matrix& matrix, const Use<float>* uses, int first_run, int runs, int first_vector,
                                ChunkPrefetcher& __restrict ahead, Vec* __restrict totals) const {
    for (int run = 0; run < runs; ++run) ahead.share();
    const int first = first_run * kRunInputs;
    const float* x[kRows];
    for (int r = 0; r < kRows; ++r) x[r] = uses[r].x + first;
    Vec sums[kRows][kVectors];
    for_tile<kRows, kVectors>([&](int r, int v) { sums[r][v] = totals[r * kGroupVectors + first_vector + v]; });
    multiply_add(
        sums, std::min(runs * kRunInputs, matrix.inputs - first), [&](int r, ptrdiff_t k) { return x[r][k]; },
        [&](ptrdiff_t k, Vec* loaded) {
          for (int v = 0; v < kVectors; ++v) loaded[v] = weights_[k][first_vector + v];
        },
        [](int) {});
    for_tile<kRows, kVectors>([&](int r, int v) { totals[r * kGroupVectors + first_vector + v] = sums[r][v]; });
  }

 private:
  Vec weights_[kRuns * kRunInputs][kGroupVectors];
};

template <class Chunk>
void multiply_in_chunks(const Product& op, const UseBlocks<typename Chunk::Input>& blocks, ThreadPool& pool) {
  constexpr int kLeadBytes = 4096;
  const GroupedLayout layout(op.matrix);
  for_product_tasks(op, blocks, layout.panel_bytes(), pool, [&](const auto& task) {
    const int rows = task.uses.size(), tiles = ceil_div(rows, kTileRows), vectors = tile_vectors(ceil_div(rows, tiles));
    ChunkPrefetcher ahead(task.weights, layout.panel_bytes(), std::max(kLeadBytes, Chunk::kRuns * layout.run_bytes),
                          layout.runs * (1 + tiles * kGroupVectors / vectors));
    thread_local std::vector<Vec> all_totals;
    all_totals.assign(rows * kGroupVectors, Vec{});
    Vec* const totals = all_totals.data();
    Chunk chunk;
    for (int first_run = 0; first_run < layout.runs; first_run += Chunk::kRuns) {
      const int runs = std::min(Chunk::kRuns, layout.runs - first_run);
      with_bits(op.matrix.groups.bits, [&](auto bits) {
        chunk.template unpack<bits>(op.matrix, layout, task.weights.group, first_run, runs, ahead);
      });
      for_row_tiles(rows, [&](int first, int count) {
        with_row_count(count, [&](auto tile_rows) {
          constexpr int kRows = decltype(tile_rows)::value, kVectors = tile_vectors(kRows);
          for (int v = 0; v < kGroupVectors; v += kVectors)
            chunk.template add_to<kRows, kVectors>(op.matrix, &task.uses[first], first_run, runs, v, ahead,
                                                   totals + first * kGroupVectors);
        });
      });
    }
    for_row_tiles(rows, [&](int first, int count) {
      with_row_count(count, [&](auto tile_rows) {
        write_tile<tile_rows>(op, task.bias, totals + first * kGroupVectors, &task.uses[first], task.column,
                              kGroupVectors);
      });
    });
  });
}

}  // namespace baton::BATON_ISA
