// The layout of quantized weights, whatever format they were stored in. `Groups` in backends/encoding.py gives their
// values.
//
// A panel is a run of blocks. A block has its scales and offsets, and then its runs of 32 inputs. A run has its
// multipliers and zeros, and then a word of codes for each bit of a code. Each of these is one value for each output.
#pragma once

#include <bit>

#include "packing.h"

namespace baton::BATON_ISA {

constexpr int kRunInputs = 32, kRunSteps = kRunInputs / 4;

// A step is four inputs, with a byte each. Under eight bits, two steps share a word for their low four bits, and the
// other bits of several steps share the words after those.
template <int kBits>
struct CodeWords {
  static constexpr int kHighBits = kBits - 4;

  static void pack(const uint32_t (&steps)[kRunSteps], uint32_t (&words)[kBits]) {
    if constexpr (kBits == 8) return static_cast<void>(std::copy_n(steps, kRunSteps, words));
    std::fill_n(words, kBits, 0);
    for (int step = 0; step < kRunSteps; ++step) {
      words[step / 2] |= (steps[step] & 0x0f0f0f0f) << step % 2 * 4;
      if constexpr (kHighBits > 0 && kBits < 8)
        words[4 + step * kHighBits / 8] |= (steps[step] >> 4 & kHighMask) << step * kHighBits % 8;
    }
  }

  // For one output or a vector of them.
  template <class Word>
  [[gnu::always_inline]] static Word unpack(const Word (&words)[kBits], int step) {
    if constexpr (kBits == 8) return words[step];
    Word codes = words[step / 2] >> step % 2 * 4 & 0x0f0f0f0f;
    if constexpr (kHighBits > 0 && kBits < 8) {
      const int place = step * kHighBits % 8;
      const Word high = words[4 + step * kHighBits / 8];
      codes |= (place < 4 ? high << (4 - place) : high >> (place - 4)) & kHighMask << 4;
    }
    return codes;
  }

 private:
  static constexpr uint32_t kHighMask = ((1 << kHighBits) - 1) * 0x01010101;
};

template <class Work>
inline void with_bits(int bits, Work work) {
  if (bits == 4) return work(std::integral_constant<int, 4>{});
  if (bits == 5) return work(std::integral_constant<int, 5>{});
  if (bits == 6) return work(std::integral_constant<int, 6>{});
  work(std::integral_constant<int, 8>{});
}

// The FP8 number in each lane's top byte. Its subnormals are not made as fp32's, which would be flushed to zero.
inline Vec from_e4m3(Bits top) {
  const Vec as_normal = (Vec)((top >> 4 & 0x07f00000) + (120 << 23));
  return (Vec)((Bits)min(as_normal, as_normal + as_normal - 0x1p-6f) | (top & 0x80000000));
}

// Where things lie in a panel, in bytes.
struct GroupedLayout {
  int scale_bytes, run_groups, block_runs, runs;
  int offsets_at, runs_at, zeros_at, words_at, run_bytes, block_bytes;

  explicit GroupedLayout(const Matrix& matrix) {
    const Groups& groups = matrix.groups;
    scale_bytes = groups.scale_type == WeightType::float32 ? 4 : 2, run_groups = kRunInputs / groups.group_inputs;
    block_runs = groups.block_inputs / kRunInputs, runs = ceil_div(matrix.inputs, kRunInputs);
    offsets_at = groups.offsets * scale_bytes * kPanelWidth, runs_at = offsets_at + scale_bytes * kPanelWidth;
    zeros_at = groups.multipliers * run_groups * kPanelWidth,
    words_at = zeros_at + groups.zeros * run_groups * kPanelWidth;
    run_bytes = words_at + groups.bits * 4 * kPanelWidth, block_bytes = runs_at + block_runs * run_bytes;
  }

  ptrdiff_t panel_bytes() const {
    return ptrdiff_t{ceil_div(runs, block_runs)} * runs_at + ptrdiff_t{runs} * run_bytes;
  }
  // `block_runs` is a power of two.
  ptrdiff_t block_of(int run) const { return ptrdiff_t{run >> std::countr_zero(unsigned(block_runs))} * block_bytes; }
  ptrdiff_t start_of(int run) const { return block_of(run) + runs_at + (run & (block_runs - 1)) * run_bytes; }
};

// For a vector of outputs, a group's weights are scale * level(code) - subtracted.
struct GroupFactors {
  Vec scale, subtracted;

