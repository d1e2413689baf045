#include "cpu/isa.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace tx::cpu {
namespace {

Isa choose_isa() {
  const char* variable = std::getenv("THESIS_EXT_ISA");
  const std::string wanted = variable ? variable : "";
  std::string supported;
  for (const Isa isa : {Isa::avx512, Isa::avx2, Isa::baseline}) {
    if (!is_supported(isa)) continue;
    if (wanted.empty() || wanted == isa_name(isa)) return isa;
    supported += std::string(supported.empty() ? "" : ", ") + isa_name(isa);
  }
  throw std::invalid_argument("THESIS_EXT_ISA is '" + wanted + "', but this CPU supports " + supported);
}

}  // namespace

Isa active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

bool is_supported(Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::avx2) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == Isa::avx512) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return isa == Isa::baseline;
}

const char* isa_name(Isa isa) { return isa == Isa::avx512 ? "avx512" : isa == Isa::avx2 ? "avx2" : "baseline"; }

}  // namespace tx::cpu
