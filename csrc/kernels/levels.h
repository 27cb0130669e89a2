// The product with a panel that keeps a checkpoint's levels (formats.h).
//
// Such weights cannot be rotated, so outliers stay where they are, and activations get a scale for every 32. A group's
// products are summed exactly, as integers. Groups then join the float sum in ascending order, each followed by its
// offset times the sum of its activations. Levels are centred on zero first, so that narrow sums can hold them.
#pragma once

#include "matmul.h"

namespace kvell {
namespace {

// What is added to a level to make it dot()'s operand. A narrow sum must not saturate on two products, so its operands
// stay below 64. The true sum of 16 products with levels to 16, or of 8 with levels to 32, fits its 16 bits.
constexpr int kLevelBias = kNarrowSums ? 32 : 128;
constexpr int kLevelSums = kIntegerSums == 16 ? 12 : kIntegerSums;
constexpr int kLevelRows = kIntegerSums == 16 ? kLevelSums / 2 : kLevelSums;
constexpr int kStagedRuns = 16;   // so that they stay in the L1 cache
constexpr int kStagedRows = 128;  // that share the work of staging
constexpr int kEveryByte = 0x01010101;

KVELL_INLINE void store_low_bytes(Vec x, void* target) {
  using Narrow = int8_t __attribute__((vector_size(kRegisterLanes)));
  KVELL_UNROLL
  for (int i = 0; i < kParts; ++i) {
    const Narrow bytes = __builtin_convertvector(I(x.part[i]), Narrow);
    std::memcpy(static_cast<char*>(target) + i * kRegisterLanes, &bytes, kRegisterLanes);
  }
}

void quantize_runs(const float* x, int runs, ActivationRun* out) {
  for (ActivationRun* end = out + runs; out < end; ++out, x += kRun) {
    const Vec halves[2] = {load(x), load(x + kLanes)};
    const float step = max_across(max(splat(1e-18f), max(abs(halves[0]), abs(halves[1]))))[0] * (1.0f / 127);
    // By half, and then for the run: the sums of the first and the last two of each quad. They are exact.
    float sums[3][2];
    KVELL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Vec rounded = fma(halves[half], splat(1 / step), splat(kRounder));
      store_low_bytes(rounded, out->quads + 4 * half);
      Vec sum = sum_across<2>(rounded - splat(kRounder));
      sum = sum + swap<4>(sum), sum = sum + swap<8>(sum);
      sums[half][0] = sum[0], sums[half][1] = sum[2];
    }
    for (int pair = 0; pair < 2; ++pair) sums[2][pair] = sums[0][pair] + sums[1][pair];
    const auto bias = [](float sum) {
      const float shifted = sum + kRounder;
      return (read<uint32_t>(&shifted) - read<uint32_t>(&kRounder)) * uint32_t(kWeightOffset ? -kLevelBias : 0);
    };
    KVELL_UNROLL
    for (int part = 0; part < 3; ++part) {
      const uint32_t low = bias(sums[part][0]), high = bias(sums[part][1]);
      out->start[part] = kNarrowSums ? (low & 0xffff) | high << 16 : low + high;
      out->sums[part] = (sums[part][0] + sums[part][1]) * step;
    }
    out->scale = step + 0 * out->sums[2];  // a maximum may drop a NaN, and a sum does not
  }
}

// Levels that narrow sums cannot hold are cut in two planes: 8 * high + low.
KVELL_INLINE bool is_cut(const Levels& levels) {
  int largest = 1 << (levels.bits - 1);
  for (int i = 0; levels.bits == 4 && i < 16; ++i) largest = max(largest, max(levels.table[i], -levels.table[i]));
  return kNarrowSums && largest * levels.group > 16 * kRun;
}

// `quad` is levels plus 128.
KVELL_INLINE Ints plane_of(Ints quad, int plane) {
  const int shift = plane ? 0 : 3, mask = (plane ? 7 : 31) * kEveryByte, rest = (plane ? 32 : 16) * kEveryByte;
  return each([=](I w) { return (w >> shift & mask) + rest; }, quad);
}

// A SpreadPrefetcher, or a plain one, that is told only once in a run to go on. A row's decoding leaves no time for
// more.
class RunPrefetcher {
 public:
  KVELL_INLINE RunPrefetcher(const std::byte* start, size_t stride, bool spread)
      : address_(uintptr_t(start) / kEighth * kEighth),
        goal_(uintptr_t(start)),
        stride_(stride),
        mask_(spread ? 0xe00 : 0) {}