  // Before the multipliers and zeros.
  [[gnu::always_inline]] static GroupFactors of_block(const Groups& groups, const GroupedLayout& layout,
                                                      const std::byte* block, int vector) {
    const auto floats = [&](const std::byte* from) __attribute__((always_inline)) {
      from += vector * kLanes * layout.scale_bytes;
      if (groups.scale_type == WeightType::float16) return widen(load<Halves>(from));
      return groups.scale_type == WeightType::float32 ? load(from) : widen_bfloat16(load<Halves>(from));
    };
    const Vec scale = floats(block);
    return {scale, groups.offsets ? floats(block + layout.offsets_at) : groups.zeros ? scale : Vec{}};
  }

  [[gnu::always_inline]] GroupFactors of_group(const Groups& groups, const GroupedLayout& layout, const std::byte* run,
                                               int group, int vector) const {
    const std::byte* own = run + group * kPanelWidth + vector * kLanes;
    GroupFactors factors = *this;
    if (groups.multipliers) factors.scale *= __builtin_convertvector(widen_bytes<true>(own), Vec);
    if (groups.zeros) factors.subtracted *= __builtin_convertvector(widen_bytes<false>(own + layout.zeros_at), Vec);
    return factors;
  }
};

struct Grouped {
  static ptrdiff_t panel_bytes(const Matrix& matrix) { return GroupedLayout(matrix).panel_bytes(); }

  // `source` is a record of backends/grouped.py.
  static void write_output(const Matrix& matrix, std::byte* panel, int vector, int lane, const std::byte* source) {
    const Groups& groups = matrix.groups;
    const GroupedLayout layout(matrix);
    const int output = vector * kLanes + lane, inputs = matrix.inputs;
    with_bits(groups.bits, [&](auto bits) {
      for (int run = 0; run < layout.runs; ++run) {
        uint32_t steps[kRunSteps] = {}, words[bits];
        if (const int left = inputs - run * kRunInputs; left >= kRunInputs)
          std::memcpy(steps, source + run * kRunInputs, kRunInputs);
        else
          std::memcpy(steps, source + run * kRunInputs, left);
        CodeWords<bits>::pack(steps, words);
        std::byte* to = panel + layout.start_of(run) + layout.words_at + 4 * output;
        for (int word = 0; word < bits; ++word) std::memcpy(to + word * 4 * kPanelWidth, words + word, 4);
      }
    });
    source += inputs;
    for (int field = 0; field < 1 + groups.offsets; ++field) {
      for (int run = 0; run < layout.runs; run += layout.block_runs, source += layout.scale_bytes) {
        std::byte* to = panel + layout.block_of(run) + field * layout.offsets_at + output * layout.scale_bytes;
        layout.scale_bytes == 2 ? std::memcpy(to, source, 2) : std::memcpy(to, source, 4);
      }
    }
    for (int field = 0; field < groups.multipliers + groups.zeros; ++field) {
      for (int first = 0; first < inputs; first += groups.group_inputs)
        panel[layout.start_of(first / kRunInputs) + field * layout.zeros_at + (first % kRunInputs > 0) * kPanelWidth +
              output] = *source++;
    }
  }

  template <class Take>
  static void read_output(const Matrix& matrix, const std::byte* panel, int vector, int lane, Take take) {
    const Groups& groups = matrix.groups;
    const GroupedLayout layout(matrix);
    with_bits(groups.bits, [&](auto bits) {
      for (int first = 0; first < matrix.inputs; first += groups.group_inputs) {
        const std::byte* run = panel + layout.start_of(first / kRunInputs);
        const auto factors = GroupFactors::of_block(groups, layout, panel + layout.block_of(first / kRunInputs), vector)
                                 .of_group(groups, layout, run, first % kRunInputs > 0, vector);
        uint32_t words[bits];
        for (int word = 0; word < bits; ++word)
          words[word] = load<uint32_t>(run + layout.words_at + 4 * (word * kPanelWidth + vector * kLanes + lane));
        for (int k = first; k < std::min(first + groups.group_inputs, matrix.inputs); ++k) {
          const int code = CodeWords<bits>::unpack(words, k % kRunInputs / 4) >> k % 4 * 8 & 0xff;
          const float level = groups.e4m3         ? from_e4m3(Bits{} + (uint32_t(code) << 24))[0]
                              : groups.has_levels ? groups.levels[code]
                                                  : code - groups.center;
          take(k, factors.scale[lane] * level - factors.subtracted[lane]);
        }
      }
    });
  }
};

}  // namespace baton::BATON_ISA
