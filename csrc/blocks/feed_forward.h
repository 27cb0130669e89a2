// The blocks that take each token by itself.
#pragma once

#include "block.h"

namespace kvell {

class GatedMlp final : public Block {
 public:
  // `gate_up` is both, or only the second for relu².
  GatedMlp(const Packer& packer, Norm norm, std::span<const Weights> gate_up, const Weights& down,
           Activation activation = {}, std::optional<Weights> share = {});

  void run(Step& step) const override;
  size_t weight_bytes() const override { return in_->bytes() + out_->bytes() + (share_ ? share_->bytes() : 0); }

 private:
  Rows widen(Step& step) const;

  std::optional<Matrix> in_, share_, out_;
};

class RoutedExperts final : public Block {
 public:
  // `gate_up` and `down` are as for Experts. `around` is empty, or the matrices before and after them.
  RoutedExperts(const Packer& packer, Norm router_norm, const Weights& router, size_t chosen, Routing routing,
                Norm norm, std::span<const Weights> gate_up, std::span<const Weights> down, Activation activation,
                std::span<const Weights> around = {});

  void run(Step& step) const override;
  size_t weight_bytes() const override;

 private:
  Rows mix(Step& step) const;

  size_t chosen_;
  Routing routing_;
  std::optional<Matrix> router_, narrow_, widen_;
  std::optional<Experts> experts_;
};

class LayerEmbedding final : public Block {
 public:
  // These stay borrowed: the model's embedding, and the table of which this layer has some columns.
  struct Tables {
    Weights embedding, own;
    size_t first_column;
  };

  LayerEmbedding(const Packer& packer, const Tables& tables, const Weights& projection, Norm projection_norm,
                 const Weights& gate, const Weights& output, Activation activation);

  void run(Step& step) const override;
  size_t weight_bytes() const override { return projection_->bytes() + gate_->bytes() + out_->bytes(); }

 private:
  Rows embed(Step& step) const { return step.look_up(tables_.embedding, 0, tables_.embedding.inputs, step.scratch[0]); }
  Rows gated(Step& step) const;

  Tables tables_;
  Norm projection_norm_;
  Activation activation_;
  std::optional<Matrix> projection_, gate_, out_;
};

class Join final : public Block {
 public:
  Join(const Packer& packer, Norm norm, Norm given_norm, const Weights& output);

  void run(Step& step) const override { step.multiply(*out_, joined(step), step.hidden); }
  size_t weight_bytes() const override { return out_->bytes(); }

 private:
  Rows joined(Step& step) const;

  Norm norm_, given_norm_;
  size_t width_;
  std::optional<Matrix> out_;
};

class Scale final : public Block {
 public:
  Scale(const Packer& packer, float gain) : gain_(gain) { run(packer.rehearsal); }
  void run(Step& step) const override;

 private:
  float gain_;
};

// The blocks between these two all read the same input. Their results are summed apart, perhaps normed, and then added.
class OpenSum final : public Block {
 public:
  explicit OpenSum(const Packer& packer) { run(packer.rehearsal); }
  void run(Step& step) const override { step.open_sum(); }
};

class CloseSum final : public Block {
 public:
  CloseSum(const Packer& packer, std::optional<Norm> norm);
  void run(Step& step) const override;

 private:
  std::optional<Norm> norm_;
  size_t width_;
};

}  // namespace kvell
