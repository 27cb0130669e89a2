// The blocks that carry a state from one token to the next, in float32.
#pragma once

#include "../delta_net.h"
#include "block.h"

namespace kvell {

// A causal convolution, and the inputs to it that a sequence's state keeps.
class Convolution {
 public:
  struct Options {
    std::vector<float> weights, bias;  // [taps][channels]; and [channels], or empty
    size_t channels, rates, heads, head_floats;
    std::vector<Cell> cells;  // the earlier inputs, the heads, and the recent rows
  };
  // The tokens that a step takes through the state: for each span, the recent ones to replay and then its own.
  struct Tokens {
    struct Token {
      size_t first_input;  // of its taps
      const float* rates;
    };
    std::vector<const float*> inputs;
    std::vector<Token> all;
    std::vector<size_t> firsts;  // per span, in `all`
    std::vector<size_t> fresh;   // per row of the step, in `all`
  };

  Convolution(const Pool& pool, Options options);

  // `inputs` and `rates` have the step's rows.
  Tokens list(const Step& step, Rows inputs, Rows rates) const;
  void apply(const Kernels& kernels, const Tokens& tokens, size_t token, bool silu, float* out) const;
  // Overwrites what `apply` reads of this span.
  void save(const Step& step, const Tokens& tokens, size_t span) const;

  size_t channels() const { return options_.channels; }
  Cell head(size_t number) const { return options_.cells[earlier_ + number]; }

 private:
  float* recent(const Step& step, const Span& span, int position) const;

  Options options_;
  size_t earlier_;
  std::vector<float> zeros_;
};

// Both the gated delta net and Mamba2.
class Recurrence final : public Block {
 public:
  struct Options {
    size_t key_heads, key_dim, value_dim;
    std::vector<float> step_bias, decay_rates;
    std::vector<float> skip;  // empty for a delta net
    Norm result_norm;
  };

  // `inputs` is queries, keys, values and gate. `rates` is the steps, and for a delta net the strengths too.
  Recurrence(const Packer& packer, Norm norm, std::span<const Weights> inputs, std::span<const Weights> rates,
             Convolution::Options convolution, const Weights& output, Options options);

  void run(Step& step) const override;
  size_t weight_bytes() const override { return in_->bytes() + rates_->bytes() + out_->bytes(); }
  bool stores() const override { return true; }

 private:
  bool is_delta_net() const { return options_.skip.empty(); }
  Rows recur(Step& step) const;
  void prepare(const Kernels& kernels, const float* rates, float* mixed) const;
  void finish(const Kernels& kernels, const float* mixed, const float* gate, float* result) const;

  Options options_;
  size_t heads_, key_width_;
  Convolution convolution_;
  UnitLength unit_length_;
  std::optional<Matrix> in_, rates_, out_;
};

class ShortConvolution final : public Block {
 public:
  // `inputs` is the two factors, and the gate.
  ShortConvolution(const Packer& packer, Norm norm, std::span<const Weights> inputs, Convolution::Options convolution,
                   const Weights& output);

  void run(Step& step) const override;
  size_t weight_bytes() const override { return in_->bytes() + out_->bytes(); }
  bool stores() const override { return true; }

 private:
  Rows convolve(Step& step) const;

  Convolution convolution_;
  std::optional<Matrix> in_, out_;
};

}  // namespace kvell
