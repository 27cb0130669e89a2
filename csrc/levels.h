// Weights that keep the integer levels of a quantised checkpoint. `Levels` in program/weights.py says what they mean.
#pragma once

#include <span>

#include "formats.h"

namespace kvell {

constexpr int kRecords = -1;  // in place of a GGUF type: rows as `Levels.records` makes them

// One output's weights for one span, on their way from a file to a panel, or to floats.
struct SpanOfLevels {
  uint8_t codes[kLongestSpan];
  uint32_t unit, offset_unit;  // the bits of their type
  int8_t steps[kLongestSpan / 16], offset_steps[kLongestSpan / 16];
};

// The bytes of a span in a file's row. Throws if the kernels have no such levels, or if the type has others.
size_t checked_record_bytes(const Levels& levels, int gguf_type);
void read_record(const Levels& levels, int gguf_type, const std::byte* record, SpanOfLevels& span);

// `place` is that of the span in its panel.
void write_column(const Levels& levels, const SpanOfLevels& span, int column, std::byte* place);
void read_column(const Levels& levels, const std::byte* place, int column, SpanOfLevels& span);

void widen_span(const Levels& levels, const SpanOfLevels& span, float* out);

}  // namespace kvell
