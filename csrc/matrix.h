// A weight matrix packed for the kernels, and its multiplication on all threads.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "buffer.h"
#include "cpu.h"

namespace kvell {

// Rows of floats. Their width is padded to whole blocks, with zeros.
struct Rows {
  float* data;
  size_t count, stride;

  float* operator[](size_t row) const { return data + row * stride; }
};

inline Rows rows_in(Scratch<float>& scratch, size_t count, size_t width) {
  const size_t stride = round_up(width, kBlock);
  return {scratch.reserve(count * stride), count, stride};
}

inline Rows padded_rows(Scratch<float>& memory, size_t count, size_t width) {
  const Rows rows = rows_in(memory, count, width);
  for (size_t row = 0; row < count; ++row) std::fill(rows[row] + width, rows[row + 1], 0.0f);
  return rows;
}

// A checkpoint's matrix [outputs][inputs], borrowed while it is packed.
struct Weights {
  const void* data;
  DType type;
  size_t outputs, inputs;
  const float* bias;   // [outputs], or null
  float gain = 1;      // multiplies the inputs. Parts of one Matrix must agree on it
  int least_bits = 4;  // that quantising may leave it. Above 8, it keeps its precision

  const void* row(size_t output) const { return static_cast<const std::byte*>(data) + output * inputs * size_of(type); }
};

struct Norm {
  Norm(std::span<const float> weight, float eps);

  std::vector<float> gain;  // padded to whole blocks
  float eps;
};

// Which output rows each matrix of a stack makes, and from which input rows.
struct Groups {
  std::span<const uint32_t> ends;     // per matrix. Empty: the first makes all
  std::span<const uint32_t> sources;  // per output row. Empty: the row of the same number
};

class Matrix {
 public:
  // The outputs of `parts` follow one another. With Epilogue::gate, the two parts are gate and up instead.
  // Without a format, the weights keep their precision. With one, `sample` may hold typical inputs (balance.h).
  // With `stack` above 1, the parts make that many matrices of one shape, which share the norm.
  Matrix(Cpu& cpu, Arena& arena, std::span<const Weights> parts, std::optional<Format> format, Epilogue epilogue,
         std::optional<Norm> norm, Rows sample = {}, size_t stack = 1, Activation activation = {});

  // Normalises each row if there is a norm, multiplies, and applies the epilogue.
  void multiply(Cpu& cpu, Rows input, Rows output, Scratch<std::byte>& scratch, Groups groups = {}) const;

  // For a stack without a norm: each head of each row times that head's matrix. A stride is from one head to the next.
  void multiply_by_head(Cpu& cpu, size_t heads, Rows input, size_t input_stride, Rows output, size_t output_stride,
                        Scratch<std::byte>& scratch) const;

  // The same weights, not copied, after another norm.
  Matrix after(const Norm& norm) const;

  size_t inputs() const { return inputs_; }
  size_t outputs() const { return outputs_; }
  size_t bytes() const { return panels_ * panel_bytes(); }  // of one matrix

 private:
  size_t panel_bytes() const { return blocks_ * block_bytes(format_); }
  size_t panel_outputs() const { return epilogue_ == Epilogue::gate ? kPanel / 2 : kPanel; }
  size_t prepared_bytes() const;  // of one row
  void prepare(const Kernels& kernels, const float* row, float* normed, std::byte* target) const;
  void multiply_panel(const Kernels& kernels, size_t panel, const std::byte* prepared, Rows output) const;
  void normalize(const Kernels& kernels, const float* row, float* out) const;
  std::vector<float> balance(const Kernels& kernels, Rows sample);

  Format format_;
  Epilogue epilogue_;
  Activation activation_;
  std::optional<float> norm_eps_;
  std::vector<float> gain_;  // multiplies each input: the norm's weight, over the balancing scale
  std::vector<float> gain_without_norm_;
  size_t inputs_, outputs_, blocks_, panels_;
  std::byte* data_;
  std::vector<float> bias_;  // [stack][panels][32], or empty
};

}  // namespace kvell
