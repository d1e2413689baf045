// Dividing a launch's jobs among threads and tiles.
#pragma once

#include "cpu/projection.h"
#include "cpu/tile.h"

namespace tx::cpu {
inline namespace TX_ISA {

// One worker's access to the jobs of a launch.
struct Jobs {
  Tickets& tickets;
  Interrupt* interrupt;
  int worker;

  TX_INLINE int64_t take(int64_t count) const { return tickets.take(count); }
  TX_INLINE bool are_cancelled() const { return interrupt && interrupt->poll(worker); }
};

struct Division {
  int workers;
  Share share;
};

TX_INLINE Division divide(const Program& program, int64_t jobs, int threads) {
  constexpr int64_t kCache = 128 << 10;  // The floats that stay in a second-level cache.
  int64_t weights = 0, products = 0;
  for (const Op* op = program.ops; op < program.ops + program.count; ++op) {
    const int64_t size = op->kind == OpKind::kDense ? int64_t{op->width} * program.ops[op->input].width : 0;
    weights += size, products += size * op->sites;
  }
  // One tile for all threads, if there is no job for some, or too few for each to repay its reading all the weights.
  const int64_t rows_per_job = products / greater<int64_t>(weights, 1);
  const bool as_crew =
      jobs < threads ? products > kCache * jobs : weights > 2 * kCache && jobs * rows_per_job <= 6 * threads;
  const int workers = as_crew ? 1 : static_cast<int>(lesser<int64_t>(threads, jobs));
  // Enough jobs to pay for streaming the weights, few enough for their records to stay in the cache, and such that each
  // worker gets a whole number of equal tiles.
  const int64_t most = clamp<int64_t>(greater(kCache, 2 * weights) / record_size(program, program.count), 1, 48);
  const int64_t each = ceil_div<int64_t>(jobs, workers);
  return {workers, {static_cast<int>(ceil_div(each, ceil_div(each, most))), as_crew ? threads : 1}};
}

// Runs `Worker(params, Share, arena).run(Jobs)` on each thread that gets tiles of its own, over `jobs` jobs.
template <class Worker, class Params>
TX_INLINE int64_t launch_workers(const Params& params, int64_t jobs, Launch launch) {
  if (jobs == 0) return 0;
  const Division division = divide(params.program, jobs, launch.threads);
  Arena counter;
  Worker{params, division.share, counter};
  if (launch.workspace) {
    Tickets tickets;
    for_each_worker(division.workers, [&](int worker) {
      Arena arena(static_cast<char*>(launch.workspace) + worker * counter.bytes());
      Worker(params, division.share, arena).run(Jobs{tickets, launch.interrupt, worker});
    });
  }
  return division.workers * counter.bytes();
}

}  // namespace TX_ISA
}  // namespace tx::cpu
