#include "experts.h"

#include <limits>
#include <numeric>
#include <stdexcept>

namespace kvell {

void choose_experts(const Kernels& kernels, float* logits, size_t experts, bool renormalize,
                    std::span<Assignment> chosen) {
  const size_t padded = round_up(experts, 16);
  std::fill(logits + experts, logits + padded, -std::numeric_limits<float>::infinity());
  // Ranked by logit, since weights too small for a float would all tie.
  const auto taken = [&](size_t rank, size_t expert) {
    return std::ranges::any_of(chosen.first(rank), [&](const Assignment& a) { return size_t(a.expert) == expert; });
  };
  for (size_t rank = 0; rank < chosen.size(); ++rank) {
    size_t best = experts;
    for (size_t expert = 0; expert < experts; ++expert) {
      if ((best == experts || logits[expert] > logits[best]) && !taken(rank, expert)) best = expert;
    }
    chosen[rank].expert = best;
  }
  float total = kernels.exp_sum(logits, padded, kernels.max(logits, padded), 1, logits);
  if (renormalize) {
    total = 0;
    for (const Assignment& each : chosen) total += logits[each.expert];
  }
  for (Assignment& each : chosen) each.weight = logits[each.expert] / total;
}

// The experts' inner channels have nothing in common, so only the first matrices are balanced.
Experts::Experts(Cpu& cpu, Arena& arena, std::span<const Weights> gate_up, std::span<const Weights> down,
                 std::optional<Format> format, std::optional<Norm> norm, Rows sample)
    : count_(down.size()),
      gate_up_(cpu, arena, gate_up, format, Epilogue::gate, std::move(norm), sample, count_),
      down_(cpu, arena, down, format, Epilogue::store, {}, {}, count_) {
  if (down_.inputs() != gate_up_.outputs() || down_.outputs() != gate_up_.inputs()) {
    throw std::invalid_argument("the experts' matrices do not fit each other");
  }
}

void Experts::apply(Cpu& cpu, Rows input, std::span<const Assignment> assignments, Rows output, Memory& memory,
                    Scratch<std::byte>& prepared) const {
  if (assignments.empty()) return;
  const size_t pairs = assignments.size(), per_row = pairs / input.count;

  // A counting sort by expert. Each entry of `ends` starts as its group's beginning, and moves on as the group fills.
  auto& [wide_memory, result_memory, sources, places, ends] = memory;
  ends.assign(count_, 0);
  for (const Assignment& each : assignments) ++ends[each.expert];
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), uint32_t{0});
  sources.resize(pairs), places.resize(pairs);
  for (size_t pair = 0; pair < pairs; ++pair) {
    places[pair] = ends[assignments[pair].expert]++;
    sources[places[pair]] = pair / per_row;
  }

  const Rows wide = rows_in(wide_memory, pairs, gate_up_.outputs());
  const Rows results = rows_in(result_memory, pairs, down_.outputs());
  gate_up_.multiply(cpu, input, wide, prepared, {ends, sources});
  down_.multiply(cpu, wide, results, prepared, {ends, {}});
  cpu.pool.run(input.count, [&](size_t row, int) {
    for (size_t pair = row * per_row; pair < (row + 1) * per_row; ++pair) {
      cpu.kernels.add_scaled(results[memory.places[pair]], down_.outputs(), assignments[pair].weight, output[row]);
    }
  });
}

}  // namespace kvell
