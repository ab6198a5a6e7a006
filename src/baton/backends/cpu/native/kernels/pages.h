// Keys and values in their pages, as fp16.
//
// In a page, each KV head has its keys as [head_dim][page_tokens] and then its values as [page_tokens][head_dim].
// Loads may run up to four vectors past a row, into stale bytes or the pool's padding. Those lanes are never used.
#pragma once

#include "../ops.h"
#include "tile.h"

namespace baton::BATON_ISA {

constexpr int kSplitTokens = 256;
constexpr float kLargestHalf = 65504;

struct Range {
  int begin, end;
  bool empty() const { return begin >= end; }
  Range operator&(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  Range operator-(int origin) const { return {begin - origin, end - origin}; }
};

// One KV head of one sequence.
class HeadPages {
 public:
  HeadPages(const Attention& op, const Batch& batch, const Span& span, int head)
      : state_(op.state),
        table_(batch.pages + span.page_table[op.window_tokens != 0]),
        half_elements_(op.head_dim * op.page_tokens),
        head_(head) {}

  uint16_t* keys(int page) const { return state_.at<uint16_t>(table_[page]) + 2 * head_ * half_elements_; }
  uint16_t* values(int page) const { return keys(page) + half_elements_; }

 private:
  LayerState state_;
  const int32_t* table_;
  ptrdiff_t half_elements_;
  int head_;
};

inline void write_token(const Attention& op, const HeadPages& pages, int position, const float* key,
                        const float* value) {
  // Saturated, because an infinity would turn the zero weight of a masked position into NaN.
  const auto halves = [](Vec x) { return narrow(min(splat(kLargestHalf), max(splat(-kLargestHalf), x))); };
  const int page = position / op.page_tokens, offset = position % op.page_tokens;
  uint16_t *keys = pages.keys(page) + offset, *values = pages.values(page) + offset * op.head_dim;
  for (int d = 0; d < op.head_dim; d += kLanes) {
    const int count = std::min(kLanes, op.head_dim - d);
    const Halves k = halves(load_some(key + d, count)), v = halves(load_some(value + d, count));
    for (int lane = 0; lane < count; ++lane) keys[(d + lane) * op.page_tokens] = k[lane], values[d + lane] = v[lane];
  }
}

// Neighbouring positions' keys or values. `column` is the first position, counted from the split's.
struct Run {
  const uint16_t* data;
  int column, count;
};

// Where some positions of one split lie, looked up once for all the rows that read them. A run of keys fills a vector
// at most, and a run of values a page.
class SplitRuns {
 public:
  SplitRuns(const Attention& op, const HeadPages& pages, Range read) {
    for (int position = read.begin, page = position / op.page_tokens; position < read.end; ++page) {
      const int offset = position - page * op.page_tokens, column = position % kSplitTokens;
      const int count = std::min(op.page_tokens - offset, read.end - position);
      values_[value_count_++] = {pages.values(page) + offset * op.head_dim, column, count};
      for (int first = 0; first < count; first += kLanes)
        keys_[key_count_++] = {pages.keys(page) + offset + first, column + first, std::min(kLanes, count - first)};
      position += count;
    }
  }

  std::span<const Run> keys_before(int column) const { return before(keys_, key_count_, column); }
  std::span<const Run> values_before(int column) const { return before(values_, value_count_, column); }

 private:
  static std::span<const Run> before(const Run* runs, size_t count, int column) {
    while (count > 0 && runs[count - 1].column >= column) --count;
    return {runs, count};
  }

  Run keys_[kSplitTokens], values_[kSplitTokens];
  size_t key_count_ = 0, value_count_ = 0;
};

// Prefetches the pages that a thread will read next, at the pace at which it reads the present ones.
//
// It takes each page's keys and values together and in order: in halves, memory delivers a third less.
class PagePrefetcher {
 public:
  PagePrefetcher(const Attention& op, const HeadPages& pages, Range positions)
      : pages_(pages),
        page_(positions.begin / op.page_tokens),
        last_page_((positions.end - 1) / op.page_tokens),
        page_elements_(2 * op.head_dim * op.page_tokens) {
    begin_page();
  }

  // For steps that read kElements each.
  template <int kElements>
  [[gnu::always_inline]] void step(int index) {
    prefetch_step<kElements * sizeof *next_, 2>(next_, index);
    if (index < kRoundSteps - 1 || (next_ += kRoundSteps * kElements) < page_end_) return;
    page_ = std::min(page_ + 1, last_page_);
    begin_page();
  }

 private:
  void begin_page() { next_ = pages_.keys(page_), page_end_ = next_ + page_elements_; }

  HeadPages pages_;
  int page_, last_page_, page_elements_;
  const uint16_t *next_, *page_end_;
};

}  // namespace baton::BATON_ISA
