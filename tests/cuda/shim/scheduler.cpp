#include "scheduler.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace tx::cuda {
__align__(32) float4 shared_block[shim::kSharedCapacity / sizeof(float4)];
}

namespace shim {
namespace {

constexpr int kMaxThreads = 1024;

struct Thread {
  dim3 index;
  Site site;       // Where it waits, or last waited.
  unsigned mask;   // The lanes it waits for; 0 unless it is in a warp operation.
  int source;      // The lane whose value it wants.
  uint64_t value;  // What it offers while it waits, and what it gets when it wakes.
};

struct Warp {
  unsigned ready, exchanging;
};

bool operator==(Site a, Site b) { return a.line == b.line && (a.file == b.file || !std::strcmp(a.file, b.file)); }

std::string spell(Site site) { return std::string(site.file) + ":" + std::to_string(site.line); }

dim3 unflatten(size_t index, dim3 shape) {
  return dim3(index % shape.x, index / shape.x % shape.y, index / shape.x / shape.y);
}

template <class Body>
void for_each_lane(unsigned mask, Body body) {
  for (; mask; mask &= mask - 1) body(__builtin_ctz(mask));
}

Fiber host, fibers[kMaxThreads];

// One launch. A random warp runs until all its lanes wait, in a random order: the most skew that a GPU could show.
class Grid {
 public:
  Grid(const cudaLaunchConfig_t& config, void (*body)(void*), void* context)
      : shared_bytes_(config.dynamicSmemBytes),
        body_(body),
        context_(context),
        threads_(blockDim.x * blockDim.y * blockDim.z),
        warps_((threads_.size() + 31) / 32),
        random_(++shim_controls.seed * 2654435761u) {}

  std::string run() {
    running = this;
    for (int t = 0; t < size(); ++t) {
      threads_[t].index = unflatten(t, blockDim);
      fibers[t].restart([] { running->thread_main(); });
    }
    std::vector<size_t> order(size_t{gridDim.x} * gridDim.y * gridDim.z);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_);
    for (size_t i = 0; i < order.size() && fault_.empty(); ++i) run_block(order[i]);
    shim_controls.barriers = barriers_.size();
    return fault_;
  }

  int block_barrier(bool vote, Site site) {
    const auto known = std::find_if(barriers_.begin(), barriers_.end(), [&](Site other) { return other == site; });
    const int number = known - barriers_.begin();
    if (known == barriers_.end()) barriers_.push_back(site);
    if (number == shim_controls.skipped_barrier) return vote;
    if (arrived_ > 0 && !(site == barrier_)) fail("divergent barrier: " + spell(site) + " and " + spell(barrier_));
    Thread& me = threads_[current_];
    barrier_ = me.site = site;
    votes_ += vote;
    if (++arrived_ == size()) {
      ++shim_controls.waits;
      for (Thread& thread : threads_) thread.value = votes_;
      wake_all();
    }
    yield();
    return static_cast<int>(me.value);
  }

  uint64_t warp_exchange(unsigned mask, uint64_t value, int source, Site site, Collective complete = nullptr) {
    if (!(mask >> lane() & 1)) fail("a lane is missing from its own mask at " + spell(site));
    if (source != kBallot && !(mask >> source & 1)) fail("a shuffle reads outside its mask at " + spell(site));
    Thread& me = threads_[current_];
    me = {me.index, site, mask, source, value};
    Warp& warp = warps_[current_ / 32];
    warp.exchanging |= 1u << lane();
    if ((warp.exchanging & mask) == mask) exchange(warp, &me - lane(), mask, site, complete);
    yield();
    return me.value;
  }

  int lane() const { return current_ % 32; }

  static inline Grid* running = nullptr;

 private:
  int size() const { return static_cast<int>(threads_.size()); }

