// The native side of kvell.ops: the engine's kernels, on arrays that the caller lays out.
// Python explains bad arguments. The checks here only keep every access in bounds.
#include <climits>
#include <cstring>

#include "attend.h"
#include "bindings.h"
#include "delta_net.h"
#include "experts.h"
#include "sampler.h"

namespace kvell {
namespace {

template <class T, size_t Rank>
using Dense = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
using Indexes = Dense<const int64_t, 1>;
using Pages = nb::ndarray<nb::ro, nb::ndim<4>, nb::device::cpu>;  // [page][slot][KV head][channel], any strides
using Logits = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using Stack = nb::ndarray<nb::ro, nb::ndim<3>, nb::c_contig, nb::device::cpu>;  // [expert][outputs][inputs]

constexpr int64_t kLongestSequence = INT_MAX - kSegmentTokens;

void require(bool condition) {
  if (!condition) throw nb::value_error("the arguments do not fit each other");
}

bool all_below(const Indexes& indexes, size_t limit) {
  return std::all_of(indexes.data(), indexes.data() + indexes.size(), [&](int64_t i) { return size_t(i) < limit; });
}

// Copies 32 positions at a time from the caller's pages, of any size, into a head page. T is an element's bits.
template <class T>
class GatheredPages final : public KvSource {
 public:
  GatheredPages(const Pages& keys, const Pages& values, std::span<const SequenceLengths> lengths,
                std::span<const int64_t* const> tables)
      : KvSource(float_type(keys.dtype()), true), keys_(keys), values_(values), lengths_(lengths), tables_(tables) {}

  HeadPage head_page(int sequence, int kv_head, int page, void* scratch) const override {
    const size_t head_dim = keys_.shape(3), page_size = keys_.shape(1), first = size_t(page) * kPageTokens;
    const size_t count = std::min<size_t>(kPageTokens, lengths_[sequence].keys - first);
    T *value_rows = static_cast<T*>(scratch), *key_columns = value_rows + kPageTokens * head_dim;
    // The kernel computes on whole vectors before it masks, and should not meet uninitialised memory.
    if (count < kPageTokens) std::fill_n(value_rows, head_page_elements(head_dim), T{});
    const int64_t key_step = keys_.stride(3), value_step = values_.stride(3);
    for (size_t i = 0; i < count; ++i) {
      const int64_t source_page = tables_[sequence][(first + i) / page_size], slot = (first + i) % page_size;
      const T *key = head(keys_, source_page, slot, kv_head), *value = head(values_, source_page, slot, kv_head);
      for (int64_t d = 0; d < int64_t(head_dim); ++d) key_columns[d * kPageTokens + i] = key[d * key_step];
      if (value_step == 1) {
        std::memcpy(value_rows + i * head_dim, value, head_dim * sizeof(T));
      } else {
        for (int64_t d = 0; d < int64_t(head_dim); ++d) value_rows[i * head_dim + d] = value[d * value_step];
      }
    }
    return {key_columns, value_rows};
  }

 private:
  static const T* head(const Pages& pages, int64_t page, int64_t slot, int64_t kv_head) {
    const int64_t offset = page * pages.stride(0) + slot * pages.stride(1) + kv_head * pages.stride(2);
    return static_cast<const T*>(pages.data()) + offset;
  }

