// Keys and values in their pages. page_formats.h says what a cell holds.
//
// In a page, each KV head has its tokens' scales, its keys as [cell][page_tokens] and its values as
// [page_tokens][cell]. A latent layer has only the scales and [page_tokens][cell]: the latent and then the rope. That
// is the key, and its start is the value. `_token_bytes` in backends/paging.py has the same sizes. Loads may run up to
// four vectors past a row, into stale bytes or the pool's padding. Those lanes are never used.
#pragma once

#include <vector>

#include "../ops.h"
#include "tile.h"

namespace baton::BATON_ISA {

constexpr int kSplitTokens = 256;

struct Range {
  int begin, end;
  bool empty() const { return begin >= end; }
  Range operator&(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  Range operator-(int origin) const { return {begin - origin, end - origin}; }
};

// Either kind of attention, as the kernels see it. A key is a value wide, and in a latent layer its rope's more.
struct Attending {
  // In a latent layer, `k` is only the key's rope.
  Rows q, q_rope, k, v, out;
  LayerState state;
  const float* sinks;
  int value_dim, key_dim, kv_heads, page_tokens, window_tokens;
  PageType page_type;
  float scale, scale_growth;
  int growth_tokens;

  bool latent() const { return q_rope.data; }
  int group() const { return q.width / value_dim / kv_heads; }
};

// Of one token's key and value, in bf16.
struct Scales {
  uint16_t key, value;
};

// One KV head of one sequence.
template <class Format>
class HeadPages {
 public:
  using Cell = typename Format::Cell;

  HeadPages(const Attending& op, const Batch& batch, const Span& span, int head)
      : token_cells(ceil_div(op.key_dim, Format::kCellValues)),
        page_cells((op.latent() ? 1 : 2) * token_cells * op.page_tokens),
        scale_cells(Format::kScaled * op.page_tokens * sizeof(Scales) / sizeof(Cell)),
        state_(op.state),
        table_(batch.pages + span.page_table[op.window_tokens != 0]),
        keys_from_(ptrdiff_t{head} * (scale_cells + page_cells) + scale_cells),
        values_from_(op.latent() ? 0 : page_cells / 2) {}

  Cell* keys(int page) const { return state_.at<Cell>(table_[page]) + keys_from_; }
  Cell* values(int page) const { return keys(page) + values_from_; }
  std::byte* scales(int page, int offset) const {
    return reinterpret_cast<std::byte*>(keys(page) - scale_cells) + offset * sizeof(Scales);
  }

  // Of one key or value, of a page's keys and values, and of its scales.
  int token_cells, page_cells, scale_cells;

 private:
  LayerState state_;
  const int32_t* table_;
  ptrdiff_t keys_from_, values_from_;
};

template <class Format>
void write_token(const Attending& op, const HeadPages<Format>& pages, int position, const float* key,
                 const float* value) {
  using Cell = typename Format::Cell;
  thread_local std::vector<Vec> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), ceil_div(op.key_dim, kLanes)));
  float* const floats = reinterpret_cast<float*>(scratch.data());
  const auto encode = [&](const float* from) {
    float* rope = std::copy_n(from, op.value_dim, floats);
    std::copy_n(key, op.key_dim - op.value_dim, rope);
    Format::rotate(floats, op.value_dim);
    return Format::encode(floats, op.key_dim);
  };
  const int page = position / op.page_tokens, offset = position % op.page_tokens;
  Scales scales;
  scales.key = scales.value = encode(value);
  std::memcpy(pages.values(page) + offset * pages.token_cells, floats, pages.token_cells * sizeof(Cell));
  if (!op.latent()) {
    scales.key = encode(key);
    Cell* keys = pages.keys(page) + offset;
    for (ptrdiff_t cell = 0, cells = pages.token_cells, stride = op.page_tokens; cell < cells; ++cell)
      keys[cell * stride] = load<Cell>(reinterpret_cast<Cell*>(floats) + cell);
  }
  if (Format::kScaled) std::memcpy(pages.scales(page, offset), &scales, sizeof scales);
}

// Latent keys are turned into [cell][kTurnedTokens] for the time of one split.
constexpr int kTurnedTokens = 16;

// Writes to[cell * kTurnedTokens + i] = tokens[i][cell], for as many tokens as 128 bits hold cells. `count` is rounded
// up to as many.
template <class Cell, int... kLane>
void turn(const Cell* const* tokens, int count, Cell* to, std::integer_sequence<int, kLane...>) {
  constexpr int kSide = sizeof...(kLane), kHalf = kSide / 2;
  typedef Cell Row __attribute__((vector_size(16)));
  for (int cell = 0; cell < count; cell += kSide) {
    Row rows[kSide], zipped[kSide];
    for (int i = 0; i < kSide; ++i) std::memcpy(rows + i, tokens[i] + cell, sizeof(Row));
    // So many perfect shuffles are a transposition.
#pragma GCC unroll 3
    for (int done = 1; done < kSide; done *= 2) {
      for (int i = 0; i < kHalf; ++i) {
        const Row a = rows[i], b = rows[i + kHalf];
        zipped[2 * i] = Row{(kLane % 2 ? b : a)[kLane / 2]...};
        zipped[2 * i + 1] = Row{(kLane % 2 ? b : a)[kHalf + kLane / 2]...};
      }
      for (int i = 0; i < kSide; ++i) rows[i] = zipped[i];
    }
    for (int i = 0; i < kSide; ++i) std::memcpy(to + (cell + i) * kTurnedTokens, rows + i, sizeof(Row));
  }
}

