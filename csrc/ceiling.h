// What all threads of a Cpu can do at most, measured.
#pragma once

#include "cpu.h"

namespace kvell {

struct Limits {
  double bytes, integer_operations, float_operations;  // per second; a multiply-add counts as two operations
};

// Takes about a second, and `bytes` of memory, which should be far more than the CPU's caches hold.
Limits measure_limits(Cpu& cpu, size_t bytes);

}  // namespace kvell
