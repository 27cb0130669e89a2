// A decoder is a list of blocks. program/blocks.py gives the mathematics of each, under the same names.
#pragma once

#include <stdexcept>

#include "../step.h"

namespace kvell {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// What a block is built with. Its weights are borrowed only meanwhile.
struct Packer {
  // One page of tokens, or none if nothing is to be quantised. A block runs them as it is built, which shows each
  // matrix its inputs (balance.h).
  Step& rehearsal;
  Arena& arena;
  std::optional<Format> format;
  Pool pool;     // its shape only
  size_t width;  // of the residual stream

  Matrix pack(std::span<const Weights> parts, Epilogue epilogue, std::optional<Norm> norm, Rows sample,
              size_t stack = 1, Activation activation = {}) const {
    return Matrix(rehearsal.cpu, arena, parts, format, epilogue, std::move(norm), sample, stack, activation);
  }
  // A block's last matrix, which adds to the residual stream.
  Matrix pack_result(const Weights& weights, Rows sample, size_t inputs) const {
    require(weights.inputs == inputs && weights.outputs == width, "a block's result does not fit the model's shape");
    Matrix matrix = pack({&weights, 1}, Epilogue::add, {}, sample);
    rehearsal.multiply(matrix, sample, rehearsal.sum());
    return matrix;
  }
};

class Block {
 public:
  virtual ~Block() = default;

  virtual void run(Step& step) const = 0;
  virtual size_t weight_bytes() const { return 0; }  // that a step of one token reads
  virtual bool stores() const { return false; }      // whether it writes to the pool
};

}  // namespace kvell
