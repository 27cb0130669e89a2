// Where a decoder's time has gone since it was built.
#pragma once

#include <chrono>
#include <utility>

namespace kvell {

class Profile {
 public:
  enum Op { embed, qkv, store_kv, attention, recurrence, output, gate_up, down, experts, head, sample, kOps };
  static constexpr const char* kNames[kOps] = {
      "embed",       "q, k and v", "rotate and store", "attention", "recurrence", "output",
      "gate and up", "down",       "experts",          "head",      "sample"};

  void start() { last_ = Clock::now(); }
  // Books the time since the last call.
  void ran(Op op) {
    const Clock::time_point before = std::exchange(last_, Clock::now());
    seconds[op] += std::chrono::duration<double>(last_ - before).count();
  }

  double seconds[kOps] = {};

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point last_;
};

}  // namespace kvell
