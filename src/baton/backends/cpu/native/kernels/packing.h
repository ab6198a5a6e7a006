// The layout of weights.
//
// A panel holds two vectors of outputs, input after input, so a product reads it front to back. Two panels make a
// group, the unit of work and of padding.
#pragma once

#include "../ops.h"
#include "simd.h"

namespace baton::BATON_ISA {

constexpr int kPanelWidth = 2 * kLanes, kGroupPanels = 2;

struct Float32 {
  using Element = float;
  static constexpr int place(int vector, int lane) { return vector * kLanes + lane; }
  static void load_pair(const Element* from, Vec* pair) { pair[0] = load(from), pair[1] = load(from + kLanes); }
};

struct Float16 {
  using Element = uint16_t;
  static constexpr int place(int vector, int lane) { return vector * kLanes + lane; }
  static void load_pair(const Element* from, Vec* pair) {
    pair[0] = widen(load<Halves>(from)), pair[1] = widen(load<Halves>(from + kLanes));
  }
};

// The two vectors share each 32-bit word, so that widening is one shift and one mask.
struct BFloat16 {
  using Element = uint16_t;
  static constexpr int place(int vector, int lane) { return lane * 2 + vector; }
  static void load_pair(const Element* from, Vec* pair) {
    const Bits words = load<Bits>(from);
    pair[0] = (Vec)(words << 16), pair[1] = (Vec)(words & 0xffff0000);
  }
};

template <class Work>
inline auto with_format(WeightType type, Work work) {
  if (type == WeightType::bfloat16) return work(BFloat16{});
  if (type == WeightType::float16) return work(Float16{});
  return work(Float32{});
}

inline int panel_outputs(const Matrix& matrix) { return matrix.gated ? kLanes : kPanelWidth; }
inline int group_count(const Matrix& matrix) { return ceil_div(matrix.outputs, kGroupPanels * panel_outputs(matrix)); }

template <class Format>
inline auto* panel_data(const Matrix& matrix, int panel) {
  return reinterpret_cast<typename Format::Element*>(matrix.data) + ptrdiff_t{panel} * matrix.inputs * kPanelWidth;
}

inline size_t packed_bytes(const Matrix& matrix) {
  const size_t element_bytes = matrix.type == WeightType::float32 ? 4 : 2;
  return element_bytes * group_count(matrix) * kGroupPanels * kPanelWidth * matrix.inputs;
}

// `rows` is [outputs][inputs], and for a gated matrix the gate's rows and then the up rows. Padding is left as it
// is, which in fresh memory is zero.
inline void pack(const Matrix& matrix, const std::byte* rows, ThreadPool& pool) {
  with_format(matrix.type, [&]<class Format>(Format) {
    const auto* source = reinterpret_cast<const typename Format::Element*>(rows);
    const ptrdiff_t inputs = matrix.inputs;
    pool.for_each(group_count(matrix) * kGroupPanels, [&](int panel) {
      for (int vector = 0; vector < 2; ++vector) {
        for (int lane = 0; lane < kLanes; ++lane) {
          const int output = panel * panel_outputs(matrix) + lane + (matrix.gated ? 0 : vector * kLanes);
          if (output >= matrix.outputs) break;
          const auto* from = source + (output + (matrix.gated ? vector * matrix.outputs : 0)) * inputs;
          auto* to = panel_data<Format>(matrix, panel) + Format::place(vector, lane);
          for (ptrdiff_t k = 0; k < inputs; ++k) to[k * kPanelWidth] = from[k];
        }
      }
    });
  });
}

}  // namespace baton::BATON_ISA
