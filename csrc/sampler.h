// From one row of logits to a token and its logprobs.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "kernels.h"

namespace kvell {

using TokenValue = std::pair<int32_t, float>;

struct Bias {
  int32_t token;
  float value;
};

// One choice's settings; program/step.py describes each. The spans are borrowed, since choices share them.
struct Sampling {
  uint64_t seed;
  int prompt_tokens;
  float temperature, top_p, min_p;
  int top_k;
  float repetition_penalty, presence_penalty, frequency_penalty;
  std::span<const Bias> logit_bias;
  int min_tokens;
  std::span<const int32_t> stop_tokens;
  int logprobs, prompt_logprobs;  // -1: none
};

struct Prediction {
  int32_t token = -1;  // stays -1 if any logit is NaN or +inf, even one of a banned token
  float logprob = 0;
  std::vector<TokenValue> top;
};

inline void penalize(float& logit, int count, float presence, float frequency) {
  logit -= float(count) * frequency + presence;
}

// One thread's working memory.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocab_size);

  // Predicts tokens[position] from the logits of the position before. Inside the prompt the token is given and only
  // scored. `logits` has room up to a multiple of 16, and all token ids have been checked.
  // `allowed` is null, or has a bit for each token that may be sampled.
  Prediction predict(float* logits, const Sampling& sampling, const int32_t* tokens, int position,
                     const uint32_t* allowed);

 private:
  const float* adjust(const float* logits, const Sampling& sampling, std::span<const int32_t> history,
                      const uint32_t* allowed);
  int32_t sample(const float* logits, const Sampling& sampling, int position);
  void keep_nucleus(const Sampling& sampling);
  void score(const float* logits, int top, Prediction& prediction);

  const Kernels& kernels_;
  size_t vocab_size_, padded_size_;
  std::vector<float> adjusted_, weights_;
  std::vector<int> counts_;  // all zero between calls
  std::vector<TokenValue> candidates_;
};

}  // namespace kvell
