// How a span goes through recurrent state.
#pragma once

#include <cmath>
#include <vector>

#include "../ops.h"
#include "portable.h"
#include "simd.h"

namespace baton::BATON_ISA {

// A head's state is cut into blocks of up to this many channels, each [state row][channel], one after another. Slots
// move between workers, so it must not follow the vector width. See _SLOT_LAYOUT in backends/state.py.
constexpr int kStateBlockWidth = 64;

// A task takes a narrow strip of each row, and the hardware does not prefetch from one row to the next.
constexpr int kLeadRows = 4;
inline void prefetch_ahead(const Rows& rows, int row, int column, int width) {
  for (int i = 0; i < width; i += 16) __builtin_prefetch(rows[row + kLeadRows] + column + i);
}

inline float softplus(float x) { return x > 20 ? x : portable::log1p(portable::exp(x)); }

// Returns floats [offset, offset + count) of the span's target slot, holding the state that the span starts from.
inline float* begin_state(const LayerState& state, const Span& span, ptrdiff_t offset, int count) {
  float* target = state.at<float>(span.target_slot) + offset;
  if (span.source_slot < 0) {
    std::fill_n(target, count, 0.f);
  } else if (span.source_slot != span.target_slot) {
    std::copy_n(state.at<float>(span.source_slot) + offset, count, target);
  }
  return target;
}

// Calls advance(floats, first_row, end_row) on that part of the slot, and for the span's drafts on a copy of it.
template <class Advance>
inline void advance_state(const LayerState& state, const Span& span, ptrdiff_t offset, int count, Advance advance) {
  float* target = begin_state(state, span, offset, count);
  const int end_row = span.first_row + span.length;
  advance(target, span.first_row, end_row - span.drafts);
  if (!span.drafts) return;
  thread_local std::vector<float> copy;
  copy.assign(target, target + count);
  advance(copy.data(), end_row - span.drafts, end_row);
}

}  // namespace baton::BATON_ISA
