// A weight matrix packed for the kernels, and its multiplication on all threads.
#pragma once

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

// A checkpoint's matrix [outputs][inputs], borrowed while it is packed.
struct Weights {
  const void* data;
  DType type;
  size_t outputs, inputs;
  const float* bias;  // [outputs], or null
};

struct Norm {
  Norm(std::span<const float> weight, float eps);

  std::vector<float> gain;  // padded to whole blocks
  float eps;
};

class Matrix {
 public:
  // The outputs of `parts` follow one another. With Epilogue::gate, the two parts are gate and up instead.
  // Without a format, the weights keep their precision.
  Matrix(Cpu& cpu, Arena& arena, std::span<const Weights> parts, std::optional<Format> format, Epilogue epilogue,
         std::optional<Norm> norm);

  // Normalises each row if there is a norm, multiplies, and applies the epilogue.
  void multiply(Cpu& cpu, Rows input, Rows output, Scratch<std::byte>& scratch) const;

  size_t inputs() const { return inputs_; }
  size_t outputs() const { return outputs_; }
  size_t bytes() const { return panels_ * panel_bytes(); }

 private:
  size_t panel_bytes() const { return blocks_ * block_bytes(format_); }
  size_t panel_outputs() const { return epilogue_ == Epilogue::gate ? kPanel / 2 : kPanel; }
  void pack_column(const Kernels& kernels, const Weights& part, size_t row, size_t panel, int column, float* scratch);

  Format format_;
  Epilogue epilogue_;
  std::optional<Norm> norm_;
  size_t inputs_, outputs_, blocks_, panels_;
  std::byte* data_;
  std::vector<float> bias_;  // [panels][32], or empty
};

}  // namespace kvell
