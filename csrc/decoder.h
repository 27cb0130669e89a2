// Replays a model's op list (backends/program.py) for one step's spans, from token ids to sampled tokens.
#pragma once

#include <variant>

#include "attend.h"
#include "experts.h"
#include "profile.h"
#include "sampler.h"

namespace kvell {

// Computes positions [start, start + count) of one sequence. The last `outputs` of them predict their next token.
struct Span {
  std::span<const int32_t> tokens;  // the sequence from position 0
  std::span<const int32_t> pages;
  int start, count, outputs;
  const Sampling* sampling;
  std::span<const uint32_t> masks =
      {};  // for none, some or all of the last outputs: a bit per token that may be sampled
};

struct Rope {
  std::vector<float> frequencies;
  float gain;
  bool interleaved;
};

// How an attention block differs from the plainest.
struct AttentionOptions {
  std::optional<Norm> query_norm = {}, key_norm = {};  // of each head, before RoPE
  int window = 0;                                      // keys that a query sees; 0 for all
};

// The KV pool, [pages][layers][kv_heads] of head pages. The caller owns it.
struct Pool {
  Half* data;
  size_t pages, page_elements;
};

class Decoder {
 public:
  Decoder(Cpu& cpu, const AttentionShape& shape, Rope rope, std::optional<Format> format, const Weights& embedding);

  // Each packs its weights, which are not needed afterwards. The head comes last.
  // A block's result goes through `after`, if there is one, on its way into the residual stream.
  void add_attention(Norm norm, const Weights& query, const Weights& key, const Weights& value, const Weights& output,
                     AttentionOptions options = {}, std::optional<Norm> after = {});
  void add_gated_mlp(Norm norm, const Weights& gate, const Weights& up, const Weights& down,
                     std::optional<Norm> after = {});
  void add_experts(Norm norm, const Weights& router, std::span<const Weights> gate_up, std::span<const Weights> down,
                   int chosen, bool renormalize);
  void set_head(Norm norm, const Weights& head);

  // One prediction per output row, in order. Throws, before writing anything, if an index is out of range.
  // Unless it is empty, `logits` [output rows][vocabulary] gets the rows' logits too.
  std::vector<Prediction> step(std::span<const Span> spans, const Pool& pool, std::span<float> logits = {});

  Cpu& cpu() const { return cpu_; }
  const Profile& profile() const { return profile_; }
  size_t weight_bytes() const;  // that a step of one token reads

 private:
  // Attention and a plain MLP both widen the residual stream with `in`, and add to it with `out`.
  struct Dense {
    Matrix in, out;
    int layer;  // of the KV page, or -1 for an MLP
    AttentionOptions options;
    std::optional<Norm> after;
  };
  struct Routed {
    Matrix router;
    Experts experts;
    size_t chosen;
    bool renormalize;
  };
  struct Token {
    const Span* span;
    int position;
  };
  // One page of tokens that runs through each block as it is added, to show the next matrix its inputs (balance.h).
  struct Rehearsal {
    std::vector<int32_t> tokens;
    int32_t page = 0;
    std::vector<Half> kv;  // one layer
    std::vector<Span> spans;
    Rows hidden{};
  };

  size_t layer_elements() const { return shape_.kv_heads * head_page_elements(shape_.head_dim); }
  size_t mask_words() const { return divide_up(embedding_.outputs, 32); }
  void add_dense(Norm norm, std::span<const Weights> in, const Weights& out, int layer, AttentionOptions options,
                 std::optional<Norm> after);
  void add_result(const Dense& block, Rows wide, Rows hidden);
  void mix_experts(const Routed& block, Rows hidden);
  Rows begin(std::span<const Span> spans);
  void check(const Span& span, const Pool& pool) const;
  Rows embed();
  void prepare_angles();
  Rows attend(int layer, const AttentionOptions& options, Rows qkv, std::span<const Span> spans, const Pool& pool);
  void keep_output_rows(std::initializer_list<Rows*> buffers);
  std::vector<Prediction> predict(Rows hidden, std::span<float> copy);

  Cpu& cpu_;
  AttentionShape shape_;
  Rope rope_;
  std::optional<Format> format_;
  Arena arena_;
  Weights embedding_;  // a copy in the arena, in the checkpoint's precision
  std::vector<std::variant<Dense, Routed>> blocks_;
  std::optional<Matrix> head_;
  int layers_ = 0;
  Rehearsal rehearsal_;

  Profile profile_;
  Attender attender_;
  std::vector<Sampler> samplers_;  // per thread
  std::vector<Token> tokens_;      // per row of the running step
  Scratch<float> hidden_, wide_, attended_, result_, angles_, logits_;
  std::vector<Assignment> assignments_;
  Experts::Memory expert_memory_;
  Scratch<std::byte> prepared_;
};

}  // namespace kvell