  void run_block(size_t block) {
    // All bits set is a NaN. Memory past what the launch asked for is poisoned for ASan, and watched without it.
    char* const shared = reinterpret_cast<char*>(tx::cuda::shared_block);
    const size_t spare = kSharedCapacity - shared_bytes_, watched = std::min<size_t>(spare, 4096);
    std::memset(shared, 0xff, shared_bytes_ + watched);
    ASAN_POISON_MEMORY_REGION(shared + shared_bytes_, spare);
    blockIdx = unflatten(block, gridDim);
    finished_ = 0;
    wake_all();
    host.switch_to(next());
    ASAN_UNPOISON_MEMORY_REGION(shared + shared_bytes_, spare);
    if (!fault_.empty()) return;
    const auto stuck = std::find_if(threads_.begin(), threads_.end(), [](const Thread& t) { return t.mask != 0; });
    if (finished_ < size()) {
      fault_ = "divergent barrier: not every thread reaches " + spell(stuck == threads_.end() ? barrier_ : stuck->site);
    } else if (std::any_of(shared + shared_bytes_, shared + shared_bytes_ + watched,
                           [](char c) { return c != '\xff'; })) {
      fault_ = "a write past the end of shared memory";
    }
  }

  void thread_main() {
    for (;;) {
      body_(context_);
      ++finished_;
      yield();
    }
  }

  void wake_all() {
    arrived_ = votes_ = 0;
    for (int w = 0; w * 32 < size(); ++w) warps_[w].ready = ~0u >> std::max(0, 32 * (w + 1) - size());
    warp_ = random_() % warps_.size();
  }

  // Completes a warp operation, if the lanes it names are all in this one and not in another.
  void exchange(Warp& warp, Thread* lanes, unsigned mask, Site site, Collective complete) {
    uint64_t offered[32];
    unsigned together = 0, ballot = 0;
    for_each_lane(mask, [&](int l) {
      offered[l] = lanes[l].value;
      together |= unsigned{lanes[l].mask == mask && lanes[l].site == site} << l;
      ballot |= unsigned{lanes[l].value != 0} << l;
    });
    if (together != mask) return;
    if (complete) {
      void* calls[32];
      for_each_lane(mask, [&](int l) { calls[l] = reinterpret_cast<void*>(offered[l]); });
      if (const char* fault = complete(calls)) fail(fault + (" at " + spell(site)));
    }
    for_each_lane(mask, [&](int l) {
      lanes[l].value = lanes[l].source == kBallot ? ballot : offered[lanes[l].source];
      lanes[l].mask = 0;
    });
    warp.exchanging &= ~mask;
    warp.ready |= mask;
  }

  // Chooses the thread to run next; the host when none can.
  Fiber& next() {
    if (!warps_[warp_].ready) {
      if (std::none_of(warps_.begin(), warps_.end(), [](Warp warp) { return warp.ready; })) return host;
      do warp_ = random_() % warps_.size();
      while (!warps_[warp_].ready);
    }
    unsigned& ready = warps_[warp_].ready;
    const int from = random_() >> 8 & 31;
    const int chosen = ready >> from ? from + __builtin_ctz(ready >> from) : __builtin_ctz(ready);
    ready &= ~(1u << chosen);
    current_ = 32 * warp_ + chosen;
    threadIdx = threads_[current_].index;
    return fibers[current_];
  }

  void yield() {
    Fiber& me = fibers[current_];
    Fiber& other = next();
    if (&other != &me) me.switch_to(other);
  }

  // Abandons the launch.
  void fail(const std::string& fault) {
    fault_ = fault;
    fibers[current_].switch_to(host);
  }

  size_t shared_bytes_;
  void (*body_)(void*);
  void* context_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::vector<Site> barriers_;
  std::minstd_rand random_;
  std::string fault_;
  Site barrier_{};
  int current_ = 0, warp_ = 0, arrived_ = 0, votes_ = 0, finished_ = 0;
};

}  // namespace

std::string run_grid(const cudaLaunchConfig_t& config, void (*body)(void*), void* context) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  return Grid(config, body, context).run();
}

int block_barrier(bool vote, Site site) { return Grid::running->block_barrier(vote, site); }

uint64_t warp_exchange(unsigned mask, uint64_t value, int source, Site site) {
  return Grid::running->warp_exchange(mask, value, source, site);
}

void warp_collective(void* call, Collective complete, Site site) {
  if (lane() == shim_controls.absent_lane) return;
  Grid::running->warp_exchange(~0u, reinterpret_cast<uintptr_t>(call), kBallot, site, complete);
}

int lane() { return Grid::running->lane(); }

}  // namespace shim
