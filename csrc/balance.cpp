#include "balance.h"

#include <cmath>
#include <numeric>
#include <random>

namespace kvell {
namespace {

// Added to each channel's size, as a share of the mean: a small sample misses channels that seldom fire.
constexpr float kLeastSize = 0.5f;

}  // namespace

// Vocabularies list tokens roughly by frequency, so ids spread evenly over the powers of two follow Zipf's law.
std::vector<int32_t> typical_tokens(size_t vocab_size, size_t count) {
  std::minstd_rand random;  // the standard fixes its sequence
  std::vector<int32_t> tokens(count);
  for (int32_t& token : tokens) {
    const size_t range = std::max<size_t>(1, vocab_size >> random() % 12);
    token = random() % range;
  }
  return tokens;
}

std::vector<float> balancing_scales(Rows sample, size_t inputs) {
  std::vector<float> sizes(inputs), scales(round_up(inputs, kBlock), 1);
  for (size_t row = 0; row < sample.count; ++row) {
    // Every token counts alike, or the first one's huge activations would drown the rest.
    const float* x = sample[row];
    const float weight = 1 / std::inner_product(x, x + inputs, x, 1e-20f);
    for (size_t i = 0; i < inputs; ++i) sizes[i] += x[i] * x[i] * weight;
  }
  for (float& size : sizes) size = std::sqrt(size);
  const float mean = std::accumulate(sizes.begin(), sizes.end(), 1e-20f) / inputs;
  // A token whose embedding is NaN must fail only the requests that use it.
  if (!std::isfinite(mean)) return scales;
  for (size_t i = 0; i < inputs; ++i) scales[i] = std::sqrt(sizes[i] / mean + kLeastSize);
  return scales;
}

}  // namespace kvell
