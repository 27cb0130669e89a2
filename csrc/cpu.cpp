#include "cpu.h"

#include <stdexcept>

namespace kvell {

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512;

namespace {

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> tables;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA also has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq");
  if (avx512) tables.push_back(&kernels_avx512);
  if (avx2) tables.push_back(&kernels_avx2);
#endif
  tables.push_back(&kernels_portable);
  return tables;
}

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* table : runnable()) {
    if (name == table->name) return *table;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

int checked_threads(int threads) {
  if (threads < 1) throw std::invalid_argument("threads must be at least 1");
  return threads;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* table : runnable()) names.push_back(table->name);
  return names;
}

Cpu::Cpu(const std::string& instruction_set, int threads)
    : kernels(find_kernels(instruction_set)), pool(checked_threads(threads)) {}

}  // namespace kvell
