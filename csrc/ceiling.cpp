#include "ceiling.h"

#include <chrono>
#include <cstring>
#include <numeric>

#include "buffer.h"

namespace kvell {
namespace {

constexpr int kTrials = 20, kRounds = 1'000'000;

// The best of several trials, in which each thread runs work(task), which returns how much it did.
template <class Work>
double best_rate(Cpu& cpu, Work work) {
  std::vector<double> done(cpu.pool.size());
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    cpu.pool.run(done.size(), [&](size_t task, int) { done[task] = work(task); });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, std::accumulate(done.begin(), done.end(), 0.0) / seconds.count());
  }
  return best;
}

}  // namespace

Limits measure_limits(Cpu& cpu, size_t bytes) {
  const size_t share = bytes / cpu.pool.size() / 4096 * 4096;
  const Region memory(bytes);
  cpu.pool.run(cpu.pool.size(), [&](size_t task, int) { std::memset(memory.data() + task * share, 1, share); });
  return {
      best_rate(cpu, [&](size_t task) { return cpu.kernels.read_all(memory.data() + task * share, share), share; }),
      best_rate(cpu, [&](size_t) { return cpu.kernels.multiply_only(true, kRounds); }),
      best_rate(cpu, [&](size_t) { return cpu.kernels.multiply_only(false, kRounds); }),
  };
}

}  // namespace kvell
