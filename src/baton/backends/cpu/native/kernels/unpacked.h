// Products with quantized weights. A few runs at a time are unpacked into the L1 cache, where every tile of rows reads
// them. So formats differ only in the unpacking, and its cost is shared by all the rows. A lone row goes without.
#pragma once

#include "grouped.h"
#include "integer.h"

namespace baton::BATON_ISA {

constexpr int kGroupVectors = 2 * kGroupPanels, kLoneLeadBytes = 2048;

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

// The lowest and the highest integer that a code stands for.
inline std::pair<int, int> level_range(const Groups& groups) {
  if (!groups.has_levels) return {-groups.center, (1 << groups.bits) - 1 - groups.center};
  const auto [lowest, highest] = std::ranges::minmax(groups.levels);
  return {std::min<int>(lowest, 0), highest};
}

// Whether half of a group's products always have a sum of 16 bits.
inline bool fits_half_sums(const Groups& groups) {
  const auto [lowest, highest] = level_range(groups);
  return std::max(-lowest, highest) * 127 * groups.group_inputs / 2 <= 32767;
}

// Weights as bytes, times activations that are rounded to 8 bits with a scale for each group. kInHalves changes no bit.
template <int kInputs, bool kInHalves>
struct IntegerChunk {
  static constexpr int kRuns = 8, kBlockInputs = kInputs, kRunGroups = kRunInputs / kInputs, kSteps = kInputs / 4;

  struct Block {
    int32_t words[kSteps];
    // Takes the unpacked weights' bias back out of a sum, or out of each of its halves.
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
    const int bias = bias_of(groups);
    block.correction = -bias * round_to_int(splat(sum))[0], block.negated_sum = -sum * block.scale;
    if constexpr (kInHalves) {
      uint32_t halves[2] = {};
      for (int lane = 0; lane < kLanes; ++lane) halves[lane / 2 % 2] -= uint32_t(bias) * total[lane];
      block.correction = (halves[0] & 0xffff) | halves[1] << 16;
    }
  }

  template <int kBits>
  void unpack(const Matrix& matrix, const std::byte* group, int first_run, int runs,
              ChunkPrefetcher& __restrict ahead) {
    const auto keep = [&](int g, int v, const GroupFactors& factors, auto step_of) __attribute__((always_inline)) {
      factors_[g][v] = factors;
#pragma GCC unroll 8
      for (int step = 0; step < kSteps; ++step) steps_[g * kSteps + step][v] = step_of(step);
    };
    decode<kBits>(
        matrix, group, first_run, runs,
        [&](const std::byte*, int v) {
          if (!v) ahead.share();
        },
        keep);
  }