  const Pages &keys_, &values_;
  std::span<const SequenceLengths> lengths_;
  std::span<const int64_t* const> tables_;
};

// `page_ids` lists the pages that each sequence's keys fill, sequence after sequence.
void attend(Cpu& cpu, const Dense<const float, 3>& queries, const Pages& keys, const Pages& values,
            const Indexes& page_ids, const Indexes& query_counts, const Indexes& key_counts, float scale, bool causal,
            const Dense<float, 3>& output) {
  const size_t heads = queries.shape(1), head_dim = queries.shape(2), kv_heads = keys.shape(2);
  const DType type = float_type(keys.dtype());
  for (size_t axis = 0; axis < 4; ++axis) require(keys.shape(axis) == values.shape(axis));
  for (size_t axis = 0; axis < 3; ++axis) require(queries.shape(axis) == output.shape(axis));
  require(values.dtype() == keys.dtype() && keys.shape(1) > 0 && keys.shape(3) == head_dim);
  require(heads > 0 && heads <= INT_MAX && kv_heads > 0 && heads % kv_heads == 0);
  require(head_dim > 0 && head_dim <= INT_MAX / kTileRows);
  require(query_counts.size() == key_counts.size() && key_counts.size() <= INT_MAX);
  require(all_below(query_counts, kLongestSequence) && all_below(key_counts, kLongestSequence));
  require(all_below(page_ids, keys.shape(0)));

  std::vector<SequenceLengths> lengths;
  std::vector<const int64_t*> tables;
  size_t rows = 0, pages = 0;
  for (size_t i = 0; i < key_counts.size(); ++i) {
    lengths.push_back({int(query_counts(i)), int(key_counts(i))});
    tables.push_back(page_ids.data() + pages);
    rows += query_counts(i);
    pages += divide_up(key_counts(i), keys.shape(1));
    require(pages <= page_ids.size());
  }
  require(rows == queries.shape(0));

  const nb::gil_scoped_release release;
  const Cpu::Turn turn(cpu);
  Attender attender(cpu, {int(heads), int(kv_heads), int(head_dim), scale, causal});
  attender.plan(lengths);
  const auto run = [&](const KvSource& source) {
    attender.run(queries.data(), heads * head_dim, source, output.data(), heads * head_dim);
  };
  if (type == DType::f32) {
    run(GatheredPages<uint32_t>(keys, values, lengths, tables));
  } else {
    run(GatheredPages<uint16_t>(keys, values, lengths, tables));
  }
}

// x is [token][head][2 * pairs]; cos and sin are [token][pairs].
void rotate_neighbours(Cpu& cpu, const Dense<float, 3>& x, const Dense<const float, 2>& cos,
                       const Dense<const float, 2>& sin) {
  const size_t tokens = x.shape(0), heads = x.shape(1), pairs = cos.shape(1);
  require(cos.shape(0) == tokens && sin.shape(0) == tokens && sin.shape(1) == pairs);
  require(x.shape(2) == 2 * pairs && x.shape(2) <= INT_MAX);
  const nb::gil_scoped_release release;
  const Cpu::Turn turn(cpu);
  cpu.pool.run(tokens, [&](size_t token, int) {
    for (size_t head = 0; head < heads; ++head) {
      cpu.kernels.rotate(x.data() + (token * heads + head) * 2 * pairs, cos.data() + token * pairs,
                         sin.data() + token * pairs, pairs, true);
    }
  });
}

// Entry k charges logits[rows[k]][token_ids[k]].
void penalize_entries(const Logits& logits, const Dense<const float, 1>& presence,
                      const Dense<const float, 1>& frequency, const Indexes& rows, const Indexes& token_ids,
                      const Indexes& counts) {
  require(presence.size() == logits.shape(0) && frequency.size() == logits.shape(0));
  require(token_ids.size() == rows.size() && counts.size() == rows.size());
  require(all_below(rows, logits.shape(0)) && all_below(token_ids, logits.shape(1)));
  const nb::gil_scoped_release release;
  for (size_t k = 0; k < rows.size(); ++k) {
    penalize(logits(rows(k), token_ids(k)), int(counts(k)), presence(rows(k)), frequency(rows(k)));
  }
}

void route(Cpu& cpu, const Dense<const float, 2>& logits, bool renormalize, const Dense<float, 2>& weights,
           const Dense<int32_t, 2>& ids) {
  const size_t tokens = logits.shape(0), experts = logits.shape(1), count = ids.shape(1);
  require(ids.shape(0) == tokens && weights.shape(0) == tokens && weights.shape(1) == count);
  require(count > 0 && count <= experts && experts <= INT_MAX);
  const nb::gil_scoped_release release;
  const Cpu::Turn turn(cpu);
  std::vector<float> row(round_up(experts, 16));
  std::vector<Assignment> chosen(count);
  for (size_t token = 0; token < tokens; ++token) {
    std::copy_n(&logits(token, 0), experts, row.begin());
    choose_experts(cpu.kernels, row.data(), experts, {renormalize}, chosen);
    for (size_t i = 0; i < count; ++i) ids(token, i) = chosen[i].expert, weights(token, i) = chosen[i].weight;
  }
}

// x and output are padded to whole blocks. `ids` [tokens * chosen] index `used`, which lists the experts to pack.
void mix_experts(Cpu& cpu, const Dense<float, 2>& x, const Stack& gate_up, const Stack& down, const Indexes& used,
                 const Indexes& ids, const Dense<const float, 1>& weights, const Dense<float, 2>& output) {
  const size_t tokens = x.shape(0), width = down.shape(1), inner = down.shape(2), stride = round_up(width, kBlock);
  require(gate_up.shape(0) == down.shape(0) && gate_up.shape(1) == 2 * inner && gate_up.shape(2) == width);
  require(x.shape(1) == stride && output.shape(0) == tokens && output.shape(1) == stride);
  require(tokens && ids.size() && ids.size() % tokens == 0 && ids.size() == weights.size() && ids.size() <= INT_MAX);
  require(all_below(used, down.shape(0)) && all_below(ids, used.size()) && std::max(width, inner) <= INT_MAX / 2);
  const Weights all_first{gate_up.data(), float_type(gate_up.dtype()), 0, width, nullptr};
  const Weights all_second{down.data(), float_type(down.dtype()), 0, inner, nullptr};
  std::vector<Weights> first, second;
  for (size_t i = 0; i < used.size(); ++i) {
    for (size_t half : {0, 1})
      first.push_back({all_first.row((2 * used(i) + half) * inner), all_first.type, inner, width, nullptr});
    second.push_back({all_second.row(used(i) * width), all_second.type, width, inner, nullptr});
  }
  std::vector<Assignment> assignments;
  for (size_t i = 0; i < ids.size(); ++i) assignments.push_back({int32_t(ids(i)), weights(i)});

  const nb::gil_scoped_release release;
  const Cpu::Turn turn(cpu);
  Arena arena;
  Experts::Memory memory;
  Scratch<std::byte> prepared;
  Experts(cpu, arena, first, second, {}, {})
      .apply(cpu, {x.data(), tokens, stride}, assignments, {output.data(), tokens, stride}, memory, prepared);
}

// x is [batch][taps - 1 + tokens][channels], with the earlier inputs first.
void convolve(Cpu& cpu, const Dense<const float, 3>& x, const Dense<const float, 2>& weights,
              const Dense<const float, 1>& bias, bool silu, const Dense<float, 3>& output) {
  const size_t tokens = output.shape(1), taps = weights.shape(0), channels = weights.shape(1);
  require(taps && taps <= INT_MAX && x.shape(0) == output.shape(0) && x.shape(1) == taps - 1 + tokens);
  require(x.shape(2) == channels && output.shape(2) == channels && bias.size() == channels);
  std::vector<const float*> rows(x.shape(0) * x.shape(1));
  for (size_t row = 0; row < rows.size(); ++row) rows[row] = x.data() + row * channels;

  const nb::gil_scoped_release release;
  const Cpu::Turn turn(cpu);
  cpu.pool.run(output.shape(0) * tokens, [&](size_t row, int) {
    cpu.kernels.convolve(&rows[row + row / tokens * (taps - 1)], weights.data(), bias.data(), taps, channels, silu,
                         output.data() + row * channels);
  });
}

// A row of `mixed` [batch][tokens][...] is the queries, keys and values, and then each head's a and b. It is
// overwritten.
void delta_net(Cpu& cpu, const Dense<float, 3>& mixed, size_t key_heads, const Dense<const float, 1>& step_bias,
               const Dense<const float, 1>& decay_rates, const Dense<float, 4>& states, const Dense<float, 4>& output) {
  const size_t batch = states.shape(0), heads = states.shape(1), key_dim = states.shape(2), value_dim = states.shape(3);
  const size_t tokens = mixed.shape(1), stride = mixed.shape(2), key_width = key_heads * key_dim;
  const size_t channels = 2 * key_width + heads * value_dim;
  require(key_heads && key_heads <= heads && heads % key_heads == 0 && tokens && mixed.shape(0) == batch);
  require(stride == channels + 2 * heads && step_bias.size() == heads && decay_rates.size() == heads);
  require(output.size() == batch * tokens * heads * value_dim &&
          std::max({tokens, key_dim, value_dim}) <= INT_MAX / 64);

  const nb::gil_scoped_release release;
  const Cpu::Turn turn(cpu);
  const UnitLength unit_length(key_dim);
  cpu.pool.run(batch * tokens, [&](size_t token, int) {
    float *row = mixed.data() + token * stride, *rates = row + channels;
    for (size_t at = 0; at < key_width; at += key_dim) unit_length.apply(cpu.kernels, row + at, row + key_width + at);
    for (size_t head = 0; head < heads; ++head) {
      rates[head] = decay_over(softplus(rates[head] + step_bias(head)), decay_rates(head));
      rates[heads + head] = sigmoid(rates[heads + head]);
    }
  });
  Scratch<float> tiles;
  tiles.reserve(cpu.pool.size() * key_dim * kScanColumns);
  cpu.pool.run(batch * heads, [&](size_t task, int thread) {
    const size_t sequence = task / heads, head = task % heads;
    const float *row = mixed.data() + sequence * tokens * stride, *query = row + head / (heads / key_heads) * key_dim;
    float* state = states.data() + task * key_dim * value_dim;
    cpu.kernels.scan({
        .key_dim = int(key_dim),
        .value_dim = int(value_dim),
        .tokens = int(tokens),
        .erases = true,
        .queries = query,
        .keys = query + key_width,
        .values = row + 2 * key_width + head * value_dim,
        .decays = row + channels + head,
        .strengths = row + channels + heads + head,
        .stride = stride,
        .source = state,
        .target = state,
        .firm = int(tokens),
        .results = output.data() + (sequence * tokens * heads + head) * value_dim,
        .result_stride = heads * value_dim,
        .tile = tiles.data() + thread * key_dim * kScanColumns,
    });
  });
}

}  // namespace

void bind_ops(nb::module_& module) {
  // Without noconvert, nanobind would write to a converted copy of an array of the wrong type.
  const auto in = nb::arg();
  const auto out = nb::arg().noconvert();
  module.def("attend", attend, in, in, in, in, in, in, in, in, in, out);
  module.def("rotate_neighbours", rotate_neighbours, in, out, in, in);
  module.def("route", route, in, in, in, out, out);
  module.def("mix_experts", mix_experts, in, in, in, in, in, in, in, out);
  module.def("convolve", convolve, in, in, in, in, in, out);
  module.def("delta_net", delta_net, in, out, in, in, in, out, out);
  module.def("penalize", penalize_entries, out, in, in, in, in, in);
}

}  // namespace kvell
