// The layout of weights.
//
// A panel holds two vectors of outputs, input after input, so a product reads it front to back. Two panels make a
// group, the unit of work and of padding.
#pragma once

#include "../ops.h"
#include "tile.h"

namespace baton::BATON_ISA {

constexpr int kPanelWidth = 2 * kLanes, kGroupPanels = 2;

// What the floating-point formats share. Each says where a lane is stored, and how to widen one input's weights.
template <class Format, class Stored>
struct FloatFormat {
  using Element = Stored;

  static ptrdiff_t panel_bytes(const Matrix& matrix) { return sizeof(Element) * kPanelWidth * matrix.inputs; }

  static void write_output(const Matrix& matrix, std::byte* panel, int vector, int lane, const std::byte* source) {
    const auto* from = reinterpret_cast<const Element*>(source);
    auto* to = reinterpret_cast<Element*>(panel) + Format::place(vector, lane);
    for (ptrdiff_t k = 0; k < matrix.inputs; ++k) to[k * kPanelWidth] = from[k];
  }

  // Calls take(input, weight) over one output's weights.
  template <class Take>
  static void read_output(const Matrix& matrix, const std::byte* panel, int vector, int lane, Take take) {
    for (int k = 0; k < matrix.inputs; ++k) {
      Vec pair[2];
      Format::load_pair(reinterpret_cast<const Element*>(panel) + k * kPanelWidth, pair);
      take(k, pair[vector][lane]);
    }
  }
};

struct Float32 : FloatFormat<Float32, float> {
  static constexpr int place(int vector, int lane) { return vector * kLanes + lane; }
  static void load_pair(const Element* from, Vec* pair) { pair[0] = load(from), pair[1] = load(from + kLanes); }
};

struct Float16 : FloatFormat<Float16, uint16_t> {
  static constexpr int place(int vector, int lane) { return vector * kLanes + lane; }
  static void load_pair(const Element* from, Vec* pair) {
    pair[0] = widen(load<Halves>(from)), pair[1] = widen(load<Halves>(from + kLanes));
  }
};

// The two vectors share each 32-bit word, so that widening is one shift and one mask.
struct BFloat16 : FloatFormat<BFloat16, uint16_t> {
  static constexpr int place(int vector, int lane) { return lane * 2 + vector; }
  static void load_pair(const Element* from, Vec* pair) {
    const Bits words = load<Bits>(from);
    pair[0] = (Vec)(words << 16), pair[1] = (Vec)(words & 0xffff0000);
  }
};

inline int panel_outputs(const Matrix& matrix) { return matrix.gated ? kLanes : kPanelWidth; }
inline int group_count(const Matrix& matrix) { return ceil_div(matrix.outputs, kGroupPanels * panel_outputs(matrix)); }

// Runs ahead of a product along two panels, since memory delivers two streams faster than one.
struct Prefetcher {
  const std::byte* next;
  ptrdiff_t panel_bytes, bytes_per_round;

  // For steps that read kBytes of each of kPanels. That pace is for one pass; with several, rounds overlap.
  template <int kBytes, int kPanels>
  [[gnu::always_inline]] void step(int index) {
    prefetch_step<kBytes * kPanels / 2, kPanels == 1 ? 2 : 3>(next, index);
    prefetch_step<kBytes * kPanels / 2, kPanels == 1 ? 2 : 3>(next + panel_bytes, index);
    if (index == kRoundSteps - 1) next += bytes_per_round;
  }
};

}  // namespace baton::BATON_ISA
