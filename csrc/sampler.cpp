#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace kvell {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();
constexpr float kGreedyBelow = 1e-5f;
constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// The SplitMix64 finaliser.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// A strict total order, so that the result of a selection does not depend on the standard library.
bool likelier(const TokenValue& a, const TokenValue& b) {
  return a.second > b.second || (a.second == b.second && a.first < b.first);
}

// Sums in fixed point, which is exact in any order. Weights are at most 1.
template <class Iterator>
uint64_t mass(Iterator begin, Iterator end) {
  uint64_t sum = 0;
  for (; begin != end; ++begin) sum += int64_t(begin->second * 0x1p40f);
  return sum;
}

// The kernels' maximum and exponential can both lose a NaN. Without an early exit, this loop is vectorised.
bool has_nan_or_positive_infinity(const float* logits, size_t count) {
  int found = 0;
  for (size_t i = 0; i < count; ++i) found |= !(logits[i] < -kNever);
  return found;
}

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocab_size)
    : kernels_(kernels), vocab_size_(vocab_size), padded_size_(round_up(vocab_size, 16)) {}

Prediction Sampler::predict(float* logits, const Sampling& sampling, const int32_t* tokens, int position,
                            const uint32_t* allowed) {
  std::fill(logits + vocab_size_, logits + padded_size_, kNever);
  if (has_nan_or_positive_infinity(logits, padded_size_)) return {};
  weights_.resize(padded_size_);
  const bool given = position < sampling.prompt_tokens;
  Prediction prediction;
  prediction.token = given ? tokens[position]
                           : sample(adjust(logits, sampling, {tokens, size_t(position)}, allowed), sampling, position);
  const int top = given ? sampling.prompt_logprobs : sampling.logprobs;
  if (top >= 0 && prediction.token >= 0) score(logits, top, prediction);
  return prediction;
}

const float* Sampler::adjust(const float* logits, const Sampling& sampling, std::span<const int32_t> history,
                             const uint32_t* allowed) {
  const auto output = history.subspan(sampling.prompt_tokens);
  const bool repeats = sampling.repetition_penalty != 1, too_short = int(output.size()) < sampling.min_tokens;
  const bool counts = sampling.presence_penalty != 0 || sampling.frequency_penalty != 0;
  if (!repeats && !counts && !too_short && !allowed && sampling.logit_bias.empty()) return logits;

  adjusted_.assign(logits, logits + padded_size_);
  counts_.resize(vocab_size_);
  const auto for_each_distinct = [&](std::span<const int32_t> tokens, auto change) {
    for (int32_t token : tokens) ++counts_[token];
    for (int32_t token : tokens) {
      if (const int count = std::exchange(counts_[token], 0)) change(adjusted_[token], count);
    }
  };
  for (const auto& [token, bias] : sampling.logit_bias) adjusted_[token] += bias;
  if (repeats) {
    const float penalty = sampling.repetition_penalty;
    for_each_distinct(history, [&](float& logit, int) { logit = logit > 0 ? logit / penalty : logit * penalty; });
  }
  if (counts) {
    for_each_distinct(output, [&](float& logit, int count) {
      penalize(logit, count, sampling.presence_penalty, sampling.frequency_penalty);
    });
  }
  if (too_short) {
    for (int32_t token : sampling.stop_tokens) adjusted_[token] = kNever;
  }
  for (size_t first = 0; allowed && first < vocab_size_; first += 32) {
    const size_t count = std::min<size_t>(32, vocab_size_ - first);
    if (!allowed[first / 32]) {
      std::fill_n(&adjusted_[first], count, kNever);
      continue;
    }
    for (uint32_t banned = ~allowed[first / 32]; banned; banned &= banned - 1) {
      if (const size_t bit = std::countr_zero(banned); bit < count) adjusted_[first + bit] = kNever;
    }
  }
  return adjusted_.data();
}

