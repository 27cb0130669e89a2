#include "decoder.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "balance.h"

namespace kvell {
namespace {

constexpr size_t kRowsPerTask = 32;
constexpr size_t kLogitRows = 64;  // a scored prompt needs logits for every row; take them this many at a time
constexpr size_t kCopyBytes = 2 << 20;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// One layer of the pool, through each span's page table.
class PagedLayer : public KvSource {
 public:
  PagedLayer(const Pool& pool, const AttentionShape& shape, int layer, std::span<const Span> spans)
      : KvSource(DType::f16, false),
        head_elements_(head_page_elements(shape.head_dim)),
        page_elements_(pool.page_elements),
        base_(pool.data + size_t(layer) * shape.kv_heads * head_elements_),
        spans_(spans) {}

  Half* locate(const Span& span, int kv_head, int page) const {
    return base_ + span.pages[page] * page_elements_ + kv_head * head_elements_;
  }
  const void* head_page(int sequence, int kv_head, int page, void*) const override {
    return locate(spans_[sequence], kv_head, page);
  }

 private:
  size_t head_elements_, page_elements_;
  Half* base_;
  std::span<const Span> spans_;
};

}  // namespace

Decoder::Decoder(Cpu& cpu, const AttentionShape& shape, Rope rope, std::optional<Format> format,
                 const Weights& embedding)
    : cpu_(cpu), shape_(shape), rope_(std::move(rope)), format_(format), embedding_(embedding), attender_(cpu, shape) {
  require(shape.heads > 0 && shape.kv_heads > 0 && shape.heads % shape.kv_heads == 0, "kv_heads must divide heads");
  require(shape.head_dim > 0 && 2 * rope_.frequencies.size() <= size_t(shape.head_dim), "RoPE is wider than a head");
  // Copied, so that overwriting the checkpoint cannot disturb a running server.
  const size_t bytes = embedding.outputs * embedding.inputs * size_of(embedding.type);
  std::byte* copy = arena_.take(bytes);
  cpu_.pool.run(divide_up(bytes, kCopyBytes), [&](size_t task, int) {
    const size_t at = task * kCopyBytes;
    std::memcpy(copy + at, static_cast<const std::byte*>(embedding.data) + at, std::min(kCopyBytes, bytes - at));
  });
  embedding_.data = copy;

  if (!format) return;
  rehearsal_.tokens = typical_tokens(embedding.outputs, kPageTokens);
  rehearsal_.kv.resize(layer_elements());
  rehearsal_.spans = {{rehearsal_.tokens, {&rehearsal_.page, 1}, 0, kPageTokens, 0, nullptr}};
  rehearsal_.hidden = begin(rehearsal_.spans);
}

void Decoder::add_dense(Norm norm, std::span<const Weights> in, const Weights& out, int layer, AttentionOptions options,
                        std::optional<Norm> after) {
  require(!head_, "the head comes last");
  require(!after || after->gain.size() == round_up(embedding_.inputs, kBlock), "a norm does not fit the model's shape");
  const Rows hidden = rehearsal_.hidden;
  Matrix first(cpu_, arena_, in, format_, layer < 0 ? Epilogue::gate : Epilogue::store, std::move(norm), hidden);
  Rows wide = rows_in(wide_, hidden.count, first.outputs());
  first.multiply(cpu_, hidden, wide, prepared_);
  if (layer >= 0) wide = attend(0, options, wide, rehearsal_.spans, {rehearsal_.kv.data(), 1, layer_elements()});
  Matrix second(cpu_, arena_, {&out, 1}, format_, after ? Epilogue::store : Epilogue::add, {}, wide);
  Dense block{std::move(first), std::move(second), layer, std::move(options), std::move(after)};
  add_result(block, wide, hidden);
  blocks_.push_back(std::move(block));
}

void Decoder::add_attention(Norm norm, const Weights& query, const Weights& key, const Weights& value,
                            const Weights& output, AttentionOptions options, std::optional<Norm> after) {
  const size_t width = size_t(shape_.heads) * shape_.head_dim, kv_width = size_t(shape_.kv_heads) * shape_.head_dim;
  const auto fits_a_head = [&](const std::optional<Norm>& n) {
    return !n || n->gain.size() >= size_t(shape_.head_dim);
  };
  require(query.outputs == width && key.outputs == kv_width && value.outputs == kv_width && output.inputs == width &&
              query.inputs == embedding_.inputs && output.outputs == embedding_.inputs &&
              fits_a_head(options.query_norm) && fits_a_head(options.key_norm) && options.window >= 0,
          "attention weights do not fit the model's shape");
  const Weights fused[] = {query, key, value};
  add_dense(std::move(norm), fused, output, layers_, std::move(options), std::move(after));
  ++layers_;
}

void Decoder::add_gated_mlp(Norm norm, const Weights& gate, const Weights& up, const Weights& down,
                            std::optional<Norm> after) {
  require(gate.inputs == embedding_.inputs && down.inputs == gate.outputs && down.outputs == embedding_.inputs,
          "MLP weights do not fit the model's shape");
  const Weights fused[] = {gate, up};
  add_dense(std::move(norm), fused, down, -1, {}, std::move(after));
}

// The router keeps its precision: it is small, and a near tie decides a whole expert.
void Decoder::add_experts(Norm norm, const Weights& router, std::span<const Weights> gate_up,
                          std::span<const Weights> down, int chosen, bool renormalize) {
  require(!head_, "the head comes last");
  require(chosen > 0 && size_t(chosen) <= down.size() && router.outputs == down.size() &&
              gate_up.size() == 2 * down.size() && router.inputs == embedding_.inputs &&
              gate_up[0].inputs == embedding_.inputs,
          "expert weights do not fit the model's shape");
  Routed block{Matrix(cpu_, arena_, {&router, 1}, {}, Epilogue::store, norm),
               Experts(cpu_, arena_, gate_up, down, format_, norm, rehearsal_.hidden), size_t(chosen), renormalize};
  mix_experts(block, rehearsal_.hidden);
  blocks_.push_back(std::move(block));
}

void Decoder::set_head(Norm norm, const Weights& head) {
  require(head.inputs == embedding_.inputs && head.outputs == embedding_.outputs,
          "the head does not fit the embedding");
  // An error in the head goes straight into the logits, so it never has fewer than 8 bits.
  const std::optional<Format> format = format_ == Format::int4 ? Format::int8 : format_;
  head_.emplace(cpu_, arena_, std::span(&head, 1), format, Epilogue::store, std::move(norm), rehearsal_.hidden);
  rehearsal_ = {};
  profile_ = {};
  samplers_.clear();
  for (int thread = 0; thread < cpu_.pool.size(); ++thread) samplers_.emplace_back(cpu_.kernels, head.outputs);
}

size_t Decoder::weight_bytes() const {
  size_t bytes = head_ ? head_->bytes() : 0;
  for (const auto& block : blocks_) {
    if (const auto* dense = std::get_if<Dense>(&block)) bytes += dense->in.bytes() + dense->out.bytes();
    if (const auto* routed = std::get_if<Routed>(&block))
      bytes += routed->router.bytes() + routed->chosen * routed->experts.bytes_each();
  }
  return bytes;
}

void Decoder::check(const Span& span, const Pool& pool) const {
  require(span.start >= 0 && span.count > 0 && span.outputs >= 0 && span.outputs <= span.count, "a span is malformed");
  const size_t end = size_t(span.start) + span.count, pages = divide_up(end, kPageTokens);
  require(end <= span.tokens.size() && pages <= span.pages.size(), "a span reaches past its tokens or pages");
  const auto below = [](size_t limit) { return [=](int32_t index) { return size_t(index) < limit; }; };
  const auto known = below(embedding_.outputs);
  require(std::ranges::all_of(span.pages.first(pages), below(pool.pages)), "a page is outside the pool");
  require(std::ranges::all_of(span.tokens, known), "a token is outside the vocabulary");
  require(span.masks.size() % mask_words() == 0 && span.masks.size() <= span.outputs * mask_words(),
          "a span's masks do not fit");
  if (!span.outputs) return;
  const Sampling* sampling = span.sampling;
  require(sampling && size_t(sampling->prompt_tokens) <= span.tokens.size(), "a span with outputs needs its prompt");
  require(std::ranges::all_of(sampling->stop_tokens, known) &&
              std::ranges::all_of(sampling->logit_bias, known, &Bias::token),
          "a stop or biased token is outside the vocabulary");
}

std::vector<Prediction> Decoder::step(std::span<const Span> spans, const Pool& pool, std::span<float> logits) {
  require(head_ && layers_, "the model needs a head and an attention layer");
  require(pool.page_elements == layers_ * layer_elements(), "the pool's pages do not fit the model");
  size_t outputs = 0;
  for (const Span& span : spans) check(span, pool), outputs += span.outputs;
  require(logits.empty() || logits.size() == outputs * head_->outputs(), "the logits do not fit the spans");

  profile_.start();
  Rows hidden = begin(spans);
  profile_.ran(Profile::embed);
  for (const auto& any : blocks_) {
    if (!hidden.count) break;
    if (const auto* routed = std::get_if<Routed>(&any)) {
      mix_experts(*routed, hidden);
      profile_.ran(Profile::experts);
      continue;
    }
    const Dense& block = std::get<Dense>(any);
    Rows wide = rows_in(wide_, hidden.count, block.in.outputs());
    block.in.multiply(cpu_, hidden, wide, prepared_);
    profile_.ran(block.layer >= 0 ? Profile::qkv : Profile::gate_up);
    if (block.layer >= 0) wide = attend(block.layer, block.options, wide, spans, pool);
    // Once the last layer's KV is stored, a row that predicts nothing has done its work.
    if (block.layer == layers_ - 1) keep_output_rows({&hidden, &wide});
    add_result(block, wide, hidden);
    profile_.ran(block.layer >= 0 ? Profile::output : Profile::down);
  }
  return predict(hidden, logits);
}

Rows Decoder::begin(std::span<const Span> spans) {
  std::vector<SequenceLengths> lengths;
  tokens_.clear();
  for (const Span& span : spans) {
    lengths.push_back({span.count, span.start + span.count});
    for (int i = 0; i < span.count; ++i) tokens_.push_back({&span, span.start + i});
  }
  attender_.plan(lengths);
  prepare_angles();
  return embed();
}

void Decoder::add_result(const Dense& block, Rows wide, Rows hidden) {
  const size_t width = embedding_.inputs;
  const Rows result = block.after ? rows_in(result_, hidden.count, width) : hidden;
  block.out.multiply(cpu_, wide, result, prepared_);
  if (!block.after) return;
  cpu_.pool.run(hidden.count, [&](size_t row, int) {
    const float factor = cpu_.kernels.inverse_rms(result[row], width, block.after->eps);
    cpu_.kernels.scale_row(result[row], block.after->gain.data(), width, factor, result[row]);
    cpu_.kernels.add_scaled(result[row], width, 1, hidden[row]);
  });
}

void Decoder::mix_experts(const Routed& block, Rows hidden) {
  const Rows logits = rows_in(wide_, hidden.count, block.router.outputs());
  block.router.multiply(cpu_, hidden, logits, prepared_);
  assignments_.resize(hidden.count * block.chosen);
  cpu_.pool.run(hidden.count, [&](size_t row, int) {
    const std::span chosen(&assignments_[row * block.chosen], block.chosen);
    choose_experts(cpu_.kernels, logits[row], block.experts.count(), block.renormalize, chosen);
  });
  block.experts.apply(cpu_, hidden, assignments_, hidden, expert_memory_, prepared_);
}

Rows Decoder::embed() {
  const size_t width = embedding_.inputs, row_bytes = width * size_of(embedding_.type);
  const Rows hidden = rows_in(hidden_, tokens_.size(), width);
  for (size_t row = 0; row < hidden.count; ++row) {
    const int32_t id = tokens_[row].span->tokens[tokens_[row].position];
    cpu_.kernels.widen(static_cast<const std::byte*>(embedding_.data) + id * row_bytes, embedding_.type, width,
                       hidden[row]);
    for (size_t i = 0; embedding_.gain != 1 && i < width; ++i) hidden[row][i] *= embedding_.gain;
    std::fill(hidden[row] + width, hidden[row + 1], 0.0f);
  }
  return hidden;
}

// Per row, the cosines and then the sines. The angle is rounded to float32, as it is when models are trained.
void Decoder::prepare_angles() {
  const size_t pairs = rope_.frequencies.size();
  float* out = angles_.reserve(tokens_.size() * 2 * pairs);
  for (const Token& token : tokens_) {
    for (size_t i = 0; i < pairs; ++i) {
      const double angle = float(token.position) * rope_.frequencies[i];
      out[i] = float(std::cos(angle)) * rope_.gain;
      out[pairs + i] = float(std::sin(angle)) * rope_.gain;
    }
    out += 2 * pairs;
  }
}

// New K and V go to the pool first and are read back rounded, so a cached and a fresh token look alike.
Rows Decoder::attend(int layer, const AttentionOptions& options, Rows qkv, std::span<const Span> spans,
                     const Pool& pool) {
  const PagedLayer pages(pool, shape_, layer, spans);
  const int kv_heads = shape_.kv_heads, group = shape_.heads / kv_heads, pairs = rope_.frequencies.size();
  const size_t head_dim = shape_.head_dim, width = shape_.heads * head_dim;
  cpu_.pool.run(divide_up(qkv.count, kRowsPerTask) * kv_heads, [&](size_t task, int) {
    const size_t kv_head = task % kv_heads, first = task / kv_heads * kRowsPerTask;
    for (size_t row = first; row < std::min(qkv.count, first + kRowsPerTask); ++row) {
      const float* cos = angles_.data() + row * 2 * pairs;
      const auto prepare = [&](float* head, const std::optional<Norm>& norm) {
        if (norm) cpu_.kernels.norm_head(head, norm->gain.data(), head_dim, norm->eps);
        cpu_.kernels.rotate(head, cos, cos + pairs, pairs, rope_.interleaved);
      };
      float* key = qkv[row] + width + kv_head * head_dim;
      for (int i = 0; i < group; ++i) prepare(qkv[row] + (kv_head * group + i) * head_dim, options.query_norm);
      prepare(key, options.key_norm);
      const Token& token = tokens_[row];
      cpu_.kernels.store_kv(key, key + kv_heads * head_dim, head_dim, token.position % kPageTokens,
                            pages.locate(*token.span, kv_head, token.position / kPageTokens));
    }
  });
  profile_.ran(Profile::store_kv);

  const Rows attended = rows_in(attended_, qkv.count, width);
  for (size_t row = 0; row < attended.count; ++row) std::fill(attended[row] + width, attended[row + 1], 0.0f);
  attender_.run(qkv.data, qkv.stride, pages, attended.data, attended.stride, options.window);
  profile_.ran(Profile::attention);
  return attended;
}

void Decoder::keep_output_rows(std::initializer_list<Rows*> buffers) {
  size_t kept = 0;
  for (size_t row = 0; row < tokens_.size(); ++row) {
    const Span& span = *tokens_[row].span;
    if (tokens_[row].position < span.start + span.count - span.outputs) continue;
    for (Rows* rows : buffers) std::memmove((*rows)[kept], (*rows)[row], rows->stride * sizeof(float));
    tokens_[kept++] = tokens_[row];
  }
  tokens_.resize(kept);
  for (Rows* rows : buffers) rows->count = kept;
}

std::vector<Prediction> Decoder::predict(Rows hidden, std::span<float> copy) {
  std::vector<Prediction> predictions(hidden.count);
  for (size_t first = 0; first < hidden.count; first += kLogitRows) {
    const Rows logits = rows_in(logits_, std::min(kLogitRows, hidden.count - first), head_->outputs());
    head_->multiply(cpu_, {hidden[first], logits.count, hidden.stride}, logits, prepared_);
    profile_.ran(Profile::head);
    cpu_.pool.run(logits.count, [&](size_t row, int thread) {
      if (!copy.empty()) std::copy_n(logits[row], head_->outputs(), &copy[(first + row) * head_->outputs()]);
      const auto [span, position] = tokens_[first + row];
      const size_t from_end = (span->start + span->count - position) * mask_words();
      const uint32_t* allowed = from_end <= span->masks.size() ? span->masks.last(from_end).data() : nullptr;
      predictions[first + row] =
          samplers_[thread].predict(logits[row], *span->sampling, span->tokens.data(), position + 1, allowed);
    });
    profile_.ran(Profile::sample);
  }
  return predictions;
}

}  // namespace kvell
