// Instruction sets, and the choice among them at run time.
//
// Each file in cpu/kernels/ is compiled once for every instruction set, with TX_ISA naming it. A kernel is declared as
// `template <Isa> void name(...)`, defined there as `template <> void name<kIsa>(...)`, and called through TX_DISPATCH.
// Everything else in those files lives in an anonymous namespace or in `tx::cpu::TX_ISA`, and they use no standard
// containers or algorithms, so no symbol is shared between instruction sets.
#pragma once

namespace tx::cpu {

// The baseline is SSE2 on x86-64 and NEON on AArch64.
enum class Isa { baseline, avx2, avx512 };

// The best instruction set of this CPU, or the one that the environment variable THESIS_EXT_ISA names. It is fixed for
// the life of the process, because packed weights depend on it.
Isa active_isa();
bool is_supported(Isa isa);
const char* isa_name(Isa isa);

#ifdef TX_ISA
constexpr Isa kIsa = Isa::TX_ISA;
#endif

}  // namespace tx::cpu

#ifdef __x86_64__
#define TX_DISPATCH(kernel)                                                                      \
  (::tx::cpu::active_isa() == ::tx::cpu::Isa::avx512 ? ::tx::cpu::kernel<::tx::cpu::Isa::avx512> \
   : ::tx::cpu::active_isa() == ::tx::cpu::Isa::avx2 ? ::tx::cpu::kernel<::tx::cpu::Isa::avx2>   \
                                                     : ::tx::cpu::kernel<::tx::cpu::Isa::baseline>)
#else
#define TX_DISPATCH(kernel) (::tx::cpu::kernel<::tx::cpu::Isa::baseline>)
#endif
