// Attention over one segment of keys: scores = q K, weights = exp(scores - max), sum = weights V.
// All query heads of a KV head are rows of one tile, so K and V are read once for them.
#pragma once

#include "../kernels.h"
#include "rows.h"
#include "tile.h"

namespace kvell {
namespace {

constexpr size_t kScoreStride = kSegmentTokens + kLanes;  // not a power of two, so that rows use different cache sets

void store_kv(const float* key, const float* value, int head_dim, int slot, Half* head_page) {
  const auto write = [&](const float* source, Half* target, size_t stride) KVELL_LAMBDA {
    for (int d = 0; d < head_dim; d += kLanes) {
      const Vec bounded = max(splat(-65504.0f), min(splat(65504.0f), load_first(source + d, head_dim - d)));
      Half halves[kLanes];
      store(halves, each([](F x) { return to_halves(x); }, bounded));
      for (int i = 0; i < min(kLanes, head_dim - d); ++i) target[(d + i) * stride] = halves[i];
    }
  };
  write(value, head_page + slot * head_dim, 1);
  write(key, head_page + kPageTokens * head_dim + slot, kPageTokens);
}

// Turns one row's scores into weights, zero below `hidden` and from `visible` up to `keys`.
KVELL_INLINE void weigh(float* scores, int hidden, int visible, int keys, float* state) {
  for (int i = 0; i < hidden; ++i) scores[i] = -kInfinity;
  const int padded = round_up(visible, kLanes);
  if (visible < padded) {
    float* last = scores + padded - kLanes;
    store(last, keep_first(load(last), visible % kLanes, -kInfinity));
  }
  state[kStateMax] = row_max(scores, padded);
  state[kStateWeight] = exp_sum(scores, padded, state[kStateMax], 1, scores);
  for (int i = padded; i < keys; i += kLanes) store(scores + i, splat(0.0f));
}

template <int Rows, class T>
__attribute__((noinline)) void visit_tile(const SegmentVisit& visit, int first) {
  constexpr int Width = tile_width(Rows, kFloatSums), kColumns = Width * kLanes;
  const int head_dim = visit.head_dim;
  const size_t half_page = size_t(kPageTokens) * head_dim, stride = state_floats(head_dim);
  float* states = visit.states + first * stride;
  int keys = 0;
  for (int r = 0; r < Rows; ++r) keys = max(keys, visit.visible[first + r]);

  // While a page's keys are read its values are fetched, and while those are read, an upcoming page's keys.
  alignas(64) float scores[Rows][kScoreStride];
  for (int key = 0; key < keys; key += kColumns) {
    const T* page = static_cast<const T*>(visit.pages[key / kPageTokens]);
    Prefetcher prefetcher{uintptr_t(page + key % kPageTokens * head_dim), kColumns * sizeof(T)};
    Vec sums[Rows][Width];
    clear(sums);
    accumulate(sums, visit.queries + first, 1, kTileRows, page + half_page + key % kPageTokens, kPageTokens, head_dim,
               prefetcher);
    store_tile(scores[0] + key, kScoreStride, sums);
  }

  for (int r = 0; r < Rows; ++r)
    weigh(scores[r], visit.hidden[first + r], visit.visible[first + r], keys, states + r * stride);

  for (int channel = 0; channel < head_dim; channel += kColumns) {
    Vec sums[Rows][Width];
    clear(sums);
    for (int key = 0; key < keys; key += kPageTokens) {
      const T* page = static_cast<const T*>(visit.pages[key / kPageTokens]);
      const void* upcoming = visit.upcoming[key / kPageTokens];
      Prefetcher prefetcher{uintptr_t(upcoming ? upcoming : page) + (half_page + channel * kPageTokens) * sizeof(T),
                            kColumns * sizeof(T)};
      accumulate(sums, scores[0] + key, kScoreStride, 1, page + channel, head_dim, min(kPageTokens, keys - key),
                 prefetcher);
    }
    store_tile(states + kStateValues + channel, stride, sums);
  }
}

void visit(const SegmentVisit& visit) {
  with_type(visit.type, [&]<class T>(T) {
    for_each_tile<tile_height(kFloatSums)>(visit.rows, [&]<int Rows>(int first) { visit_tile<Rows, T>(visit, first); });
  });
}

void merge(float* state, const float* later, int rows, int head_dim) {
  const size_t stride = state_floats(head_dim);
  for (int r = 0; r < rows; ++r, state += stride, later += stride) {
    if (later[kStateWeight] == 0) continue;  // the row sees nothing of that segment
    const float lead = later[kStateMax] - state[kStateMax];
    const Vec fade = exp(splat(-__builtin_fabsf(lead)));
    const float *strong = lead > 0 ? later : state, *weak = lead > 0 ? state : later;
    for (int d = kStateValues; d < kStateValues + head_dim; d += kLanes) {
      store(state + d, fma(load(weak + d), fade, load(strong + d)));
    }
    state[kStateWeight] = weak[kStateWeight] * fade[0] + strong[kStateWeight];
    state[kStateMax] = strong[kStateMax];
  }
}

}  // namespace
}  // namespace kvell
