// Kernels that pass once or twice over a single row.
#pragma once

#include "../kernels.h"
#include "vec.h"

namespace kvell {
namespace {

void widen_row(const void* source, DType type, size_t count, float* out) {
  with_type(type, [&]<class T>(T) {
    for (size_t i = 0; i < count; i += kLanes) {
      store_first(out + i, count - i, load_first(static_cast<const T*>(source) + i, count - i));
    }
  });
}

float inverse_rms(const float* x, size_t count, float eps) {
  Vec squares[2] = {};
  for (size_t i = 0; i < count; i += 2 * kLanes) {
    squares[0] = fma(load(x + i), load(x + i), squares[0]);
    squares[1] = fma(load(x + i + kLanes), load(x + i + kLanes), squares[1]);
  }
  return 1 / __builtin_sqrtf(sum_across(squares[0] + squares[1])[0] / count + eps);
}

void scale_row(const float* x, const float* gain, size_t count, float factor, float* out) {
  for (size_t i = 0; i < round_up(count, kBlock); i += kLanes)
    store(out + i, load(x + i) * splat(factor) * load(gain + i));
}

void add_scaled(const float* x, size_t count, float factor, float* out) {
  for (size_t i = 0; i < count; i += kLanes) store(out + i, fma(load(x + i), splat(factor), load(out + i)));
}

// A NaN passes through min and max as their second operand.
KVELL_INLINE Vec over_one_plus_exp(Vec x, Vec power) { return x / (splat(1.0f) + exp(min(splat(80.0f), power))); }

KVELL_INLINE Vec activate(const Activation& how, Vec gate, Vec up) {
  const Vec g = min(splat(how.limit), gate), u = max(splat(-how.limit), min(splat(how.limit), up));
  const Vec slope = fma(splat(how.cubic) * g, g, splat(how.slope));
  return over_one_plus_exp(g, splat(0.0f) - g * slope) * (u + splat(how.shift));
}

void activate_row(const Activation& how, float* gate, const float* up, size_t count) {
  for (size_t i = 0; i < count; i += kLanes) store(gate + i, activate(how, load(gate + i), load(up + i)));
}

void soft_cap(float* x, size_t count, float cap) {
  for (size_t i = 0; i < count; i += kLanes) {
    store(x + i, splat(cap) - over_one_plus_exp(splat(2 * cap), load(x + i) * splat(2 / cap)));
  }
}

void norm_head(float* head, const float* gain, size_t count, float eps) {
  Vec squares = splat(0.0f);
  for (size_t i = 0; i < count; i += kLanes) {
    const Vec x = load_first(head + i, count - i);
    squares = fma(x, x, squares);
  }
  const Vec factor = splat(1 / __builtin_sqrtf(sum_across(squares)[0] / count + eps));
  for (size_t i = 0; i < count; i += kLanes) {
    store_first(head + i, count - i, load_first(head + i, count - i) * factor * load_first(gain + i, count - i));
  }
}

template <bool Interleaved>
void rotate_pairs(float* __restrict head, const float* __restrict cos, const float* __restrict sin, int pairs) {
  for (int i = 0; i < pairs; ++i) {
    float &first = head[Interleaved ? 2 * i : i], &second = head[Interleaved ? 2 * i + 1 : i + pairs];
    const float a = first, b = second;
    first = a * cos[i] - b * sin[i];
    second = b * cos[i] + a * sin[i];
  }
}

void rotate(float* head, const float* cos, const float* sin, int pairs, bool interleaved) {
  interleaved ? rotate_pairs<true>(head, cos, sin, pairs) : rotate_pairs<false>(head, cos, sin, pairs);
}

KVELL_INLINE float row_max(const float* x, size_t count) {
  Vec largest = splat(-kInfinity);
  for (size_t i = 0; i < count; i += kLanes) largest = max(load(x + i), largest);
  return max_across(largest)[0];
}

KVELL_INLINE float exp_sum(const float* x, size_t count, float shift, float scale, float* out) {
  Vec sum = splat(0.0f);
  for (size_t i = 0; i < count; i += kLanes) {
    const Vec value = exp((load(x + i) - splat(shift)) * splat(scale));
    store(out + i, value);
    sum = sum + value;
  }
  return sum_across(sum)[0];
}

}  // namespace
}  // namespace kvell