  KVELL_INLINE void advance() {
    for (goal_ += stride_; address_ + kEighth <= goal_; address_ += kEighth) {
      const char* eighth = reinterpret_cast<const char*>(address_ + 8 * (~address_ & mask_));
      KVELL_UNROLL
      for (size_t line = 0; line < kEighth; line += 64) __builtin_prefetch(eighth + line, 0, 2);
    }
  }

 private:
  static constexpr size_t kEighth = 512;  // of a page
  uintptr_t address_, goal_, stride_, mask_;
};

// In place of steps that are not stored.
constexpr struct Ones {
  constexpr Ones() : steps() {
    for (int8_t& step : steps) step = 1;
  }
  int8_t steps[kLongestSpan / 16 * kPanel];
} kOnes;

// Reads a panel run by run.
template <int Bits>
class PanelReader {
 public:
  KVELL_INLINE PanelReader(const Levels& levels, const std::byte* span, int bias)
      : levels_(levels), layout_(layout_of(levels)), codes_(span - kRunBytes), span_end_(span), bias_(bias) {
    uint8_t table[kRegisterBytes];
    for (int i = 0; i < kRegisterBytes; ++i) table[i] = levels.table[i % 16] + bias;
    table_ = as_operand(read<I>(table));
  }

  // Comes before the first run too.
  KVELL_INLINE void next_run(int groups) {
    codes_ += kRunBytes, steps_ += groups * kPanel, offset_steps_ += groups * kPanel;
    if (codes_ != span_end_) return;
    const std::byte* span = span_end_;
    codes_ += layout_.codes, span_end_ += layout_.bytes;
    steps_ = levels_.steps ? reinterpret_cast<const int8_t*>(span + layout_.steps) : kOnes.steps;
    offset_steps_ = levels_.offset_steps ? reinterpret_cast<const int8_t*>(span + layout_.offset_steps) : kOnes.steps;
    with_type(levels_.unit, [&]<class T>(T) KVELL_LAMBDA {
      const T* units = reinterpret_cast<const T*>(span);
      KVELL_UNROLL
      for (int c = 0; c < 2; ++c) {
        units_[c] = load(units + c * kLanes);
        offset_units_[c] = load(units + levels_.offset_units * kPanel + c * kLanes);
      }
    });
  }

  KVELL_INLINE Ints quad(int k, int column) const {
    const auto word = [&](int number) KVELL_LAMBDA { return load_ints(codes_ + 4 * (number * kPanel + column)); };
    if constexpr (Bits == 8) {
      return each([](I codes) { return as_operand(codes); }, word(k));
    } else if constexpr (Bits == 4) {
      return each([&](I pair) { return look_up(table_, pair >> k % 2 * 4 & 0x0f0f0f0f); }, word(k / 2));
    } else {
      const int shift = top_shift(Bits, k) - 4;
      const uint32_t rest = uint32_t(bias_ - (1 << (Bits - 1))) * kEveryByte;
      const auto join = [&](I pair, I tops) KVELL_LAMBDA {
        const U top = (shift < 0 ? U(tops) << -shift : U(tops) >> shift) & top_mask(Bits) << 4;
        return as_operand(I((top | (U(pair) >> k % 2 * 4 & 0x0f0f0f0f)) + rest));
      };
      return each(join, word(k / 2), word(top_word(Bits, k)));
    }
  }

  KVELL_INLINE Ints quad(int k, int column, int plane) const { return plane_of(quad(k, column), plane); }

  // `group` counts within the run.
  KVELL_INLINE Vec scale(int group, int column) const {
    return units_[column / kLanes] * load(steps_ + group * kPanel + column);
  }
  KVELL_INLINE Vec offset(int group, int column) const {
    const Vec stored = offset_units_[column / kLanes] * load(offset_steps_ + group * kPanel + column);
    return fma(scale(group, column), splat(float(1 << (Bits - 1))), stored);
  }

 private:
  static constexpr size_t kRunBytes = 4 * Bits * kPanel;

  const Levels& levels_;
  const SpanLayout layout_;
  const std::byte *codes_, *span_end_;
  const int8_t *steps_ = kOnes.steps, *offset_steps_ = kOnes.steps;
  int bias_;
  I table_;
  Vec units_[2] = {}, offset_units_[2] = {};
};

// A run of a panel, widened once for many rows.
struct StagedRun {
  Ints quads[kNarrowSums ? 2 : 1][kRunQuads][2];  // by plane, quad and half of the panel
  Vec scales[2][2], offsets[2][2];                // by group and half of the panel
};

struct StagedReader {
  const StagedRun *next, *run = nullptr;

