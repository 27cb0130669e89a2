#include "weights.h"

#include <algorithm>

namespace kvell {

size_t Weights::row_bytes() const {
  return levels ? inputs / levels->span * checked_record_bytes(*levels, gguf_type) : inputs * size_of(type);
}

// Those that hold the columns from `first` to `end`, each with its number.
template <class Visit>
void Weights::for_each_span(size_t output, size_t first, size_t end, Visit visit) const {
  const size_t spans = inputs / levels->span;
  const size_t stride = in_panels ? layout_of(*levels).bytes : checked_record_bytes(*levels, gguf_type);
  const std::byte* start =
      static_cast<const std::byte*>(data) + (in_panels ? output / kPanel : output) * spans * stride;
  SpanOfLevels span = {};
  for (size_t number = first / levels->span; number * levels->span < end; ++number) {
    const std::byte* place = start + number * stride;
    in_panels ? read_column(*levels, place, output % kPanel, span) : read_record(*levels, gguf_type, place, span);
    visit(span, number);
  }
}

void Weights::widen(const Kernels& kernels, size_t output, size_t first, size_t count, float* out) const {
  levels ? decode(output, first, count, out) : kernels.widen(row(output) + first * size_of(type), type, count, out);
}

void Weights::decode(size_t output, size_t first, size_t count, float* out) const {
  for_each_span(output, first, first + count, [&](const SpanOfLevels& span, size_t number) {
    float values[kLongestSpan];
    widen_span(*levels, span, values);
    const size_t start = number * levels->span;
    const size_t from = std::max(first, start), to = std::min(first + count, start + levels->span);
    if (order.empty()) std::copy(values + (from - start), values + (to - start), out + (from - first));
    for (size_t i = from; !order.empty() && i < to; ++i) out[order[i]] = values[i - start];
  });
}

void Weights::copy_levels(size_t output, int column, std::byte* panel) const {
  const size_t stride = layout_of(*levels).bytes;
  for_each_span(output, 0, inputs, [&](const SpanOfLevels& span, size_t number) {
    write_column(*levels, span, column, panel + number * stride);
  });
}

}  // namespace kvell
