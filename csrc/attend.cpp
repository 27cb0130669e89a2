#include "attend.h"

#include <algorithm>

namespace kvell {
namespace {

constexpr size_t kTasksPerThread = 8;
constexpr size_t kMostSplitStates = 16384;  // per tile; bounds the memory that splitting takes

}  // namespace

int Attender::visible_keys(const Tile& tile, int row) const {
  if (!shape_.causal) return tile.lengths.keys;
  const int query = (tile.first_pair + row) / (shape_.heads / shape_.kv_heads);
  return std::max(0, tile.lengths.keys - tile.lengths.queries + query + 1);
}

size_t Attender::offset(const Tile& tile, int row, size_t stride) const {
  const size_t group = shape_.heads / shape_.kv_heads, pair = tile.first_pair + row;
  return (tile.first_query + pair / group) * stride + (tile.kv_head * group + pair % group) * shape_.head_dim;
}

void Attender::plan(std::span<const SequenceLengths> sequences) {
  tiles_.clear();
  tasks_.clear();
  size_t first_query = 0, total_cost = 0;
  for (int sequence = 0; sequence < int(sequences.size()); ++sequence) {
    const size_t pairs = size_t(sequences[sequence].queries) * (shape_.heads / shape_.kv_heads);
    for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
      for (size_t first = 0; first < pairs; first += kTileRows) {
        const int rows = std::min<size_t>(kTileRows, pairs - first);
        Tile tile{sequence, kv_head, sequences[sequence], first_query, first, rows, 0};
        tile.segments = std::max<int>(1, divide_up(visible_keys(tile, rows - 1), kSegmentTokens));
        total_cost += size_t(rows) * tile.segments;
        tiles_.push_back(tile);
      }
    }
    first_query += sequences[sequence].queries;
  }

  const size_t row_floats = state_floats(shape_.head_dim), threads = threads_.size();
  size_t split_floats = 0;
  for (int i = 0; i < int(tiles_.size()); ++i) {
    Tile& tile = tiles_[i];
    const size_t cost = size_t(tile.rows) * tile.segments;
    tile.split =
        tile.segments > 1 && threads > 1 && cost * kTasksPerThread * threads > total_cost && cost <= kMostSplitStates;
    if (tile.split) tile.states = std::exchange(split_floats, split_floats + cost * row_floats);
    for (int segment = 0; segment < (tile.split ? tile.segments : 1); ++segment) tasks_.push_back({i, segment});
  }
  split_states_.reserve(split_floats);
  visited_ = std::vector<std::atomic<int>>(tiles_.size());
  for (ThreadScratch& scratch : threads_) {
    scratch.queries.reserve(size_t(kTileRows) * shape_.head_dim);
    scratch.states.reserve(2 * kTileRows * row_floats);
  }
}

void Attender::visit(const Tile& tile, int segment, int window, const KvSource& source, ThreadScratch& scratch,
                     float* states) const {
  int visible[kTileRows], hidden[kTileRows];
  for (int row = 0; row < tile.rows; ++row) {
    const int end = visible_keys(tile, row) - segment * kSegmentTokens;
    visible[row] = std::clamp(end, 0, kSegmentTokens);
    hidden[row] = window && end > window ? end - window : 0;
    if (hidden[row] >= visible[row]) hidden[row] = visible[row] = 0;
  }
  SegmentVisit visit{source.type, shape_.head_dim, tile.rows, scratch.queries.data(), visible, hidden, {}, {}, states};
  const size_t page_bytes = head_page_elements(shape_.head_dim) * size_of(source.type);
  const int pages = divide_up(visible_keys(tile, tile.rows - 1), kPageTokens);
  for (int i = 0, page = segment * kSegmentPages; i < kSegmentPages && page < pages; ++i, ++page) {
    void* room = source.gathers ? scratch.pages.data() + i * page_bytes : nullptr;
    visit.pages[i] = source.head_page(tile.sequence, tile.kv_head, page, room);
    if (!source.gathers && page + kSegmentPages < pages) {
      visit.upcoming[i] = source.head_page(tile.sequence, tile.kv_head, page + kSegmentPages, nullptr);
    }
  }
  cpu_.kernels.visit(visit);
}

void Attender::write(const Tile& tile, const float* states, float* output, size_t stride) const {
  for (int row = 0; row < tile.rows; ++row, states += state_floats(shape_.head_dim)) {
    float* out = output + offset(tile, row, stride);
    if (states[kStateWeight] == 0) {
      std::fill_n(out, shape_.head_dim, 0.0f);
      continue;
    }
    const float scale = 1 / states[kStateWeight];
    for (int d = 0; d < shape_.head_dim; ++d) out[d] = states[kStateValues + d] * scale;
  }
}

void Attender::run(const float* queries, size_t query_stride, const KvSource& source, float* output,
                   size_t output_stride, int window) {
  const int head_dim = shape_.head_dim;
  if (source.gathers) {
    const size_t bytes = kSegmentPages * head_page_elements(head_dim) * size_of(source.type);
    for (ThreadScratch& scratch : threads_) scratch.pages.reserve(bytes);
  }
  cpu_.pool.run(tasks_.size(), [&](size_t index, int thread) {
    const Task& task = tasks_[index];
    const Tile& tile = tiles_[task.tile];
    ThreadScratch& scratch = threads_[thread];
    for (int row = 0; row < tile.rows; ++row) {
      const float* query = queries + offset(tile, row, query_stride);
      for (int d = 0; d < head_dim; ++d) scratch.queries.data()[d * kTileRows + row] = query[d] * shape_.scale;
    }

    // Split or not, segments are merged one by one in position order.
    const size_t segment_floats = tile.rows * state_floats(head_dim);
    float* states = tile.split ? split_states_.data() + tile.states : scratch.states.data();
    if (tile.split) {
      visit(tile, task.segment, window, source, scratch, states + task.segment * segment_floats);
      if (++visited_[task.tile] < tile.segments) return;
      visited_[task.tile] = 0;
    } else {
      visit(tile, 0, window, source, scratch, states);
    }
    for (int segment = 1; segment < tile.segments; ++segment) {
      float* later = states + (tile.split ? segment : 1) * segment_floats;
      if (!tile.split) visit(tile, segment, window, source, scratch, later);
      cpu_.kernels.merge(states, later, tile.rows, head_dim);
    }
    write(tile, states, output, output_stride);
  });
}

}  // namespace kvell
