// Loops that do nothing but read memory or multiply, to measure what a core can do at most.
#pragma once

#include "vec.h"

namespace kvell {
namespace {

// Keeps the compiler from dropping or merging the work behind a value.
template <class Register>
KVELL_INLINE void pin(Register& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+m"(value));
#endif
}

// In several streams, since one does not keep enough reads in flight.
void read_all(const std::byte* memory, size_t bytes) {
  constexpr int kStreams = 4;
  const size_t part = bytes / kStreams;
  I seen{};
  for (const std::byte* line = memory; line < memory + part; line += 64) {
    KVELL_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(line + stream * part + 1024);
      seen |= read<I>(line + stream * part);
    }
  }
  pin(seen);
}

template <class Register, class Step>
KVELL_INLINE double repeat(int rounds, int products, Step step) {
  constexpr int kSums = 12;  // covers the latency
  Register sums[kSums] = {}, x{};
  for (int round = 0; round < rounds; ++round) {
    KVELL_UNROLL
    for (Register& sum : sums) pin(x), sum = step(sum, x), pin(sum);
  }
  return 2.0 * rounds * kSums * products;
}

double multiply_only(bool integers, int rounds) {
  if (integers) return repeat<I>(rounds, kRegisterBytes, [](I sum, I x) { return dot(sum, x, x); });
  return repeat<F>(rounds, kRegisterLanes, [](F sum, F x) { return fma(x, x, sum); });
}

}  // namespace
}  // namespace kvell
