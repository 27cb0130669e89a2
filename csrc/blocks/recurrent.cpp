#include "recurrent.h"

#include <cstring>

namespace kvell {

Convolution::Convolution(const Pool& pool, Options options) : options_(std::move(options)), zeros_(options_.channels) {
  const auto& [weights, bias, channels, rates, heads, head_floats, cells] = options_;
  require(channels && weights.size() >= channels && weights.size() % channels == 0 &&
              (bias.empty() || bias.size() == channels),
          "a convolution does not fit its inputs");
  earlier_ = weights.size() / channels - 1;
  require(cells.size() == earlier_ + heads + kRecentRows, "a state does not fit its layout");
  for (size_t i = 0; i < cells.size(); ++i) {
    const bool kept = i < earlier_ + heads;
    const size_t floats = i < earlier_ ? channels : kept ? head_floats : channels + rates;
    require(size_t(cells[i].page) < (kept ? pool.state_pages : pool.recent_pages) && cells[i].offset >= 0 &&
                2 * (cells[i].offset + floats) <= pool.page_elements,
            "a state is outside its pages");
  }
}

float* Convolution::recent(const Step& step, const Span& span, int position) const {
  return step.locate(span, Step::recent, options_.cells[earlier_ + options_.heads + position % kRecentRows]);
}

Convolution::Tokens Convolution::list(const Step& step, Rows inputs, Rows rates) const {
  Tokens tokens;
  for (const Span& span : step.spans()) {
    tokens.firsts.push_back(tokens.all.size());
    for (size_t i = 0; i < earlier_; ++i) {
      tokens.inputs.push_back(span.carry.settled ? step.locate(span, Step::source, options_.cells[i]) : zeros_.data());
    }
    for (int position = span.carry.settled; position < span.start + span.count; ++position) {
      const size_t row = tokens.fresh.size();
      const bool fresh = position >= span.start;
      const float* own = fresh ? inputs[row] : recent(step, span, position);
      if (fresh) tokens.fresh.push_back(tokens.all.size());
      tokens.all.push_back({tokens.inputs.size() - earlier_, fresh ? rates[row] : own + options_.channels});
      tokens.inputs.push_back(own);
    }
  }
  return tokens;
}

void Convolution::apply(const Kernels& kernels, const Tokens& tokens, size_t token, bool silu, float* out) const {
  const float* bias = options_.bias.empty() ? nullptr : options_.bias.data();
  kernels.convolve(&tokens.inputs[tokens.all[token].first_input], options_.weights.data(), bias, earlier_ + 1,
                   options_.channels, silu, out);
}

// In this order, nothing is overwritten before it has been read.
void Convolution::save(const Step& step, const Tokens& tokens, size_t number) const {
  const Span& span = step.span(number);
  const auto [pages, settled, firm] = span.carry;
  if (pages.empty()) return;
  const Tokens::Token* own = &tokens.all[tokens.firsts[number]];
  const float* const* inputs = &tokens.inputs[own->first_input];
  for (size_t i = 0; i < earlier_; ++i) {
    std::memmove(step.locate(span, Step::target, options_.cells[i]), inputs[firm - settled + i],
                 options_.channels * sizeof(float));
  }
  for (int position = std::max(firm, span.start); position < span.start + span.count; ++position) {
    float* rates = std::copy_n(inputs[position - settled + earlier_], options_.channels, recent(step, span, position));
    std::copy_n(own[position - settled].rates, options_.rates, rates);
  }
}

Recurrence::Recurrence(const Packer& packer, Norm norm, std::span<const Weights> inputs, std::span<const Weights> rates,
                       Convolution::Options convolution, const Weights& output, Options options)
    : options_(std::move(options)),
      heads_(options_.step_bias.size()),
      key_width_(options_.key_heads * options_.key_dim),
      convolution_(packer.pool, convolution),
      unit_length_(options_.key_dim) {
  const size_t width = heads_ * options_.value_dim;
  const auto is_rate = [&](const Weights& part) { return part.outputs == heads_ && part.inputs == packer.width; };
  require(key_width_ && width && heads_ % options_.key_heads == 0 && inputs.size() == 4 &&
              inputs[0].inputs == packer.width && inputs[0].outputs == key_width_ && inputs[1].outputs == key_width_ &&
              inputs[2].outputs == width && inputs[3].outputs == width && rates.size() == 1u + is_delta_net() &&
              std::ranges::all_of(rates, is_rate) && options_.decay_rates.size() == heads_ &&
              (is_delta_net() || options_.skip.size() == heads_) &&
              options_.result_norm.gain.size() >= (is_delta_net() ? options_.value_dim : width) &&
              convolution.channels == 2 * key_width_ + width && convolution.rates == rates.size() * heads_ &&
              convolution.heads == heads_ && convolution.head_floats == options_.key_dim * options_.value_dim,
          "recurrent weights do not fit the model's shape");
  Step& step = packer.rehearsal;
  rates_ = packer.pack(rates, Epilogue::store, norm, step.hidden);
  in_ = packer.pack(inputs, Epilogue::store, std::move(norm), step.hidden);
  out_ = packer.pack_result(output, recur(step), width);
}

void Recurrence::run(Step& step) const {
  step.multiply(*out_, recur(step), step.sum());
  step.profile.ran(Profile::output);
}

Rows Recurrence::recur(Step& step) const {
  const Kernels& kernels = step.cpu.kernels;
  const size_t key_dim = options_.key_dim, value_dim = options_.value_dim, width = heads_ * value_dim;
  const size_t channels = convolution_.channels(), spans = step.spans().size();
  const Rows inputs = step.multiply(*in_, step.hidden, step.scratch[0]);
  const Rows rates = step.multiply(*rates_, step.hidden, step.scratch[1]);
  step.profile.ran(Profile::qkv);

  // A row is the queries, keys and values, each head's decay and then its strength, and the heads' results.
  const Convolution::Tokens tokens = convolution_.list(step, inputs, rates);
  const size_t results = round_up(channels + 2 * heads_, 16);
  const Rows mixed = rows_in(step.scratch[2], tokens.all.size(), results + width);
  step.cpu.pool.run(mixed.count, [&](size_t token, int) {
    convolution_.apply(kernels, tokens, token, true, mixed[token]);
    prepare(kernels, tokens.all[token].rates, mixed[token]);
  });

  float* tiles = step.scratch[3].reserve(step.cpu.pool.size() * key_dim * kScanColumns);
  step.cpu.pool.run(spans * (heads_ + 1), [&](size_t task, int thread) {
    const size_t number = task / (heads_ + 1), head = task % (heads_ + 1);
    if (head == heads_) return convolution_.save(step, tokens, number);
    const Span& span = step.span(number);
    const auto [pages, settled, firm] = span.carry;
    float* row = mixed[tokens.firsts[number]];
    const float* query = row + head / (heads_ / options_.key_heads) * key_dim;
    kernels.scan({
        .key_dim = int(key_dim),
        .value_dim = int(value_dim),
        .tokens = span.start + span.count - settled,
        .erases = is_delta_net(),
        .queries = query,
        .keys = query + key_width_,
        .values = row + 2 * key_width_ + head * value_dim,
        .decays = row + channels + head,
        .strengths = row + channels + heads_ + head,
        .stride = mixed.stride,
        .source = settled ? step.locate(span, Step::source, convolution_.head(head)) : nullptr,
        .target = pages.empty() ? nullptr : step.locate(span, Step::target, convolution_.head(head)),
        .firm = firm - settled,
        .results = row + results + head * value_dim,
        .result_stride = mixed.stride,
        .tile = tiles + thread * key_dim * kScanColumns,
    });
  });

  const Rows gated = padded_rows(step.scratch[1], inputs.count, width);
  step.cpu.pool.run(gated.count, [&](size_t row, int) {
    const float* own = mixed[tokens.fresh[row]];
    std::copy_n(own + results, width, gated[row]);
    finish(kernels, own, inputs[row] + channels, gated[row]);
  });
  step.profile.ran(Profile::recurrence);
  return gated;
}

void Recurrence::prepare(const Kernels& kernels, const float* rates, float* mixed) const {
  for (size_t at = 0; is_delta_net() && at < key_width_; at += options_.key_dim) {
    unit_length_.apply(kernels, mixed + at, mixed + key_width_ + at);
  }
  float *decays = mixed + convolution_.channels(), *strengths = decays + heads_;
  for (size_t head = 0; head < heads_; ++head) {
    const double step = softplus(rates[head] + options_.step_bias[head]);
    decays[head] = decay_over(step, options_.decay_rates[head]);
    strengths[head] = is_delta_net() ? sigmoid(rates[heads_ + head]) : float(step);
  }
}

void Recurrence::finish(const Kernels& kernels, const float* mixed, const float* gate, float* result) const {
  const auto& [gain, eps] = options_.result_norm;
  const size_t value_dim = options_.value_dim, width = heads_ * value_dim, group = width / options_.key_heads;
  if (is_delta_net()) {
    for (size_t at = 0; at < width; at += value_dim) kernels.norm_head(result + at, gain.data(), value_dim, eps);
    return kernels.open_gate(result, gate, width, true);
  }
  const float* values = mixed + 2 * key_width_;
  for (size_t head = 0; head < heads_; ++head) {
    const float skip = options_.skip[head];
    for (size_t i = head * value_dim; i < (head + 1) * value_dim; ++i) result[i] += skip * values[i];
  }
  kernels.open_gate(result, gate, width, true);
  for (size_t at = 0; at < width; at += group) kernels.norm_head(result + at, gain.data() + at, group, eps);
}

ShortConvolution::ShortConvolution(const Packer& packer, Norm norm, std::span<const Weights> inputs,
                                   Convolution::Options convolution, const Weights& output)
    : convolution_(packer.pool, convolution) {
  const auto fits = [&](const Weights& part) {
    return part.inputs == packer.width && part.outputs == convolution.channels;
  };
  require(inputs.size() == 3 && std::ranges::all_of(inputs, fits) && !convolution.rates,
          "a convolution's weights do not fit the model's shape");
  in_ = packer.pack(inputs, Epilogue::store, std::move(norm), packer.rehearsal.hidden);
  out_ = packer.pack_result(output, convolve(packer.rehearsal), convolution.channels);
}

void ShortConvolution::run(Step& step) const {
  step.multiply(*out_, convolve(step), step.sum());
  step.profile.ran(Profile::output);
}

Rows ShortConvolution::convolve(Step& step) const {
  const size_t channels = convolution_.channels();
  const auto multiply = [=](float* __restrict x, const float* __restrict factors) {
    for (size_t i = 0; i < channels; ++i) x[i] *= factors[i];
  };
  const Rows inputs = step.multiply(*in_, step.hidden, step.scratch[0]);
  step.profile.ran(Profile::qkv);
  step.cpu.pool.run(inputs.count, [&](size_t row, int) { multiply(inputs[row], inputs[row] + channels); });
  const Convolution::Tokens tokens = convolution_.list(step, inputs, inputs);
  const Rows result = padded_rows(step.scratch[1], inputs.count, channels);
  step.cpu.pool.run(result.count, [&](size_t row, int) {
    convolution_.apply(step.cpu.kernels, tokens, tokens.fresh[row], false, result[row]);
    multiply(result[row], inputs[row] + 2 * channels);
  });
  step.cpu.pool.run(step.spans().size(), [&](size_t span, int) { convolution_.save(step, tokens, span); });
  step.profile.ran(Profile::recurrence);
  return result;
}

}  // namespace kvell
