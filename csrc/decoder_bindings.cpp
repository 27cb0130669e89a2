// The native side of backends/cpu.py. The GIL is released for all real work.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "decoder.h"
#include "repeat.h"

namespace kvell {
namespace {

template <class T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using AnyMatrix = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using PoolArray = nb::ndarray<uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using LogitArray = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using LinearArgument = std::tuple<AnyMatrix, std::optional<Vector<float>>, float>;
using NormArgument = std::pair<Vector<float>, float>;
using SpanArgument =
    std::tuple<Vector<int32_t>, Vector<int32_t>, int, int, int, nb::handle, std::optional<Vector<uint32_t>>>;

template <class T>
std::span<const T> view(const Vector<T>& vector) {
  return {vector.data(), vector.size()};
}

Weights weights(const LinearArgument& linear) {
  const auto& [matrix, bias, gain] = linear;
  if (bias && bias->size() != matrix.shape(0)) throw nb::value_error("a bias does not fit its matrix");
  return {matrix.data(),   float_type(matrix.dtype()),    matrix.shape(0),
          matrix.shape(1), bias ? bias->data() : nullptr, gain};
}

Norm norm(const NormArgument& argument) { return {view(argument.first), argument.second}; }

std::vector<Weights> weights(const std::vector<LinearArgument>& linears) {
  std::vector<Weights> all;
  for (const LinearArgument& linear : linears) all.push_back(weights(linear));
  return all;
}

std::optional<Norm> norm(const std::optional<NormArgument>& argument) {
  return argument ? std::optional(norm(*argument)) : std::nullopt;
}

std::optional<Format> format_named(const std::string& quant) {
  if (quant == "int8") return Format::int8;
  if (quant == "int4") return Format::int4;
  if (quant == "none") return std::nullopt;
  throw nb::value_error("unknown quantisation");
}

template <class Work>
auto without_gil(Cpu& cpu, Work work) {
  const nb::gil_scoped_release release;
  const Cpu::Turn turn(cpu);
  return work();
}

nb::list step(Decoder& decoder, const std::vector<SpanArgument>& arguments, const PoolArray& pages,
              const std::optional<LogitArray>& logits) {
  std::vector<Span> spans;
  for (const auto& [tokens, table, start, count, outputs, sampling, masks] : arguments) {
    spans.push_back({view(tokens), view(table), start, count, outputs, nb::cast<const Sampling*>(sampling)});
    if (masks) spans.back().masks = view(*masks);
  }
  const Pool pool{reinterpret_cast<Half*>(pages.data()), pages.shape(0), pages.shape(1) / sizeof(Half)};
  const std::span<float> rows = logits ? std::span(logits->data(), logits->size()) : std::span<float>();
  const std::vector<Prediction> predictions =
      without_gil(decoder.cpu(), [&] { return decoder.step(spans, pool, rows); });

  nb::list by_span;
  const Prediction* next = predictions.data();
  for (const Span& span : spans) {
    nb::list rows;
    for (int i = 0; i < span.outputs; ++i, ++next) {
      rows.append(nb::make_tuple(next->token, next->logprob, nb::tuple(nb::cast(next->top))));
    }
    by_span.append(rows);
  }
  return by_span;
}

nb::dict op_seconds(Decoder& decoder) {
  const Profile profile = without_gil(decoder.cpu(), [&] { return decoder.profile(); });
  nb::dict seconds;
  for (int op = 0; op < Profile::kOps; ++op) seconds[Profile::kNames[op]] = profile.seconds[op];
  return seconds;
}

}  // namespace

void bind_decoder(nb::module_& module) {
  using namespace nb::literals;
  using MaybeNorm = const std::optional<NormArgument>&;
  using Linears = const std::vector<LinearArgument>&;
  using Linear = const LinearArgument&;

  const auto some = nb::arg();
  const auto maybe = nb::arg().none();

  module.def("find_repeat", [](const Vector<int32_t>& tokens, size_t count, size_t longest) {
    const Repeat repeat = find_repeat(view(tokens).first(std::min(count, tokens.size())), longest);
    return std::pair(repeat.end, repeat.length);
  });

  nb::class_<Sampling>(module, "Sampling")
      .def(
          "__init__",
          [](Sampling* self, uint64_t seed, int prompt_tokens, float temperature, float top_p, float min_p, int top_k,
             float repetition, float presence, float frequency, const Vector<uint64_t>& biases, int min_tokens,
             const Vector<int32_t>& stops, int logprobs, int prompt_logprobs) {
            const std::span bias(reinterpret_cast<const Bias*>(biases.data()), biases.size());
            new (self)
                Sampling{seed,     prompt_tokens, temperature, top_p,      min_p,       top_k,    repetition,
                         presence, frequency,     bias,        min_tokens, view(stops), logprobs, prompt_logprobs};
          },
          "seed"_a, "prompt_tokens"_a, "temperature"_a, "top_p"_a, "min_p"_a, "top_k"_a, "repetition_penalty"_a,
          "presence_penalty"_a, "frequency_penalty"_a, "logit_bias"_a.noconvert(), "min_tokens"_a,
          "stop_tokens"_a.noconvert(), "logprobs"_a, "prompt_logprobs"_a, nb::keep_alive<1, 11>(),
          nb::keep_alive<1, 13>());

  nb::class_<Decoder>(module, "Decoder")
      .def(
          "__init__",
          [](Decoder* self, Cpu& cpu, const std::string& quant, Linear embedding, int heads, int kv_heads, int head_dim,
             float scale, const Vector<float>& frequencies, float gain, bool interleaved) {
            const Rope rope{{view(frequencies).begin(), view(frequencies).end()}, gain, interleaved};
            const Weights table = weights(embedding);
            without_gil(cpu, [&] {
              new (self) Decoder(cpu, {heads, kv_heads, head_dim, scale}, rope, format_named(quant), table);
            });
          },
          nb::keep_alive<1, 2>())
      .def(
          "add_attention",
          [](Decoder& self, const NormArgument& n, Linear query, Linear key, Linear value, Linear output, int window,
             MaybeNorm query_norm, MaybeNorm key_norm, MaybeNorm after) {
            without_gil(self.cpu(), [&] {
              self.add_attention(norm(n), weights(query), weights(key), weights(value), weights(output),
                                 {norm(query_norm), norm(key_norm), window}, norm(after));
            });
          },
          some, some, some, some, some, some, maybe, maybe, maybe)
      .def(
          "add_gated_mlp",
          [](Decoder& self, const NormArgument& n, Linear gate, Linear up, Linear down, MaybeNorm after) {
            without_gil(self.cpu(),
                        [&] { self.add_gated_mlp(norm(n), weights(gate), weights(up), weights(down), norm(after)); });
          },
          some, some, some, some, maybe)
      .def("add_experts",
           [](Decoder& self, const NormArgument& n, Linear router, Linears gate_up, Linears down, int chosen,
              bool renormalize) {
             without_gil(self.cpu(), [&] {
               self.add_experts(norm(n), weights(router), weights(gate_up), weights(down), chosen, renormalize);
             });
           })
      .def("set_head", [](Decoder& self, const NormArgument& n,
                          Linear head) { without_gil(self.cpu(), [&] { self.set_head(norm(n), weights(head)); }); })
      .def("step", step, "spans"_a, "pool"_a, "logits"_a.noconvert() = nb::none())
      .def("op_seconds", op_seconds)
      .def_prop_ro("weight_bytes", &Decoder::weight_bytes);
}

}  // namespace kvell
