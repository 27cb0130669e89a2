// The kernels of recurrent layers. They take one token at a time, in prefill too, so that chunks change no bit.
#pragma once

#include "rows.h"

namespace kvell {
namespace {

KVELL_INLINE Vec silu(Vec x) { return over_one_plus_exp(x, splat(0.0f) - x); }

void convolve(const float* const* inputs, const float* weights, const float* bias, int taps, size_t channels,
              bool activated, float* out) {
  for (size_t i = 0; i < channels; i += kLanes) {
    const size_t left = channels - i;
    Vec sum = bias ? load_first(bias + i, left) : splat(0.0f);
    for (int tap = 0; tap < taps; ++tap) {
      sum = fma(load_first(weights + tap * channels + i, left), load_first(inputs[tap] + i, left), sum);
    }
    store_first(out + i, left, activated ? silu(sum) : sum);
  }
}

void open_gate(float* x, const float* gate, size_t count, bool activated) {
  for (size_t i = 0; i < count; i += kLanes) {
    const Vec g = load_first(gate + i, count - i);
    const Vec opening = over_one_plus_exp(activated ? g : splat(1.0f), splat(0.0f) - g);
    store_first(x + i, count - i, load_first(x + i, count - i) * opening);
  }
}

// A lane owns one column of the state, so no sum crosses lanes, and these columns stay in L1 through all the tokens.
template <int Width, bool Erases>
void scan_columns(const Scan& s, int first) {
  constexpr int kRow = Width * kLanes;
  float* const tile = s.tile;
  const int key_dim = s.key_dim;
  const auto columns = [&](auto body) KVELL_LAMBDA {
    KVELL_UNROLL
    for (int c = 0; c < Width; ++c) body(c, first + c * kLanes, size_t(s.value_dim - first - c * kLanes));
  };
  const auto save = [&] {
    for (size_t i = 0; s.target && i < size_t(key_dim); ++i) {
      columns([&](int c, int at, size_t left) KVELL_LAMBDA {
        store_first(s.target + i * s.value_dim + at, left, load(tile + i * kRow + c * kLanes));
      });
    }
  };

  Vec recalled[Width] = {};  // stateᵀkey for the coming token, which the pass for the token before works out
  for (size_t i = 0; i < size_t(key_dim); ++i) {
    columns([&](int c, int at, size_t left) KVELL_LAMBDA {
      const Vec state = s.source ? load_first(s.source + i * s.value_dim + at, left) : splat(0.0f);
      store(tile + i * kRow + c * kLanes, state);
      if constexpr (Erases) recalled[c] = fma(splat(s.keys[i]), state, recalled[c]);
    });
  }
  for (int token = 0; token < s.tokens; ++token) {
    if (token == s.firm) save();
    const size_t row = token * s.stride;
    const float *query = s.queries + row, *key = s.keys + row, *next_key = token + 1 < s.tokens ? key + s.stride : key;
    const Vec decay = splat(s.decays[row]);
    Vec news[Width], result[Width] = {};
    columns([&](int c, int at, size_t left) KVELL_LAMBDA {
      const Vec value = load_first(s.values + row + at, left);
      news[c] = splat(s.strengths[row]) * (Erases ? value - decay * recalled[c] : value);
      recalled[c] = splat(0.0f);
      __builtin_prefetch(s.values + row + 2 * s.stride + at);
      __builtin_prefetch(s.results + (token + 2) * s.result_stride + at, 1);
    });
    // Rows lie too far apart for the processor to guess the next.
    for (int i = 0; i < key_dim; i += kLanes) {
      __builtin_prefetch(query + s.stride + i);
      __builtin_prefetch(key + 2 * s.stride + i);
    }
    __builtin_prefetch(s.decays + row + s.stride);
    __builtin_prefetch(s.strengths + row + s.stride);
    _Pragma("GCC unroll 2") for (int i = 0; i < key_dim; ++i) {
      const Vec k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
      KVELL_UNROLL
      for (int c = 0; c < Width; ++c) {
        float* place = tile + i * kRow + c * kLanes;
        const Vec state = fma(k, news[c], load(place) * decay);
        store(place, state);
        result[c] = fma(q, state, result[c]);
        if constexpr (Erases) recalled[c] = fma(next, state, recalled[c]);
      }
    }
    columns([&](int c, int at, size_t left)
                KVELL_LAMBDA { store_first(s.results + token * s.result_stride + at, left, result[c]); });
  }
  if (s.firm == s.tokens) save();
}

void scan(const Scan& s) {
  constexpr int kWidth = kParts == 1 ? kScanColumns / kLanes : 1;  // as many as the registers hold
  for (size_t i = 0; s.source && i < size_t(s.key_dim) * s.value_dim; i += kLanes) {
    __builtin_prefetch(s.source + i, 0, 2);
  }
  for (int first = 0; first < s.value_dim; first += kWidth * kLanes) {
    with_constant<kWidth>(divide_up(s.value_dim - first, kLanes), [&]<int Width>() {
      s.erases ? scan_columns<Width, true>(s, first) : scan_columns<Width, false>(s, first);
    });
  }
}

}  // namespace
}  // namespace kvell
