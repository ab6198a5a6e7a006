// Keys and values in their pages, as fp16.
//
// In a page, each KV head has its keys as [head_dim][page_tokens] and then its values as [page_tokens][head_dim].
// A latent layer has only [page_tokens][latent, rope], which is the key, and whose start is the value.
// Loads may run up to four vectors past a row, into stale bytes or the pool's padding. Those lanes are never used.
#pragma once

#include <vector>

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

// Either kind of attention, as the kernels see it. A key is a value wide, and in a latent layer its rope's more.
struct Attending {
  // In a latent layer, `k` is only the key's rope.
  Rows q, q_rope, k, v, out;
  LayerState state;
  const float* sinks;
  int value_dim, key_dim, kv_heads, page_tokens, window_tokens;
  float scale, scale_growth;
  int growth_tokens;

  bool latent() const { return q_rope.data; }
  int group() const { return q.width / value_dim / kv_heads; }
  // Of one KV head in one page.
  int head_elements() const { return (latent() ? key_dim : 2 * key_dim) * page_tokens; }
};

// One KV head of one sequence. One token's values are `key_dim` from the next's.
class HeadPages {
 public:
  HeadPages(const Attending& op, const Batch& batch, const Span& span, int head)
      : state_(op.state),
        table_(batch.pages + span.page_table[op.window_tokens != 0]),
        keys_from_(ptrdiff_t{head} * op.head_elements()),
        values_from_(op.latent() ? 0 : op.head_elements() / 2) {}

  uint16_t* keys(int page) const { return state_.at<uint16_t>(table_[page]) + keys_from_; }
  uint16_t* values(int page) const { return keys(page) + values_from_; }

 private:
  LayerState state_;
  const int32_t* table_;
  ptrdiff_t keys_from_, values_from_;
};

inline void write_halves(const float* from, int count, uint16_t* to, ptrdiff_t stride) {
  for (int d = 0; d < count; d += kLanes) {
    // Saturated, because an infinity would turn the zero weight of a masked position into NaN.
    const Halves some = narrow(min(splat(kLargestHalf), max(splat(-kLargestHalf), load_some(from + d, count - d))));
    for (int lane = 0; lane < std::min(kLanes, count - d); ++lane) to[(d + lane) * stride] = some[lane];
  }
}

inline void write_token(const Attending& op, const HeadPages& pages, int position, const float* key,
                        const float* value) {
  const int page = position / op.page_tokens, offset = position % op.page_tokens;
  uint16_t* values = pages.values(page) + offset * op.key_dim;
  write_halves(value, op.value_dim, values, 1);
  if (op.latent()) return write_halves(key, op.k.width, values + op.value_dim, 1);
  write_halves(key, op.key_dim, pages.keys(page) + offset, op.page_tokens);
}

// Latent keys are turned into [key_dim][kTurnedTokens] for the time of one split.
constexpr int kTurnedTokens = 16;

// Writes to[d * kTurnedTokens + i] = tokens[i][d], for eight tokens and `count` rounded up to eight.
inline void turn_eight(const uint16_t* const* tokens, int count, uint16_t* to) {
  using Eight = uint16_t __attribute__((vector_size(16)));
  for (int d = 0; d < count; d += 8) {
    Eight rows[8], zipped[8];
    for (int i = 0; i < 8; ++i) rows[i] = load<Eight>(tokens[i] + d);
    // Three perfect shuffles are a transposition.
#pragma GCC unroll 3
    for (int round = 0; round < 3; ++round) {
      for (int i = 0; i < 4; ++i) {
        const Eight a = rows[i], b = rows[i + 4];
        zipped[2 * i] = Eight{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
        zipped[2 * i + 1] = Eight{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
      }
      for (int i = 0; i < 8; ++i) rows[i] = zipped[i];
    }
    for (int i = 0; i < 8; ++i) std::memcpy(to + (d + i) * kTurnedTokens, rows + i, sizeof(Eight));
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
  SplitRuns(const Attending& op, const HeadPages& pages, Range read) {
    for (int position = read.begin, page = position / op.page_tokens; position < read.end; ++page) {
      const int offset = position - page * op.page_tokens, column = position % kSplitTokens;
      const int count = std::min(op.page_tokens - offset, read.end - position);
      values_[value_count_++] = {pages.values(page) + offset * op.key_dim, column, count};
      for (int first = 0; first < count && !op.latent(); first += kLanes)
        keys_[key_count_++] = {pages.keys(page) + offset + first, column + first, std::min(kLanes, count - first)};
      position += count;
    }
    if (op.latent()) turn_keys(op.key_dim);
  }

  std::span<const Run> keys_before(int column) const { return before(keys_, key_count_, column); }
  std::span<const Run> values_before(int column) const { return before(values_, value_count_, column); }

 private:
  void turn_keys(int key_dim) {
    const uint16_t* tokens[kSplitTokens + kTurnedTokens];
    int count = 0;
    for (const Run& run : std::span(values_, value_count_))
      for (int i = 0; i < run.count; ++i) tokens[count++] = run.data + i * key_dim;
    std::fill_n(tokens + count, kTurnedTokens, tokens[0]);
    thread_local std::vector<uint16_t> turned;
    const ptrdiff_t dims = round_up(key_dim, 8);
    turned.resize(dims * kSplitTokens);
    const auto place = [&](int token) {
      return &turned[token / kTurnedTokens * kTurnedTokens * dims + token % kTurnedTokens];
    };
    for (int token = 0; token < count; token += 8) turn_eight(tokens + token, key_dim, place(token));
    for (int token = 0; token < count; token += kLanes)
      keys_[key_count_++] = {place(token), values_[0].column + token, std::min(kLanes, count - token)};
  }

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
  PagePrefetcher(const Attending& op, const HeadPages& pages, Range positions)
      : pages_(pages),
        page_(positions.begin / op.page_tokens),
        last_page_((positions.end - 1) / op.page_tokens),
        page_elements_(op.head_elements()) {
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
