#include "matrix.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace kvell {
namespace {

constexpr size_t kRowsPerPrepareTask = 4;
constexpr size_t kActivationBytesInCache = 256 << 10;  // what stays in L2 while the panels stream past

Format checkpoint_format(std::span<const Weights> parts) {
  const DType type = parts[0].type;
  const bool uniform = std::ranges::all_of(parts, [&](const Weights& part) { return part.type == type; });
  return !uniform || type == DType::f32 ? Format::f32 : type == DType::f16 ? Format::f16 : Format::bf16;
}

template <class T>
void scatter(const T* row, size_t count, int column, std::byte* panel) {
  for (size_t i = 0; i < count; ++i) reinterpret_cast<T*>(panel)[i * kPanel + column] = row[i];
}

}  // namespace

Norm::Norm(std::span<const float> weight, float eps) : gain(weight.begin(), weight.end()), eps(eps) {
  gain.resize(round_up(gain.size(), kBlock));
}

Matrix::Matrix(Cpu& cpu, Arena& arena, std::span<const Weights> parts, std::optional<Format> format, Epilogue epilogue,
               std::optional<Norm> norm)
    : format_(format.value_or(checkpoint_format(parts))),
      epilogue_(epilogue),
      norm_(std::move(norm)),
      inputs_(parts[0].inputs),
      outputs_(0),
      blocks_(divide_up(inputs_, kBlock)) {
  const bool gated = epilogue == Epilogue::gate;
  for (const Weights& part : parts) {
    if (part.inputs != inputs_ || (gated && part.outputs != parts[0].outputs) || !part.inputs || !part.outputs) {
      throw std::invalid_argument("fused matrices differ in shape, or are empty");
    }
    outputs_ = gated ? part.outputs : outputs_ + part.outputs;
  }
  if (norm_ && norm_->gain.size() != blocks_ * kBlock) throw std::invalid_argument("a norm does not fit its matrix");
  // Padded to whole blocks, so that the output is a valid input of the next matrix.
  panels_ = round_up(outputs_, kBlock) / panel_outputs();
  data_ = arena.take(bytes());
  if (std::ranges::any_of(parts, [](const Weights& part) { return part.bias; })) bias_.resize(panels_ * kPanel);

  std::vector<float> scratch(cpu.pool.size() * blocks_ * kBlock);
  cpu.pool.run(panels_, [&](size_t panel, int thread) {
    for (int column = 0; column < kPanel; ++column) {
      size_t row = panel * panel_outputs() + column % panel_outputs();
      if (row >= outputs_) continue;  // its scales or weights stay zero
      const Weights* part = &parts[column / panel_outputs()];
      while (row >= part->outputs) row -= part++->outputs;
      pack_column(cpu.kernels, *part, row, panel, column, &scratch[thread * blocks_ * kBlock]);
    }
  });
}

void Matrix::pack_column(const Kernels& kernels, const Weights& part, size_t row, size_t panel, int column,
                         float* scratch) {
  const void* source = static_cast<const std::byte*>(part.data) + row * inputs_ * size_of(part.type);
  std::byte* target = data_ + panel * panel_bytes();
  if (part.bias) bias_[panel * kPanel + column] = part.bias[row];
  if (format_ == Format::f16 || format_ == Format::bf16) {
    return scatter(static_cast<const uint16_t*>(source), inputs_, column, target);
  }
  kernels.widen(source, part.type, inputs_, scratch);
  if (format_ == Format::f32) return scatter(scratch, inputs_, column, target);
  kernels.pack(scratch, blocks_, format_, column, target);
}

void Matrix::multiply(Cpu& cpu, Rows input, Rows output, Scratch<std::byte>& scratch) const {
  const size_t depth = blocks_ * kBlock, rows = input.count;
  const bool quantized = is_quantized(format_);
  const size_t row_bytes = quantized ? blocks_ * sizeof(ActivationBlock) : depth * sizeof(float);
  const size_t normed_bytes = cpu.pool.size() * depth * sizeof(float);
  std::byte* prepared = scratch.reserve(normed_bytes + rows * row_bytes) + normed_bytes;

  cpu.pool.run(divide_up(rows, kRowsPerPrepareTask), [&](size_t task, int thread) {
    float* normed = reinterpret_cast<float*>(scratch.data()) + thread * depth;
    for (size_t row = task * kRowsPerPrepareTask; row < std::min(rows, (task + 1) * kRowsPerPrepareTask); ++row) {
      if (norm_) cpu.kernels.rms_norm(input[row], norm_->gain.data(), inputs_, norm_->eps, normed);
      const float* x = norm_ ? normed : input[row];
      if (quantized) {
        cpu.kernels.quantize(x, blocks_, reinterpret_cast<ActivationBlock*>(prepared + row * row_bytes));
      } else {
        std::memcpy(prepared + row * row_bytes, x, row_bytes);
      }
    }
  });

  // A band of rows meets every panel before the next band starts.
  const size_t most_rows = std::max<size_t>(48, kActivationBytesInCache / row_bytes);
  const size_t band = round_up(divide_up(rows, divide_up(rows, most_rows)), 8);
  cpu.pool.run(divide_up(rows, band) * panels_, [&](size_t task, int) {
    const size_t first = task / panels_ * band, panel = task % panels_;
    cpu.kernels.multiply({
        .format = format_,
        .panel = data_ + panel * panel_bytes(),
        .blocks = int(blocks_),
        .input = prepared + first * row_bytes,
        .rows = int(std::min(band, rows - first)),
        .bias = bias_.empty() ? nullptr : &bias_[panel * kPanel],
        .epilogue = epilogue_,
        .output = output[first] + panel * panel_outputs(),
        .output_stride = output.stride,
    });
  });
}

}  // namespace kvell
