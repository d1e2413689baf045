#include "cpu/threads.h"

#include <stdexcept>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace tx::cpu {
namespace {

ParallelFor parallel_for = nullptr;

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // MXCSR: flush to zero, denormals are zero.
uint64_t float_control() { return _mm_getcsr(); }
void set_float_control(uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;  // FPCR: flush to zero.
uint64_t float_control() {
  uint64_t bits;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_float_control(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t float_control() { return 0; }
void set_float_control(uint64_t) {}
#endif

struct Job {
  void (*body)(int, void*);
  void* context;
};

// Saturated sigmoids produce denormals, which some CPUs handle a hundred times slower than other numbers.
void run_range(int64_t begin, int64_t end, void* context) {
  const Job& job = *static_cast<Job*>(context);
  const uint64_t saved = float_control();
  set_float_control(saved | kFlushBits);
  for (int64_t worker = begin; worker < end; ++worker) job.body(static_cast<int>(worker), job.context);
  set_float_control(saved);
}

}  // namespace

void set_parallel_for(ParallelFor function) { parallel_for = function; }

void run_workers(int workers, void (*body)(int, void*), void* context) {
  Job job{body, context};
  if (workers <= 1 || !parallel_for) return run_range(0, workers, &job);
  if (parallel_for(0, workers, 1, run_range, &job) != 0) throw std::runtime_error("torch_parallel_for failed");
}

}  // namespace tx::cpu
