// Paged attention, cut into tasks.
//
// Positions are cut into splits at multiples of kSplitTokens. Each split gets a softmax of its own, and the splits are
// merged in order, so a row's bits depend neither on the rest of the batch nor on which thread took which split.
#pragma once

#include <atomic>
#include <cmath>
#include <vector>

#include "page_formats.h"
#include "portable.h"
#include "softmax.h"

namespace baton::BATON_ISA {

// A task has about so many rows, which share the cost of fetching each split.
constexpr int kTaskRows = 48, kLeastTaskTokens = 16, kTaskHeads = 32;

// What any of these positions attends to.
inline Range visible(const Attending& op, Range positions) {
  return {op.window_tokens ? std::max(0, positions.begin + 1 - op.window_tokens) : 0, positions.end};
}

inline Range splits_of(Range positions) {
  return {positions.begin / kSplitTokens, ceil_div(positions.end, kSplitTokens)};
}

// Some tokens of one span, with query heads that share a KV head.
struct AttentionTask {
  const Span* span;
  int kv_head;
  Range heads, positions;
  // A lone token has too few rows to occupy the threads, so each of its splits is a task. Otherwise these are all.
  Range splits;
  int first_part;

  Range read(const Attending& op, int split) const {
    return visible(op, positions) & Range{split * kSplitTokens, (split + 1) * kSplitTokens};
  }
  template <class Format>
  HeadPages<Format> pages(const Attending& op, const Batch& batch) const {
    return {op, batch, *span, kv_head};
  }
  template <class Format>
  PagePrefetcher<Format> prefetcher(const Attending& op, const Batch& batch, int split) const {
    return {op, pages<Format>(op, batch), read(op, split)};
  }
};

// The rows of a task: one per token and head.
template <class Format>
class QueryBlock {
 public:
  QueryBlock(const Attending& op, const Batch& batch, const AttentionTask& task)
      : op_(op),
        task_(task),
        pages_(task.pages<Format>(op, batch)),
        heads_(task.heads.end - task.heads.begin),
        rows_((task.positions.end - task.positions.begin) * heads_),
        query_floats_(round_up(op.key_dim, kLanes)) {
    thread_local std::vector<Vec> scratch;
    const int stride = Partials::row_floats(op.value_dim), rope_dim = op.key_dim - op.value_dim;
    scratch.resize(std::max<size_t>(scratch.size(), rows_ * (2 * stride + query_floats_ + kLanes) / kLanes));
    total_ = {reinterpret_cast<float*>(scratch.data()), stride};
    part_ = total_.from(rows_);
    queries_ = part_.from(rows_).data;
    scales_ = queries_ + rows_ * query_floats_;
    for (int row = 0; row < rows_; ++row) {
      float* query = queries_ + row * query_floats_;
      float* rope = std::copy_n(head(op.q, op.value_dim, row), op.value_dim, query);
      if (rope_dim) std::copy_n(head(op.q_rope, rope_dim, row), rope_dim, rope);
      Format::rotate(query, op.value_dim);
      scales_[row] = scale(row) * kLog2E * Format::encode_query(query, op.key_dim);
    }
  }

  void attend(int split, Partials out, PagePrefetcher<Format> ahead) const {
    const int origin = split * kSplitTokens;
    const Range read = task_.read(op_, split);
    const SplitPages<Format> pages(op_, pages_, read);
    alignas(64) float scores[kTileRows * kScoreStride];
    for_row_tiles(rows_, [&](int first, int count) {
      const Range all = Range{read.begin, std::clamp(seen_by(first + count - 1).end, read.begin, read.end)} - origin;
      with_row_count(count, [&](auto tile_rows) {
        constexpr int kRows = decltype(tile_rows)::value;
        (first == 0 ? score<Format, kRows, true> : score<Format, kRows, false>)(op_, queries_ + first * query_floats_,
                                                                                query_floats_, pages, all.end, scores,
                                                                                ahead);
        float steps[kRows];
        const auto own = [&](int r) { return (read & seen_by(first + r)) - origin; };
        weigh<Format>(scores, kRows, own, all, scales_ + first, pages.value_scales, out.from(first), steps);
        (first == 0 ? mix_values<Format, kRows, true> : mix_values<Format, kRows, false>)(op_, scores, steps, pages,
                                                                                          all, out.from(first), ahead);
      });
    });
  }