  KVELL_INLINE Ints quad(int k, int column, int plane = 0) const { return run->quads[plane][k][column / kLanes]; }
  KVELL_INLINE Vec scale(int group, int column) const { return run->scales[group][column / kLanes]; }
  KVELL_INLINE Vec offset(int group, int column) const { return run->offsets[group][column / kLanes]; }
  KVELL_INLINE void next_run(int) { run = next++; }
};

template <int Bits, int Groups, int Planes>
void stage(const Levels& levels, const std::byte* span, int runs, RunPrefetcher& shared_prefetcher, StagedRun* staged) {
  RunPrefetcher prefetcher = shared_prefetcher;
  PanelReader<Bits> reader(levels, span, Planes == 2 ? 128 : kLevelBias);
  for (StagedRun* end = staged + runs; staged < end; ++staged) {
    reader.next_run(Groups);
    prefetcher.advance();
    KVELL_UNROLL
    for (int c = 0; c < 2; ++c) {
      KVELL_UNROLL
      for (int k = 0; k < kRunQuads; ++k) {
        const Ints quad = staged->quads[0][k][c] = reader.quad(k, c * kLanes);
        if (Planes == 1) continue;
        staged->quads[0][k][c] = plane_of(quad, 0);
        staged->quads[Planes - 1][k][c] = plane_of(quad, 1);
      }
      for (int group = 0; group < Groups; ++group) {
        staged->scales[group][c] = reader.scale(group, c * kLanes);
        if (has_offset(levels)) staged->offsets[group][c] = reader.offset(group, c * kLanes);
      }
    }
  }
  shared_prefetcher = prefetcher;
}

// Carries on the sums in `out` over some runs. A run has so many Groups.
template <int Rows, int Width, int Groups, int Planes, class Reader>
KVELL_INLINE void level_tile(Reader reader, int column, bool offsets, const ActivationRun* x, int stride, int runs,
                             RunPrefetcher& shared_prefetcher, float* out) {
  constexpr int kGroupQuads = kRunQuads / Groups;
  RunPrefetcher prefetcher = shared_prefetcher;
  Vec sums[Rows][Width];
  for_each_sum<Rows, Width>([&](int r, int c)
                                KVELL_LAMBDA { sums[r][c] = load(out + r * kPanel + column + c * kLanes); });
  for (const ActivationRun* end = x + runs; x < end; ++x) {
    reader.next_run(Groups);
    prefetcher.advance();
    KVELL_UNROLL
    for (int group = 0; group < Groups; ++group) {
      const int part = Groups == 1 ? 2 : group;
      Ints totals[Rows][Width] = {};
      _Pragma("GCC unroll 1") for (int plane = 0; plane < Planes; ++plane) {
        Ints dots[Rows][Width];
        for_each_sum<Rows, Width>([&](int r, int c) KVELL_LAMBDA { dots[r][c] = splat(x[r * stride].start[part]); });
        KVELL_UNROLL
        for (int k = group * kGroupQuads; k < (group + 1) * kGroupQuads; ++k) {
          Ints weights[Width];
          KVELL_UNROLL
          for (int c = 0; c < Width; ++c) {
            if constexpr (Planes == 1) weights[c] = reader.quad(k, column + c * kLanes);
            if constexpr (Planes == 2) weights[c] = reader.quad(k, column + c * kLanes, plane);
          }
          for_each_sum<Rows, Width>([&](int r, int c) KVELL_LAMBDA {
            const Ints quad = splat(x[r * stride].quads[k]);
            dots[r][c] = each([](I s, I w, I q) { return dot(s, w, q); }, dots[r][c], weights[c], quad);
          });
        }
        for_each_sum<Rows, Width>([&](int r, int c) KVELL_LAMBDA {
          const Ints total = each([](I sum) { return dot_finish(sum); }, dots[r][c]);
          totals[r][c] = each([](I high, I low) { return high * 8 + low; }, totals[r][c], total);
        });
      }
      Vec factors[Width];
      KVELL_UNROLL
      for (int c = 0; c < Width; ++c) factors[c] = reader.scale(group, column + c * kLanes);
      for_each_sum<Rows, Width>([&](int r, int c) KVELL_LAMBDA {
        sums[r][c] = fma(to_floats(totals[r][c]), factors[c] * splat(x[r * stride].scale), sums[r][c]);
      });
      if (!offsets) continue;
      KVELL_UNROLL
      for (int c = 0; c < Width; ++c) factors[c] = reader.offset(group, column + c * kLanes);
      for_each_sum<Rows, Width>([&](int r, int c) KVELL_LAMBDA {
        sums[r][c] = fma(factors[c], splat(x[r * stride].sums[part]), sums[r][c]);
      });
    }
  }
  store_tile(out + column, kPanel, sums);
  shared_prefetcher = prefetcher;
}

template <int Rows, int Width, int Groups, int Planes>
__attribute__((noinline)) void staged_tile(const StagedRun* staged, int column, bool offsets, const ActivationRun* x,
                                           int stride, int runs, RunPrefetcher& prefetcher, float* out) {
  level_tile<Rows, Width, Groups, Planes>(StagedReader{staged}, column, offsets, x, stride, runs, prefetcher, out);
}

// One row gains nothing from staging, so it takes its operands straight from the panel.
template <int Groups, int Planes>
void multiply_one_row(const PanelProduct& product) {
  const Levels& levels = *product.levels;
  const size_t run_bytes = layout_of(levels).bytes / (levels.span / kRun);
  alignas(64) float sums[1][kPanel] = {};
  with_bits(levels.bits, [&]<int Bits>() KVELL_LAMBDA {
    RunPrefetcher prefetcher(product.panel + 2 * kPrefetchLead, run_bytes, product.spread);
    level_tile<1, 2, Groups, Planes>(PanelReader<Bits>(levels, product.panel, Planes == 2 ? 128 : kLevelBias), 0,
                                     has_offset(levels), reinterpret_cast<const ActivationRun*>(product.input), 0,
                                     product.runs, prefetcher, sums[0]);
  });
  finish_rows(product, 0, 1, sums);
}

// Staging some runs and the tiles' passes over them share out the prefetching of as many later ones.
template <int Groups, int Planes>
void multiply_staged(const PanelProduct& product) {
  const Levels& levels = *product.levels;
  const size_t run_bytes = layout_of(levels).bytes / (levels.span / kRun);
  const int stride = prepared_runs(product.runs);
  alignas(64) StagedRun staged[kStagedRuns];
  alignas(64) float sums[kStagedRows][kPanel];
  for (int top = 0; top < product.rows; top += kStagedRows) {
    const int rows = min(kStagedRows, product.rows - top), tiles = divide_up(rows, kLevelRows);
    const int passes = tiles * 2 / tile_width(divide_up(rows, tiles), kLevelSums);
    std::memset(sums, 0, rows * sizeof sums[0]);
    for (int run = 0; run < product.runs; run += kStagedRuns) {
      const int runs = min(kStagedRuns, product.runs - run);
      const std::byte* span = product.panel + run * run_bytes;
      RunPrefetcher prefetcher(span + kStagedRuns * run_bytes, divide_up(run_bytes, 1 + passes), product.spread);
      with_bits(levels.bits,
                [&]<int Bits>() KVELL_LAMBDA { stage<Bits, Groups, Planes>(levels, span, runs, prefetcher, staged); });
      for_each_tile<kLevelRows>(rows, [&]<int Rows>(int first) KVELL_LAMBDA {
        constexpr int Width = tile_width(Rows, kLevelSums);
        const auto* x = reinterpret_cast<const ActivationRun*>(product.input) + size_t(top + first) * stride + run;
        if (run + runs == product.runs) prefetch_outputs(product, top + first, Rows);
        for (int column = 0; column < kPanel; column += Width * kLanes) {
          staged_tile<Rows, Width, Groups, Planes>(staged, column, has_offset(levels), x, stride, runs, prefetcher,
                                                   sums[first]);
        }
      });
    }
    finish_rows(product, top, rows, sums);
  }
}

void multiply_levels(const PanelProduct& product) {
  with_constant<2>(kRun / product.levels->group, [&]<int Groups>() KVELL_LAMBDA {
    with_constant<1 + kNarrowSums>(1 + is_cut(*product.levels), [&]<int Planes>() KVELL_LAMBDA {
      product.rows == 1 ? multiply_one_row<Groups, Planes>(product) : multiply_staged<Groups, Planes>(product);
    });
  });
}

}  // namespace
}  // namespace kvell
