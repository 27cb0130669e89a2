#include "levels.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

namespace kvell {
namespace {

using Bytes = const uint8_t* __restrict;

uint32_t read_bits(const void* source, size_t size) {
  uint32_t bits = 0;
  size == 4 ? std::memcpy(&bits, source, 4) : std::memcpy(&bits, source, 2);
  return bits;
}

float to_float(uint32_t bits, DType type) {
  if (type != DType::f16) return std::bit_cast<float>(type == DType::f32 ? bits : bits << 16);
  const uint32_t size = bits & 0x7fff, exponent_shift = size >= 0x7c00 ? 224 : 112;
  const float value = size < 0x400 ? size * 0x1p-24f : std::bit_cast<float>((size << 13) + (exponent_shift << 23));
  return bits & 0x8000 ? -value : value;
}

// Byte i holds code i in its low half, and code i + count in its high half.
void read_nibbles(Bytes bytes, int count, uint8_t* __restrict codes) {
  for (int i = 0; i < count; ++i) codes[i] = bytes[i] & 15, codes[i + count] = bytes[i] >> 4;
}

// Of each run of 32 bytes, the lowest pairs of bits are 32 codes, and so on up.
void read_pairs(Bytes bytes, uint8_t* __restrict codes) {
  for (int run = 0; run < 8; ++run) {
    for (int i = 0; i < 32; ++i) codes[32 * run + i] = bytes[run / 4 * 32 + i] >> run % 4 * 2 & 3;
  }
}

// Bit j of byte i belongs to code 32j + i.
void add_bit_planes(Bytes bytes, int worth, uint8_t* __restrict codes) {
  for (int run = 0; run < 8; ++run) {
    for (int i = 0; i < 32; ++i) codes[32 * run + i] += bytes[i] & 1 << run ? worth : 0;
  }
}

template <int Bits, bool Offset>
void read_small(Bytes block, SpanOfLevels& span) {
  span.unit = read_bits(block, 2), span.offset_unit = Offset ? read_bits(block + 2, 2) : 0;
  block += Offset ? 4 : 2;
  if constexpr (Bits == 8) {
    for (int i = 0; i < 32; ++i) span.codes[i] = block[i] ^ 128;
  } else {
    read_nibbles(block + (Bits == 5 ? 4 : 0), 16, span.codes);
  }
  for (int i = 0; Bits == 5 && i < 32; i += 4) {  // the product moves each of four bits to a byte of its own
    const uint32_t fifth = (block[i / 8] >> i % 8 & 15) * 0x00204081 & 0x01010101;
    const uint32_t quad = read_bits(span.codes + i, 4) | fifth << 4;
    std::memcpy(span.codes + i, &quad, 4);
  }
}

void read_mxfp4(Bytes block, SpanOfLevels& span) {
  span.unit = block[0] < 2 ? 0x20 << block[0] : (block[0] - 1) << 7;  // 2^(e - 128) in bf16
  read_nibbles(block + 1, 16, span.codes);
}

void read_q2_k(Bytes block, SpanOfLevels& span) {
  for (int g = 0; g < 16; ++g) span.steps[g] = block[g] & 15, span.offset_steps[g] = -(block[g] >> 4);
  read_pairs(block + 16, span.codes);
  span.unit = read_bits(block + 80, 2), span.offset_unit = read_bits(block + 82, 2);
}

void read_q3_k(Bytes block, SpanOfLevels& span) {
  read_pairs(block + 32, span.codes);
  add_bit_planes(block, 4, span.codes);
  for (uint8_t& code : span.codes) code += 4;  // to the middle of 4 bits
  for (int g = 0; g < 16; ++g) {
    span.steps[g] = ((block[96 + g % 8] >> g / 8 * 4 & 15) | (block[104 + g % 4] >> g / 4 * 2 & 3) << 4) - 32;
  }
  span.unit = read_bits(block + 108, 2);
}

template <int Bits>
void read_with_minima(Bytes block, SpanOfLevels& span) {
  span.unit = read_bits(block, 2), span.offset_unit = read_bits(block + 2, 2);
  for (int g = 0; g < 4; ++g) {
    const int step = block[4 + g], minimum = block[8 + g], later = block[12 + g];
    span.steps[g] = step & 63, span.steps[g + 4] = (later & 15) | step >> 6 << 4;
    span.offset_steps[g] = -(minimum & 63), span.offset_steps[g + 4] = -(later >> 4 | minimum >> 6 << 4);
  }
  for (int run = 0; run < 4; ++run) read_nibbles(block + (Bits == 5 ? 48 : 16) + 32 * run, 32, span.codes + 64 * run);
  if (Bits == 5) add_bit_planes(block + 16, 16, span.codes);
}

void read_q6_k(Bytes block, SpanOfLevels& span) {
  uint8_t tops[256];
  for (int half = 0; half < 2; ++half) read_nibbles(block + 64 * half, 64, span.codes + 128 * half);
  read_pairs(block + 128, tops);
  for (int i = 0; i < 256; ++i) span.codes[i] |= tops[i] << 4;
  std::memcpy(span.steps, block + 192, 16);
  span.unit = read_bits(block + 208, 2);
}

void read_iq4_xs(Bytes block, SpanOfLevels& span) {
  span.unit = read_bits(block, 2);
  for (int g = 0; g < 8; ++g) {
    span.steps[g] = ((block[4 + g / 2] >> g % 2 * 4 & 15) | (block[2 + g / 4] >> g % 4 * 2 & 3) << 4) - 32;
    read_nibbles(block + 8 + 16 * g, 16, span.codes + 32 * g);
  }
}

struct BlockType {
  int weights;
  size_t bytes;
  void (*read)(Bytes, SpanOfLevels&);
};

BlockType block_type(int gguf_type) {
  // clang-format off
  switch (gguf_type) {
    case 2: case 20: return {32, 18, read_small<4, false>};  // Q4_0 and IQ4_NL
    case 3: return {32, 20, read_small<4, true>};            // Q4_1
    case 6: return {32, 22, read_small<5, false>};           // Q5_0
    case 7: return {32, 24, read_small<5, true>};            // Q5_1
    case 8: return {32, 34, read_small<8, false>};           // Q8_0
    case 10: return {256, 84, read_q2_k};
    case 11: return {256, 110, read_q3_k};
    case 12: return {256, 144, read_with_minima<4>};         // Q4_K
    case 13: return {256, 176, read_with_minima<5>};         // Q5_K
    case 14: return {256, 210, read_q6_k};
    case 23: return {256, 136, read_iq4_xs};
    case 39: return {32, 17, read_mxfp4};
    default: return {};
  }
  // clang-format on
}

// Calls visit(part of the span, its size, its place in a panel) for the stored units and steps, in a record's order.
template <class Span, class Visit>
void for_each_factor(const Levels& levels, Span& span, int column, Visit visit) {
  const SpanLayout layout = layout_of(levels);
  const size_t unit_bytes = size_of(levels.unit);
  visit(&span.unit, unit_bytes, column * unit_bytes);
  if (levels.offset_units) visit(&span.offset_unit, unit_bytes, layout.offset_units + column * unit_bytes);
  const int groups = levels.span / levels.group;
  for (int g = 0; levels.steps && g < groups; ++g) visit(&span.steps[g], 1, layout.steps + g * kPanel + column);
  for (int g = 0; levels.offset_steps && g < groups; ++g) {
    visit(&span.offset_steps[g], 1, layout.offset_steps + g * kPanel + column);
  }
}

// A size that the compiler knows spares a call for each byte.
void copy_factor(void* target, const void* source, size_t size) {
  size == 1   ? std::memcpy(target, source, 1)
  : size == 2 ? std::memcpy(target, source, 2)
              : std::memcpy(target, source, 4);
}

}  // namespace

size_t checked_record_bytes(const Levels& levels, int gguf_type) {
  const auto among = [](int value, std::initializer_list<int> all) { return std::ranges::count(all, value) > 0; };
  if (!among(levels.bits, {4, 5, 6, 8}) || !among(levels.span, {32, 64, 128, kLongestSpan}) ||
      !among(levels.group, {16, 32}) || (gguf_type != kRecords && block_type(gguf_type).weights != levels.span)) {
    throw std::invalid_argument("the kernels have no such levels");
  }
  if (gguf_type != kRecords) return block_type(gguf_type).bytes;
  return levels.span + (1 + levels.offset_units) * size_of(levels.unit) +
         (levels.steps + levels.offset_steps) * levels.span / levels.group;
}

void read_record(const Levels& levels, int gguf_type, const std::byte* record, SpanOfLevels& span) {
  if (gguf_type != kRecords) return block_type(gguf_type).read(reinterpret_cast<const uint8_t*>(record), span);
  const uint8_t mask = (1 << levels.bits) - 1;
  for (int i = 0, count = levels.span; i < count; ++i) span.codes[i] = uint8_t(record[i]) & mask;
  record += levels.span, span.unit = span.offset_unit = 0;
  for_each_factor(levels, span, 0,
                  [&](void* part, size_t size, size_t) { copy_factor(part, record, size), record += size; });
}

void write_column(const Levels& levels, const SpanOfLevels& span, int column, std::byte* place) {
  for_each_factor(levels, span, column,
                  [&](const void* part, size_t size, size_t at) { copy_factor(place + at, part, size); });
  uint32_t* words = reinterpret_cast<uint32_t*>(place + layout_of(levels).codes) + column;
  with_bits(levels.bits, [&]<int Bits>() {
    for (int first = 0, count = levels.span; first < count; first += kRun, words += Bits * kPanel) {
      uint32_t packed[Bits] = {};
      _Pragma("GCC unroll 8") for (int k = 0; k < kRunQuads; ++k) {
        const uint32_t quad = read_bits(span.codes + first + 4 * k, 4);
        if constexpr (Bits == 8) packed[k] = quad;
        if constexpr (Bits < 8) packed[k / 2] |= (quad & 0x0f0f0f0f) << k % 2 * 4;
        if constexpr (Bits == 5 || Bits == 6)
          packed[top_word(Bits, k)] |= (quad >> 4 & top_mask(Bits)) << top_shift(Bits, k);
      }
      for (int word = 0; word < Bits; ++word) words[word * kPanel] = packed[word];
    }
  });
}

void read_column(const Levels& levels, const std::byte* place, int column, SpanOfLevels& span) {
  span.unit = span.offset_unit = 0;
  for_each_factor(levels, span, column,
                  [&](void* part, size_t size, size_t at) { copy_factor(part, place + at, size); });
  const uint32_t* words = reinterpret_cast<const uint32_t*>(place + layout_of(levels).codes) + column;
  const int bits = levels.bits;
  for (int first = 0; first < levels.span; first += kRun, words += bits * kPanel) {
    for (int k = 0; k < kRunQuads; ++k) {
      uint32_t quad = bits == 8 ? words[k * kPanel] : words[k / 2 * kPanel] >> k % 2 * 4 & 0x0f0f0f0f;
      if (bits == 5 || bits == 6)
        quad |= (words[top_word(bits, k) * kPanel] >> top_shift(bits, k) & top_mask(bits)) << 4;
      std::memcpy(span.codes + first + 4 * k, &quad, 4);
    }
  }
}

void widen_span(const Levels& levels, const SpanOfLevels& span, float* __restrict out) {
  const float unit = to_float(span.unit, levels.unit);
  const float offset_unit = levels.offset_units ? to_float(span.offset_unit, levels.unit) : unit;
  const int group = levels.group, middle = 1 << (levels.bits - 1);
  Bytes codes = span.codes;
  for (int g = 0; g < levels.span / group; ++g, codes += group, out += group) {
    const float scale = levels.steps ? unit * span.steps[g] : unit;
    if (has_offset(levels)) {
      const float offset = levels.offset_steps ? offset_unit * span.offset_steps[g] : offset_unit;
      for (int i = 0; i < group; ++i) out[i] = scale * codes[i] + offset;
    } else if (levels.bits == 4) {
      for (int i = 0; i < group; ++i) out[i] = scale * levels.table[codes[i] & 15];
    } else {
      for (int i = 0; i < group; ++i) out[i] = scale * (codes[i] - middle);
    }
  }
}

}  // namespace kvell