// Gumbel-max, written as a race: each token draws an exponential time from (seed, position, token id), and the largest
// weight / time wins. So the outcome depends on nothing but those and the logits.
int32_t Sampler::sample(const float* logits, const Sampling& sampling, int position) {
  const float largest = kernels_.max(logits, padded_size_);
  if (!std::isfinite(largest)) return -1;
  if (sampling.temperature < kGreedyBelow) return std::find(logits, logits + vocab_size_, largest) - logits;

  if (!std::isfinite(kernels_.exp_sum(logits, padded_size_, largest, 1 / sampling.temperature, weights_.data()))) {
    return -1;
  }
  // The likeliest token has weight 1. All tokens below 2^-40 together hold less mass than float32 resolves.
  candidates_.clear();
  for (size_t token = 0; token < vocab_size_; ++token) {
    if (weights_[token] >= 0x1p-40f) candidates_.emplace_back(token, weights_[token]);
  }
  keep_nucleus(sampling);

  const uint64_t stream = mix(sampling.seed + kGolden * (position + 1));
  TokenValue winner{-1, 0};
  double best = 0;
  for (const auto& [token, weight] : candidates_) {
    const double uniform = (int64_t(mix(stream + kGolden * token) >> 12) + 0.5) * 0x1p-52;
    // time >= uniform, so nearly all tokens lose without a logarithm.
    if (weight < sampling.min_p || weight < best * uniform * 0.999) continue;
    const double speed = weight / -std::log1p(-uniform);
    if (speed > best || (speed == best && token < winner.first)) best = speed, winner = {token, weight};
  }
  return winner.first;
}

// Top-k, then top-p, by selection rather than sorting: linear time however flat the distribution.
void Sampler::keep_nucleus(const Sampling& sampling) {
  if (sampling.top_k > 0 && size_t(sampling.top_k) < candidates_.size()) {
    std::nth_element(candidates_.begin(), candidates_.begin() + sampling.top_k, candidates_.end(), likelier);
    candidates_.resize(sampling.top_k);
  }
  if (sampling.top_p >= 1) return;
  // A token stays if the mass ranked above it is below top_p. [begin, low) stay; [high, end) go.
  int64_t missing = std::max<int64_t>(1, double(sampling.top_p) * mass(candidates_.begin(), candidates_.end()));
  auto low = candidates_.begin(), high = candidates_.end();
  const auto settle = [&](auto middle) {
    const int64_t above = mass(low, middle);
    above >= missing ? void(high = middle) : void((missing -= above, low = middle));
  };
  // Usually a few tokens hold the nucleus, and one cheap pass finds them.
  settle(std::partition(low, high, [](const TokenValue& candidate) { return candidate.second > 1e-4f; }));
  while (high - low > 1) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high, likelier);
    settle(middle);
  }
  candidates_.erase(high, candidates_.end());
}

void Sampler::score(const float* logits, int top, Prediction& prediction) {
  const float largest = kernels_.max(logits, padded_size_);
  const double log_total = std::log(double(kernels_.exp_sum(logits, padded_size_, largest, 1, weights_.data())));
  const auto logprob = [&](float logit) { return float(double(logit) - largest - log_total); };
  prediction.logprob = logprob(logits[prediction.token]);
  if (!std::isfinite(prediction.logprob)) prediction.token = -1;

  std::vector<TokenValue>& best = prediction.top;
  float bar = kNever;
  for (size_t token = 0; top > 0 && token < vocab_size_; ++token) {
    if (!(logits[token] > bar)) continue;
    const TokenValue entry(token, logits[token]);
    best.insert(std::upper_bound(best.begin(), best.end(), entry, likelier), entry);
    if (int(best.size()) > top) best.pop_back();
    if (int(best.size()) == top) bar = best.back().second;
  }
  for (TokenValue& entry : best) entry.second = logprob(entry.second);
}

}  // namespace kvell