  void begin_total() const {
    clear(total_, rows_);
    for (int row = 0; op_.sinks && row < rows_; ++row)
      total_.top(row) = op_.sinks[task_.heads.begin + row % heads_] * kLog2E, total_.weight(row) = 1;
  }

  void add(Partials part) const { merge(total_, part, rows_, op_.value_dim); }

  void attend_and_add(int split, PagePrefetcher<Format> ahead) const {
    attend(split, part_, ahead);
    add(part_);
  }

  void write_output() const {
    for (int row = 0; row < rows_; ++row) {
      float* out = head(op_.out, op_.value_dim, row);
      const float inverse = 1 / total_.weight(row);
      Format::rotate(total_.values(row), op_.value_dim);
      for (int d = 0; d < op_.value_dim; d += kLanes)
        store_some(out + d, op_.value_dim - d, load(total_.values(row) + d) * inverse);
    }
  }

 private:
  int position(int row) const { return task_.positions.begin + row / heads_; }
  Range seen_by(int row) const { return visible(op_, {position(row), position(row) + 1}); }

  float scale(int row) const {
    if (op_.scale_growth == 0) return op_.scale;
    return op_.scale * (1 + op_.scale_growth * portable::log1p(position(row) / op_.growth_tokens));
  }

  float* head(const Rows& rows, int dim, int row) const {
    const Span& span = *task_.span;
    return rows[span.first_row + position(row) - span.start] + (task_.heads.begin + row % heads_) * dim;
  }

