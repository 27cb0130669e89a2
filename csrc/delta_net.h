// What the gated delta net does to a token before its scan. The engine and the public op share it, and so their bits.
#pragma once

#include <cmath>
#include <vector>

#include "kernels.h"

namespace kvell {

inline double softplus(double x) { return x > 30 ? x : std::log1p(std::exp(x)); }
inline float sigmoid(double x) { return float(1 / (1 + std::exp(-x))); }
inline float decay_over(double step, double rate) { return float(std::exp(-step * rate)); }

// Brings a key to length 1, and a query to 1 / √key_dim.
class UnitLength {
 public:
  explicit UnitLength(size_t key_dim)
      : query_gain_(key_dim, 1.0f / key_dim), key_gain_(key_dim, float(1 / std::sqrt(key_dim))) {}

  void apply(const Kernels& kernels, float* query, float* key) const {
    const size_t count = key_gain_.size();
    kernels.norm_head(query, query_gain_.data(), count, 1e-6f / count);
    kernels.norm_head(key, key_gain_.data(), count, 1e-6f / count);
  }

 private:
  std::vector<float> query_gain_, key_gain_;
};

}  // namespace kvell
