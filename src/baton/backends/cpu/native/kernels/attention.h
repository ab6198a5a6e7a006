// Paged attention over fp16 keys and values.
//
// In a page, each KV head has its keys as [head_dim][page_tokens] and then its values as [page_tokens][head_dim].
// Positions are cut into splits at multiples of kSplitTokens. Each split gets a softmax of its own, and the splits are
// merged in order, so a row's bits depend neither on the rest of the batch nor on which thread took which split.
//
// Loads may run up to four vectors past a row, into stale bytes or the pool's padding. Those lanes are never used.
#pragma once

#include <atomic>
#include <vector>

#include "../ops.h"
#include "tile.h"

namespace baton::BATON_ISA {

constexpr int kSplitTokens = 256, kTaskTokens = 16;
constexpr int kScoreStride = kSplitTokens + kLanes;
constexpr float kLargestHalf = 65504;

struct Range {
  int begin, end;
  bool empty() const { return begin >= end; }
  Range operator&(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

// One KV head of one sequence.
class HeadPages {
 public:
  HeadPages(const Attention& op, const Batch& batch, const Span& span, int head)
      : op_(op),
        table_(batch.pages + span.page_table[op.window_tokens != 0]),
        half_elements_(op.head_dim * op.page_tokens),
        head_(head) {}

  uint16_t* key(int position) const { return page(position) + position % op_.page_tokens; }
  uint16_t* value(int position) const {
    return page(position) + half_elements_ + position % op_.page_tokens * op_.head_dim;
  }
  int left_in_page(int position) const { return op_.page_tokens - position % op_.page_tokens; }

 private:
  uint16_t* page(int position) const {
    return op_.state.at<uint16_t>(table_[position / op_.page_tokens]) + 2 * head_ * half_elements_;
  }

  const Attention& op_;
  const int32_t* table_;
  ptrdiff_t half_elements_;
  int head_;
};

// Where the keys and values of some positions lie, looked up once for all the rows that read them.
struct Run {
  const uint16_t *keys, *values;
  // For prefetching: a slice of the keys one split further on.
  const uint16_t* later_keys;
  int position, count;
};

// Attention over some positions before its division: per row, the top score, the sum of weights, the weighted values.
struct Partials {
  float* data;
  int stride;
  static int row_floats(int head_dim) { return kLanes + round_up(head_dim, 4 * kLanes); }
  float& top(int row) const { return data[row * stride]; }
  float& weight(int row) const { return data[row * stride + 1]; }
  float* values(int row) const { return data + row * stride + kLanes; }
  Partials from(int row) const { return {data + ptrdiff_t{row} * stride, stride}; }
};

inline Range visible(const Attention& op, int position) {
  return {op.window_tokens ? std::max(0, position + 1 - op.window_tokens) : 0, position + 1};
}

inline Range splits_of(const Attention& op, Range positions) {
  return {visible(op, positions.begin).begin / kSplitTokens, ceil_div(positions.end, kSplitTokens)};
}

inline void write_token(const Attention& op, const HeadPages& pages, int position, const float* key,
                        const float* value) {
  // Saturated, because an infinity would turn the zero weight of a masked position into NaN.
  const auto halves = [](Vec x) { return narrow(min(splat(kLargestHalf), max(splat(-kLargestHalf), x))); };
  uint16_t *keys = pages.key(position), *values = pages.value(position);
  for (int d = 0; d < op.head_dim; d += kLanes) {
    const int count = std::min(kLanes, op.head_dim - d);
    const Halves k = halves(load_some(key + d, count)), v = halves(load_some(value + d, count));
    for (int lane = 0; lane < count; ++lane) keys[(d + lane) * op.page_tokens] = k[lane], values[d + lane] = v[lane];
  }
}

// Writes scores[row][position - origin] for the positions of `runs`, and rubbish up to a vector past them.
template <int kRows, bool kPrefetch>
[[gnu::noinline]] void score(const Attention& op, const float* queries, const Run* runs, int run_count, int origin,
                             float* scores) {
  constexpr int kVectors = tile_vectors(kRows);
  const ptrdiff_t key_stride = op.page_tokens;
  for (int first = 0; first < run_count; first += kVectors) {
    const Run* run[kVectors];
    for (int v = 0; v < kVectors; ++v) run[v] = runs + std::min(first + v, run_count - 1);
    // A page's runs share its rows of keys, so each fetches a slice of them the size of its own values.
    const uint16_t* ahead[kVectors];
    for (int v = 0; v < kVectors; ++v)
      ahead[v] = runs[std::min(first + kVectors + v, run_count - 1)].values - op.head_dim * op.page_tokens;
    Vec sums[kRows][kVectors] = {};
    multiply_add(sums, queries, op.head_dim, op.head_dim, [&](ptrdiff_t d, Vec* keys) {
      for (int v = 0; v < kVectors; ++v) {
        keys[v] = widen(load<Halves>(run[v]->keys + d * key_stride));
        if (kPrefetch && (d + v) % 2 == 0)
          __builtin_prefetch(ahead[v] + d * kLanes), __builtin_prefetch(run[v]->values + d * kLanes);
      }
    });
    for_tile<kRows, kVectors>(
        [&](int r, int v) { store(scores + r * kScoreStride + run[v]->position - origin, sums[r][v]); });
  }
}

// Turns the scores in `own` into weights and the rest of `all` into zeros. A position always falls in the same lane.
inline void weigh(float* scores, Range own, Range all, float scale, float& top, float& weight) {
  const int begin = all.begin / kLanes * kLanes, end = round_up(all.end, kLanes);
  if (own.empty()) {
    std::fill(scores + begin, scores + end, 0.f);
    top = -kInfinity, weight = 0;
    return;
  }
  std::fill(scores + begin, scores + own.begin, -kInfinity);
  std::fill(scores + own.end, scores + end, -kInfinity);
  Vec tops = splat(-kInfinity), total = {};
  for (int i = begin; i < end; i += kLanes) tops = max(tops, load(scores + i));
  top = max_lanes(tops) * scale;
  const Vec shift = splat(-top);
  for (int i = begin; i < end; i += kLanes) {
    const Vec weights = exp2(fma(load(scores + i), splat(scale), shift));
    store(scores + i, weights);
    total += weights;
  }
  weight = sum_lanes(total);
}

template <int kRows, bool kPrefetch>
[[gnu::noinline]] void mix_values(const Attention& op, const float* weights, const Run* runs, int run_count, int origin,
                                  int end, Partials out) {
  constexpr int kVectors = tile_vectors(kRows);
  const ptrdiff_t head_dim = op.head_dim;
  for (int d = 0; d < head_dim; d += kVectors * kLanes) {
    Vec sums[kRows][kVectors] = {};
    for (const Run* run = runs; run < runs + run_count; ++run) {
      const uint16_t* values = run->values + d;
      multiply_add(sums, weights + run->position - origin, kScoreStride, std::min(run->count, end - run->position),
                   [&](ptrdiff_t token, Vec* loaded) {
                     if (kPrefetch)
                       __builtin_prefetch(run->later_keys + token * kVectors * kLanes + d * run->count, 0, 2);
                     for (int v = 0; v < kVectors; ++v)
                       loaded[v] = widen(load<Halves>(values + token * head_dim + v * kLanes));
                   });
    }
    for_tile<kRows, kVectors>([&](int r, int v) { store(out.values(r) + d + v * kLanes, sums[r][v]); });
  }
}

inline void clear(Partials partials, int rows) {
  std::fill_n(partials.data, rows * partials.stride, 0.f);
  for (int row = 0; row < rows; ++row) partials.top(row) = -kInfinity;
}

inline void merge(Partials total, Partials part, int rows, int head_dim) {
  for (int row = 0; row < rows; ++row) {
    if (part.weight(row) == 0) continue;
    const float top = std::max(total.top(row), part.top(row));
    const Vec kept = exp2(splat(total.top(row) - top)), added = exp2(splat(part.top(row) - top));
    total.top(row) = top;
    total.weight(row) = total.weight(row) * kept[0] + part.weight(row) * added[0];
    for (int d = 0; d < head_dim; d += kLanes)
      store(total.values(row) + d, fma(load(part.values(row) + d), added, load(total.values(row) + d) * kept));
  }
}

// Some tokens of one span, with all the query heads of one KV head: a row per token and head.
class QueryBlock {
 public:
  QueryBlock(const Attention& op, const Batch& batch, const Span& span, int kv_head, Range positions)
      : op_(op),
        span_(span),
        pages_(op, batch, span, kv_head),
        kv_head_(kv_head),
        group_(op.q.width / op.k.width),
        positions_(positions),
        rows_((positions.end - positions.begin) * group_) {
    thread_local std::vector<float> scratch;
    const int stride = Partials::row_floats(op.head_dim);
    scratch.resize(std::max<size_t>(scratch.size(), rows_ * (2 * stride + op.head_dim)));
    total_ = {scratch.data(), stride};
    part_ = total_.from(rows_);
    queries_ = part_.from(rows_).data;
    for (int position = positions.begin; position < positions.end; ++position)
      std::copy_n(heads(op.q, position), group_ * op.head_dim,
                  queries_ + (position - positions.begin) * group_ * op.head_dim);
    clear(total_, rows_);
  }

  void attend(int split, Partials out) const {
    const int origin = split * kSplitTokens;
    const Range in_split{origin, origin + kSplitTokens};
    const Range read = in_split & seen_by(0, rows_);
    Run runs[kSplitTokens];
    int run_count = 0;
    for (int position = read.begin; position < read.end; position += runs[run_count++].count) {
      const int count = std::min({kLanes, pages_.left_in_page(position), read.end - position});
      const int later = std::min(position + kSplitTokens, positions_.end - 1);
      runs[run_count] = {pages_.key(position), pages_.value(position),
                         pages_.value(later) - op_.head_dim * op_.page_tokens, position, count};
    }
    alignas(64) float scores[kTileRows * kScoreStride];
    for_row_tiles(rows_, [&](int first, int count) {
      const Range all = in_split & Range{read.begin, seen_by(first, count).end};
      int used_runs = run_count;
      while (used_runs > 0 && runs[used_runs - 1].position >= all.end) --used_runs;
      with_row_count(count, [&](auto tile_rows) {
        constexpr int kRows = decltype(tile_rows)::value;
        (first == 0 ? score<kRows, true> : score<kRows, false>)(op_, queries_ + first * op_.head_dim, runs, used_runs,
                                                                origin, scores);
        for (int r = 0; r < kRows; ++r) {
          const Range own = in_split & seen_by(first + r, 1);
          weigh(scores + r * kScoreStride, {own.begin - origin, own.end - origin},
                {all.begin - origin, std::max(all.begin, all.end) - origin}, op_.scale * kLog2E, out.top(first + r),
                out.weight(first + r));
        }
        (first == 0 ? mix_values<kRows, true> : mix_values<kRows, false>)(op_, scores, runs, used_runs, origin, all.end,
                                                                          out.from(first));
      });
    });
  }

  void add(Partials part) const { merge(total_, part, rows_, op_.head_dim); }

  void attend_and_add(int split) const {
    attend(split, part_);
    add(part_);
  }

  void write_output() const {
    for (int row = 0; row < rows_; ++row) {
      float* out = heads(op_.out, positions_.begin + row / group_) + row % group_ * op_.head_dim;
      for (int d = 0; d < op_.head_dim; d += kLanes)
        store_some(out + d, op_.head_dim - d, load(total_.values(row) + d) / total_.weight(row));
    }
  }

 private:
  float* heads(const Rows& rows, int position) const {
    return rows[span_.first_row + position - span_.start] + kv_head_ * group_ * op_.head_dim;
  }

  Range seen_by(int first_row, int rows) const {
    return {visible(op_, positions_.begin + first_row / group_).begin,
            positions_.begin + (first_row + rows - 1) / group_ + 1};
  }

  const Attention& op_;
  const Span& span_;
  HeadPages pages_;
  int kv_head_, group_;
  Range positions_;
  int rows_;
  Partials total_, part_;
  float* queries_;
};

struct AttentionTask {
  const Span* span;
  int kv_head;
  Range positions;
  // A lone token has too few rows to occupy the threads, so each of its splits is a task. -1 takes all splits.
  int split;
  int first_part;
};

inline void write_keys_and_values(const Attention& op, const Batch& batch, const std::vector<AttentionTask>& tasks,
                                  ThreadPool& pool) {
  const auto write = [&](int index) {
    const AttentionTask& task = tasks[index];
    if (task.split >= 0 && task.split != task.positions.begin / kSplitTokens) return;
    const HeadPages pages(op, batch, *task.span, task.kv_head);
    for (int position = task.positions.begin; position < task.positions.end; ++position) {
      const int row = task.span->first_row + position - task.span->start, column = task.kv_head * op.head_dim;
      write_token(op, pages, position, op.k[row] + column, op.v[row] + column);
    }
  };
  // For a few rows, handing the work out would cost more than doing it.
  if (batch.rows > 4) return pool.for_each(static_cast<int>(tasks.size()), write);
  for (int index = 0; index < std::ssize(tasks); ++index) write(index);
}

inline void attention(const Attention& op, const Batch& batch, ThreadPool& pool) {
  std::vector<AttentionTask> tasks;
  int parts = 0;
  for (int head = 0; head < op.k.width / op.head_dim; ++head) {
    for (const Span* span = batch.spans; span < batch.spans + batch.span_count; ++span) {
      const Range all{span->start, span->start + span->length}, splits = splits_of(op, all);
      if (span->length == 1 && splits.end - splits.begin > 1) {
        for (int split = splits.begin; split < splits.end; ++split) tasks.push_back({span, head, all, split, parts});
        parts += splits.end - splits.begin;
        continue;
      }
      for (int begin = all.begin / kTaskTokens * kTaskTokens; begin < all.end; begin += kTaskTokens)
        tasks.push_back({span, head, all & Range{begin, begin + kTaskTokens}, -1, 0});
    }
  }
  write_keys_and_values(op, batch, tasks, pool);

  const int group = op.q.width / op.k.width, stride = Partials::row_floats(op.head_dim);
  thread_local std::vector<float> part_floats;
  part_floats.resize(std::max(part_floats.size(), static_cast<size_t>(parts) * group * stride));
  const Partials shared{part_floats.data(), stride};
  std::vector<std::atomic<int>> finished_splits(parts);
  pool.for_each(static_cast<int>(tasks.size()), [&](int index) {
    const AttentionTask& task = tasks[index];
    const QueryBlock block(op, batch, *task.span, task.kv_head, task.positions);
    const Range splits = splits_of(op, task.positions);
    if (task.split < 0) {
      for (int split = splits.begin; split < splits.end; ++split) block.attend_and_add(split);
    } else {
      const auto part = [&](int split) { return shared.from((task.first_part + split - splits.begin) * group); };
      block.attend(task.split, part(task.split));
      if (++finished_splits[task.first_part] < splits.end - splits.begin) return;
      for (int split = splits.begin; split < splits.end; ++split) block.add(part(split));
    }
    block.write_output();
  });
}

}  // namespace baton::BATON_ISA
