// A stack of its own, and switching to it.
#pragma once

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <memory>

namespace shim {

class Fiber {
 public:
  // The next switch to this fiber calls `entry`, which must not return.
  void restart(void (*entry)()) {
    if (!stack_) stack_.reset(new char[kStackBytes]);
    ASAN_UNPOISON_MEMORY_REGION(stack_.get(), kStackBytes);
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack_.get();
    context_.uc_stack.ss_size = kStackBytes;
    makecontext(&context_, entry, 0);
    suspended_ = false;
  }

  // Suspends this fiber, which is the running one, and resumes `next`.
  __attribute__((noinline, no_sanitize("address"))) void switch_to(Fiber& next) {
#ifdef __x86_64__
    // swapcontext makes a system call each time, and a test switches millions of times.
    suspended_ = true;
    if (__builtin_setjmp(registers_) == 0) next.resume();
#else
    swapcontext(&context_, &next.context_);
#endif
  }

 private:
  static constexpr size_t kStackBytes = 128 * 1024;

#ifdef __x86_64__
  __attribute__((noinline, no_sanitize("address"))) void resume() {
    if (suspended_) __builtin_longjmp(registers_, 1);
    setcontext(&context_);
  }

  void* registers_[5];
#endif
  bool suspended_ = false;
  std::unique_ptr<char[]> stack_;
  ucontext_t context_;
};

}  // namespace shim