// Where some positions of one split lie, looked up once for all the rows that read them. A column is a position,
// counted from the split's first.
template <class Format>
class SplitPages {
 public:
  using Cell = typename Format::Cell;

  // The keys of neighbouring positions, which fill a vector at most.
  struct Run {
    const Cell* keys;
    int column;
  };

  SplitPages(const Attending& op, const HeadPages<Format>& pages, Range read) {
    const Range columns = read - read.begin / kSplitTokens * kSplitTokens;
    for (int column = columns.begin, page = read.begin / op.page_tokens; column < columns.end; ++page) {
      const int offset = read.begin + column - columns.begin - page * op.page_tokens;
      const int count = std::min(op.page_tokens - offset, columns.end - column);
      const Cell* first_values = pages.values(page) + offset * pages.token_cells;
      for (ptrdiff_t i = 0, cells = pages.token_cells; i < count; ++i) values[column + i] = first_values + i * cells;
      for (int first = 0; first < count; first += kLanes) {
        if (!op.latent()) runs_[run_count_++] = {pages.keys(page) + offset + first, column + first};
        if (!Format::kScaled) continue;
        const Bits both = load<Bits>(pages.scales(page, offset + first));
        store(key_scales + column + first, (Vec)(both << 16));
        store(value_scales + column + first, (Vec)(both & 0xffff0000));
      }
      column += count;
    }
    // Work goes by whole pairs and vectors. The columns beside these get no weight, but they are read.
    values[columns.begin / 2 * 2] = values[columns.begin];
    std::fill_n(values + columns.end, kTurnedTokens, values[columns.begin]);
    if (Format::kScaled) {
      std::fill_n(value_scales, columns.begin, 0.f);
      std::fill(value_scales + columns.end, value_scales + kSplitTokens, 0.f);
    }
    if (op.latent()) turn_keys(columns, pages.token_cells);
  }

  std::span<const Run> runs_before(int column) const {
    size_t count = run_count_;
    while (count > 0 && runs_[count - 1].column >= column) --count;
    return {runs_, count};
  }

  // By column.
  const Cell* values[kSplitTokens + kTurnedTokens];
  alignas(64) float key_scales[kSplitTokens + 16], value_scales[kSplitTokens + 16];

 private:
  void turn_keys(Range columns, int token_cells) {
    constexpr int kSide = 16 / sizeof(Cell);
    thread_local std::vector<Vec> turned;
    const ptrdiff_t cells = round_up(token_cells, kSide), count = columns.end - columns.begin;
    turned.resize(cells * kSplitTokens * sizeof(Cell) / sizeof(Vec));
    const auto place = [&, first = reinterpret_cast<Cell*>(turned.data())](int token) {
      return first + token / kTurnedTokens * kTurnedTokens * cells + token % kTurnedTokens;
    };
    for (int token = 0; token < count; token += kSide)
      turn(values + columns.begin + token, token_cells, place(token), std::make_integer_sequence<int, kSide>{});
    for (int token = 0; token < count; token += kLanes) runs_[run_count_++] = {place(token), columns.begin + token};
  }

  Run runs_[kSplitTokens];
  size_t run_count_ = 0;
};

// Prefetches the pages that a thread will read next, at the pace at which it reads the present ones.
//
// It takes each page's keys and values together and in order: in halves, memory delivers a third less.
template <class Format>
class PagePrefetcher {
 public:
  PagePrefetcher(const Attending& op, const HeadPages<Format>& pages, Range positions)
      : pages_(pages), page_(positions.begin / op.page_tokens), last_page_((positions.end - 1) / op.page_tokens) {
    begin_page();
  }

  // For steps that read kCells each.
  template <int kCells>
  [[gnu::always_inline]] void step(int index) {
    prefetch_step<kCells * sizeof *next_, 2>(next_, index);
    if (index < kRoundSteps - 1 || (next_ += kRoundSteps * kCells) < page_end_) return;
    page_ = std::min(page_ + 1, last_page_);
    begin_page();
  }

 private:
  void begin_page() {
    next_ = pages_.keys(page_), page_end_ = next_ + pages_.page_cells;
    if (Format::kScaled) __builtin_prefetch(next_ - pages_.scale_cells, 0, 2);
  }

  HeadPages<Format> pages_;
  int page_, last_page_;
  const typename Format::Cell *next_, *page_end_;
};

}  // namespace baton::BATON_ISA