  const Attending& op_;
  const AttentionTask& task_;
  HeadPages<Format> pages_;
  int heads_, rows_, query_floats_;
  Partials total_, part_;
  float *queries_, *scales_;
};

// Of the tasks that have a token and a KV head, one writes it.
template <class Format>
void write_keys_and_values(const Attending& op, const Batch& batch, const AttentionTask& task) {
  if (!op.k.data || task.splits.end != splits_of(task.positions).end || task.heads.begin % op.group()) return;
  const auto pages = task.pages<Format>(op, batch);
  for (int position = task.positions.begin; position < task.positions.end; ++position) {
    const int row = task.span->first_row + position - task.span->start, column = task.kv_head * op.value_dim;
    write_token(op, pages, position, op.k[row] + column, op.v[row] + column);
  }
}

// Counts in `parts` the splits that are tasks by themselves.
inline std::vector<AttentionTask> attention_tasks(const Attending& op, const Batch& batch, int heads_at_once,
                                                  int& parts) {
  std::vector<AttentionTask> tasks;
  const int group = op.group(), task_tokens = std::max(kLeastTaskTokens, kTaskRows / heads_at_once);
  for (int first_head = 0; first_head < op.kv_heads * group; first_head = tasks.back().heads.end) {
    const int kv_head = first_head / group;
    const Range heads{first_head, std::min(first_head + heads_at_once, (kv_head + 1) * group)};
    for (const Span* span = batch.spans; span < batch.spans + batch.span_count; ++span) {
      const Range all{span->start, span->start + span->length}, splits = splits_of(visible(op, all));
      if (span->length == 1 && splits.end - splits.begin > 1) {
        for (int split = splits.begin; split < splits.end; ++split)
          tasks.push_back({span, kv_head, heads, all, {split, split + 1}, parts});
        parts += splits.end - splits.begin;
        continue;
      }
      for (int begin = all.begin; begin < all.end; begin += task_tokens) {
        const Range positions = all & Range{begin, begin + task_tokens};
        tasks.push_back({span, kv_head, heads, positions, splits_of(visible(op, positions)), -1});
      }
    }
  }
  return tasks;
}

template <class Format>
void attend_in(const Attending& op, const Batch& batch, ThreadPool& pool) {
  const int heads_at_once = ceil_div(op.group(), ceil_div(op.group(), kTaskHeads));
  const int stride = Partials::row_floats(op.value_dim);
  int parts = 0;
  const std::vector<AttentionTask> tasks = attention_tasks(op, batch, heads_at_once, parts);
  // What no other task reads is written later, once its page has been prefetched.
  const auto alone = [&](const AttentionTask& task) { return task.span->length == 1 && heads_at_once == op.group(); };
  if (!std::ranges::all_of(tasks, alone))
    pool.for_each(static_cast<int>(tasks.size()), [&](int index) {
      if (!alone(tasks[index])) write_keys_and_values<Format>(op, batch, tasks[index]);
    });

  thread_local std::vector<float> part_floats;
  part_floats.resize(std::max(part_floats.size(), static_cast<size_t>(parts) * heads_at_once * stride));
  const Partials shared{part_floats.data(), stride};
  std::vector<std::atomic<int>> finished_splits(parts);
  pool.for_each(static_cast<int>(tasks.size()), [&](int index) {
    // A thread takes neighbouring tasks while it can.
    const AttentionTask &task = tasks[index], &next = tasks[std::min<size_t>(index + 1, tasks.size() - 1)];
    const auto after = [&](int split) {
      return split + 1 < task.splits.end ? task.prefetcher<Format>(op, batch, split + 1)
                                         : next.prefetcher<Format>(op, batch, next.splits.begin);
    };
    if (alone(task)) write_keys_and_values<Format>(op, batch, task);
    const QueryBlock<Format> block(op, batch, task);
    if (task.first_part < 0) {
      block.begin_total();
      for (int split = task.splits.begin; split < task.splits.end; ++split) block.attend_and_add(split, after(split));
    } else {
      const Range splits = splits_of(visible(op, task.positions));
      const auto part = [&](int split) {
        return shared.from((task.first_part + split - splits.begin) * heads_at_once);
      };
      block.attend(task.splits.begin, part(task.splits.begin), after(task.splits.begin));
      if (++finished_splits[task.first_part] < splits.end - splits.begin) return;
      block.begin_total();
      for (int split = splits.begin; split < splits.end; ++split) block.add(part(split));
    }
    block.write_output();
  });
}

inline void attend(const Attending& op, const Batch& batch, ThreadPool& pool) {
  if (op.page_type == PageType::float32) return attend_in<FloatPages<float>>(op, batch, pool);
  if (op.page_type == PageType::float16) return attend_in<FloatPages<uint16_t>>(op, batch, pool);
  if (op.page_type == PageType::int16) return attend_in<IntegerPages<int16_t>>(op, batch, pool);
  attend_in<IntegerPages<int8_t>>(op, batch, pool);
}

// The fields that both kinds have under one name.
inline Attending attending(const auto& op) {
  Attending all{};
  all.q = op.q, all.out = op.out, all.state = op.state, all.page_tokens = op.page_tokens;
  all.page_type = op.page_type;
  all.scale = op.scale, all.scale_growth = op.scale_growth, all.growth_tokens = op.growth_tokens;
  return all;
}

inline void compute(const Attention& op, const Batch& batch, ThreadPool& pool) {
  Attending all = attending(op);
  all.k = op.k, all.v = op.v, all.sinks = op.sinks, all.window_tokens = op.window_tokens;
  all.kv_heads = op.kv_heads, all.key_dim = all.value_dim = op.head_dim;
  attend(all, batch, pool);
}

inline void compute(const LatentAttention& op, const Batch& batch, ThreadPool& pool) {
  Attending all = attending(op);
  all.q_rope = op.q_rope, all.k = op.k_rope, all.v = op.latent;
  all.kv_heads = 1, all.value_dim = op.latent.width, all.key_dim = op.latent.width + op.k_rope.width;
  attend(all, batch, pool);
}

}  // namespace baton::BATON_ISA