  // Gives the same bits as `unpack` and `add_to` would.
  template <int kBits>
  [[gnu::noinline]] static void multiply_lone_row(const Matrix& matrix, const Block* row, const GroupWeights& weights,
                                                  Vec* totals) {
    const GroupedLayout layout(matrix);
    const bool subtracts = matrix.groups.subtracts();
    const auto prefetch = [](const std::byte* run, int v) __attribute__((always_inline)) {
      // A line more than a run's codes covers its scales.
      prefetch_step<kBits * sizeof(Bits) + 32, 3>(run + kLoneLeadBytes, v % 2);
    };
    Vec sums[kGroupVectors] = {};
    const auto add = [&](int g, int v, const GroupFactors& factors, auto step_of) __attribute__((always_inline)) {
      Ints sum = Ints{} + row[g].correction;
#pragma GCC unroll 8
      for (int step = 0; step < kSteps; ++step) sum = add_step(sum, step_of(step), Ints{} + row[g].words[step]);
      sums[v] = with_group(sums[v], sum, row[g], factors, subtracts);
    };
    decode<kBits>(matrix, weights.group, 0, layout.runs, prefetch, add);
    for (int line = 0; line < kLoneLeadBytes; line += 64)
      __builtin_prefetch(weights.next_group + layout.panel_bytes() + line);
    std::copy_n(sums, kGroupVectors, totals);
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
        for_tile<kRows, kVectors>(
            [&](int r, int v) { sums[r][v] = add_step(sums[r][v], loaded[v], Ints{} + rows[r][g].words[step]); });
      }
      const auto finish = [&](auto subtracting) __attribute__((always_inline)) {
        for_tile<kRows, kVectors>([&](int r, int v) {
          Vec& total = totals[r * kGroupVectors + first_vector + v];
          total = with_group(total, sums[r][v], rows[r][g], factors_[g][first_vector + v], subtracting);
        });
      };
      subtracts ? finish(std::true_type{}) : finish(std::false_type{});
      // Keeps the totals in memory, because the sums need all the registers.
      if constexpr (kRows > 2) asm volatile("" : : "r"(totals) : "memory");
    }
  }

 private:
  // What an unpacked weight has been given, so that x86 can take it as unsigned.
  static int bias_of(const Groups& groups) {
    if (kInHalves) return -level_range(groups).first;
    return groups.has_levels ? kWeightBias : groups.center + (groups.bits == 8 ? kWeightBias - 128 : 0);
  }

  [[gnu::always_inline]] static Ints add_step(Ints sums, Ints weights, Ints inputs) {
    if constexpr (kInHalves) return add_quad_products_in_halves(sums, weights, inputs);
    return add_quad_products(sums, weights, inputs);
  }

  [[gnu::always_inline]] static Vec with_group(Vec total, Ints sum, const Block& x, const GroupFactors& factors,
                                               bool subtracts) {
    if constexpr (kInHalves) sum = add_pair_products(Ints{}, sum, Ints{} + 0x10001);
    total = fma(__builtin_convertvector(sum, Vec) * x.scale, factors.scale, total);
    return subtracts ? fma(splat(x.negated_sum), factors.subtracted, total) : total;
  }

  // Calls take(group, vector, factors, step_of), with groups counted from the first run's. `first_run` begins a block.
  template <int kBits, class Prefetch, class Take>
  [[gnu::always_inline]] static void decode(const Matrix& matrix, const std::byte* group, int first_run, int runs,
                                            Prefetch prefetch, Take take) {
    const Groups groups = matrix.groups;
    const GroupedLayout layout(matrix);
    const ptrdiff_t panel_bytes = layout.panel_bytes();
    const auto through = [&](auto as_bytes) __attribute__((always_inline)) {
      const std::byte* at = group + layout.block_of(first_run);
      for (int run = 0; run < runs;) {
        GroupFactors block[kGroupVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kGroupVectors; ++v)
          block[v] = GroupFactors::of_block(groups, layout, at + v / 2 * panel_bytes, v % 2);
        at += layout.runs_at;
        for (const int end = std::min(runs, run + layout.block_runs); run < end; ++run, at += layout.run_bytes) {
#pragma GCC unroll 4
          for (int v = 0; v < kGroupVectors; ++v) {
            const std::byte* own = at + v / 2 * panel_bytes;
            prefetch(own, v);
            Bits words[kBits];
            for (int word = 0; word < kBits; ++word)
              words[word] = load<Bits>(own + layout.words_at + (2 * word + v % 2) * sizeof(Bits));
#pragma GCC unroll 2
            for (int g = 0; g < kRunGroups; ++g)
              take(run * kRunGroups + g, v, block[v].of_group(groups, layout, own, g, v % 2),
                   [&](int step) __attribute__((always_inline)) {
                     return (Ints)as_bytes(CodeWords<kBits>::unpack(words, g * kSteps + step));
                   });
          }
        }
      }
    };
    if (kBits == 4 && groups.has_levels)
      return through(
          [table = byte_table(groups.levels, bias_of(groups))](Bits codes) { return look_up_bytes(table, codes); });
    through([](Bits codes) { return kBits == 8 && !kWeightBias ? codes ^ 0x80808080 : codes; });
  }

  Ints steps_[kRuns * kRunSteps][kGroupVectors];
  GroupFactors factors_[kRuns * kRunGroups][kGroupVectors];
};

// FP8 spans more than 16-bit integers do, so it is multiplied in fp32.
struct FloatChunk {
  static constexpr int kRuns = 2;
  using Input = float;

  template <int>
  void unpack(const Matrix& matrix, const std::byte* group, int first_run, int runs,
              ChunkPrefetcher& __restrict ahead) {
    const GroupedLayout layout(matrix);
    for (int run = 0; run < runs; ++run) {
      ahead.share();
      for (int v = 0; v < kGroupVectors; ++v) {
        const std::byte *panel = group + v / 2 * layout.panel_bytes(),
                        *start = panel + layout.start_of(first_run + run);
        const Vec scale =
            GroupFactors::of_block(matrix.groups, layout, panel + layout.block_of(first_run + run), v % 2).scale;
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
    if constexpr (!std::is_same_v<Chunk, FloatChunk>) {
      if (task.uses.size() == 1) {
        Vec totals[kGroupVectors];
        with_bits(op.matrix.groups.bits, [&](auto bits) {
          Chunk::template multiply_lone_row<bits>(op.matrix, task.uses[0].x, task.weights, totals);
        });
        return write_tile<1>(op, task.bias, totals, &task.uses[0], task.column, kGroupVectors);
      }
    }
    const int rows = task.uses.size(), tiles = ceil_div(rows, kTileRows), vectors = tile_vectors(ceil_div(rows, tiles));
    ChunkPrefetcher ahead(task.weights, layout.panel_bytes(), std::max(kLeadBytes, Chunk::kRuns * layout.run_bytes),
                          layout.runs * (1 + tiles * kGroupVectors / vectors));
    thread_local std::vector<Vec> all_totals;
    all_totals.assign(rows * kGroupVectors, Vec{});
    Vec* const totals = all_totals.data();
    Chunk chunk;
    for (int first_run = 0; first_run < layout.runs; first_run += Chunk::kRuns) {
      const int runs = std::min(Chunk::kRuns, layout.runs - first_run);
      with_bits(op.matrix.groups.bits,
                [&](auto bits) { chunk.template unpack<bits>(op.matrix, task.weights.group, first_run, runs, ahead); });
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
