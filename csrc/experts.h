// A mixture of gated MLPs, of which each token uses a few.
#pragma once

#include "matrix.h"

namespace kvell {

struct Assignment {
  int32_t expert;
  float weight;
};

// Fills `chosen` with the likeliest experts of one token under a softmax, best first; of equals, the lower.
// Overwrites `logits`, which has room up to a multiple of 16.
void choose_experts(const Kernels& kernels, float* logits, size_t experts, bool renormalize,
                    std::span<Assignment> chosen);

class Experts {
 public:
  // One set serves every layer.
  struct Memory {
    Scratch<float> wide, results;
    std::vector<uint32_t> sources, places, ends;
  };

  // `gate_up` has two entries per expert, and `down` one. The rest is as for a Matrix.
  Experts(Cpu& cpu, Arena& arena, std::span<const Weights> gate_up, std::span<const Weights> down,
          std::optional<Format> format, std::optional<Norm> norm, Rows sample = {});

  // Adds each row's weighted experts to its row of `output`, which may be `input`. Every row has as many assignments,
  // and they are added in the order given, so the other rows cannot change a bit.
  void apply(Cpu& cpu, Rows input, std::span<const Assignment> assignments, Rows output, Memory& memory,
             Scratch<std::byte>& prepared) const;

  size_t count() const { return count_; }
  size_t bytes_each() const { return gate_up_.bytes() + down_.bytes(); }

 private:
  size_t count_;
  Matrix gate_up_, down_;
};

}  // namespace kvell
