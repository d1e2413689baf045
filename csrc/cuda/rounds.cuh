// Keeping jobs in flight in a block. In each round all are evaluated together, and one that ends gives its slot to the
// next, so no job waits for a harder one. A slot is a job's place in shared memory, and not one of core/slots.h.
//
// The jobs' sites go through the tile as many at a time as it has rows. Their sums are taken in the order of the sites,
// so a job's result depends neither on the tile's height nor on the other jobs.
#pragma once

#include "cuda/tile.cuh"

namespace tx::cuda {

// A job in flight. It is followed by its sums, their rounding errors, and the floats that the kernel asked for.
struct alignas(16) Slot {
  const float* latent;  // To evaluate next.
  int item;             // -1 once there are none left.
  int row;
  int live;  // In the n-th slot, which slot holds the n-th of the jobs that are left.
};

// What a round does with the jobs' outputs.
struct RoundOptions {
  const Context& context;
  const Observations& observed;  // Its targets may be null.
  float* points;                 // [rows, outputs], or null.
  float share;                   // If not 0, so much of each output is added to `points`, which otherwise it replaces.
  bool backward;
  bool fp16;  // Whether the large products are in fp16.
};

// The items are assigned to the blocks round-robin, `group` at a time, so a block meets the same ones in every pass.
struct Assignment {
  int64_t items;
  int group;

  // The block's n-th, or -1 if it has no more.
  __device__ __forceinline__ int item(unsigned n) const {
    const int64_t found = (int64_t{n / group} * gridDim.x + blockIdx.x) * group + n % group;
    return found < items ? static_cast<int>(found) : -1;
  }
};

struct Rounds {
  Tile tile;
  int dim, sites;
  int slots, first_slot, slot_stride;  // A quad before the first slot counts the items taken.
  int team_width;                      // Of the teams that move the jobs on.

  static constexpr int kLossSums = 3;  // The latent's gradient follows them.

  __device__ __forceinline__ float* extra(Slot& slot) const { return sums(slot) + 2 * (kLossSums + dim); }

  // Evaluates the block's items until all have ended. A barrier comes before all that `work` does, and one after. A
  // team calls its methods:
  //
  //   take(team, slot, item)             gives the item's Job; one with a null latent is passed over
  //   next(team, slot, loss, gradient)   takes in an evaluation, and gives the next latent, or null at the end
  template <class Work>
  __device__ __forceinline__ void run(const Assignment& assigned, const RoundOptions& options, const Work& work) const {
    if (threadIdx.x == 0) *taken() = 0;
    for (int live = -1;;) {
      __syncthreads();
      advance_slots(assigned, work, live < 0);
      __syncthreads();
      if ((live = gather()) == 0) return;
      for (int first = 0; first < live * sites; first += tile.rows) {
        evaluate(options, first, lesser(tile.rows, live * sites - first));
      }
    }
  }

  struct Job {
    const float* latent;
    int row;
  };

 private:
  __device__ __forceinline__ unsigned* taken() const { return tile.at<unsigned>(0, first_slot - 1); }
  __device__ __forceinline__ Slot& slot(int s) const { return *tile.at<Slot>(0, first_slot + s * slot_stride); }
  __device__ __forceinline__ Slot& live_slot(int n) const { return slot(slot(n).live); }
  static __device__ __forceinline__ float* sums(Slot& slot) { return reinterpret_cast<float*>(&slot + 1); }

  // Gives every slot the latent to evaluate next, or empties it.
  template <class Work>
  __device__ __forceinline__ void advance_slots(const Assignment& assigned, const Work& work, bool first) const {
    const WarpTeam team(team_width);
    for (int s = team.first_row(); s < slots; s += team.count()) {
      Slot& own = slot(s);
      int item = first ? 0 : own.item;
      if (item < 0) continue;
      float* const found = sums(own);
      Job job{nullptr, 0};
      if (!first) job = {work.next(team, own, {found[0], found[1], found[2]}, found + kLossSums), own.row};
      while (!job.latent && (item = assigned.item(team.from_leader(team.leads() ? atomicAdd(taken(), 1u) : 0u))) >= 0) {
        job = work.take(team, own, item);
      }
      team.sync();
      if (team.leads()) own.latent = job.latent, own.item = item, own.row = job.row;
    }
  }

  // Lists the live jobs, so that the last few do not pay for a whole tile, and returns their number. Every warp counts
  // them for itself.
  __device__ __forceinline__ int gather() const {
    const int lane = threadIdx.x % kWarp;
    int live = 0;
    for (int s = lane; s - lane < slots; s += kWarp) {
      const bool occupied = s < slots && slot(s).item >= 0;
      const unsigned ballot = __ballot_sync(kWholeWarp, occupied);
      if (occupied && threadIdx.x < kWarp) slot(live + __popc(ballot & ((1u << lane) - 1))).live = s;
      live += __popc(ballot);
    }
    return live;
  }

  // Takes `used` of the live jobs' sites, from the `first` on.
  __device__ __forceinline__ void evaluate(const RoundOptions& options, int first, int used) const {
    __syncthreads();
    tile.fill(0, used, [&](int row, int j) {
      const Slot& own = live_slot((first + row) / sites);
      if (j == 0) tile.header(row).row = own.row, tile.header(row).site = (first + row) % sites;
      return own.latent[j];
    });
    __syncthreads();
    tile.forward(tile.count, used, options.context, options.fp16);
    compare(options, used);
    __syncthreads();
    if (options.backward) tile.backward(used, options.fp16);
    accumulate(first, used, kLossSums + (options.backward ? dim : 0));
  }

  // Activates the outputs, and replaces them by the gradient that the backward pass starts from.
  __device__ __forceinline__ void compare(const RoundOptions& options, int used) const {
    const PackedOp& last = tile.op(tile.count - 1);
    const int width = last.op.width, values = tile.value_of(tile.count - 1);
    const Activation activation = last.op.activation;
    const float parameter = last.op.parameter;
    const Loss loss = options.observed.loss;
    const WarpTeam team(last.team);
    for (int row = team.first_row(); row < used; row += team.count()) {
      RowHeader& header = tile.header(row);
      const int64_t first = (int64_t{header.row} * sites + header.site) * width;
      const float* const targets = options.observed.targets ? options.observed.targets + first : nullptr;
      const float* weights = options.observed.weights_of(header.row);
      if (weights) weights += header.site * width;
      float* const output = tile.at(row, values);
      RowLoss<float> own;
      with_activation(activation, [&](auto kind) {
        // The targets come from global memory, so each is prefetched one iteration ahead.
        float target = targets && team.member() < width ? targets[team.member()] : 0.0f;
        team.each(width, [&](int j) {
          const float ahead = targets && j + team.width() < width ? targets[j + team.width()] : 0.0f;
          const Activated<float> a = activate<decltype(kind)::value>(output[j], parameter);
          if (options.points)
            options.points[first + j] =
                options.share ? fmaf(options.share, a.value, options.points[first + j]) : a.value;
          const float weight = weights ? weights[j] : 1.0f;  // Anything, where the cell is not observed.
          output[j] = a.slope * own.add(loss, a.value, target, target == target ? weight : 0.0f);
          target = ahead;
        });
      });
      const RowLoss<float> all{team.total_of(own.value), team.total_of(own.sensitivity), team.total_of(own.squares)};
      if (team.leads()) header.sums[0] = all.value, header.sums[1] = all.sensitivity, header.sums[2] = all.squares;
    }
  }

  // Adds the rows' first `count` sums to their jobs'. Kahan's summation keeps thousands of sites to float32's rounding.
  __device__ __forceinline__ void accumulate(int first, int used, int count) const {
    const int first_job = first / sites, gradient = tile.gradient_of(0);
    for_each_cell((first + used - 1) / sites + 1 - first_job, count, [&](int n, int k) {
      const int begin = (first_job + n) * sites - first;
      float *const total = sums(live_slot(first_job + n)) + k, *const error = total + kLossSums + dim;
      float sum = begin < 0 ? *total : 0.0f, compensation = begin < 0 ? *error : 0.0f;
      for (int row = greater(begin, 0); row < lesser(begin + sites, used); ++row) {
        const float part = k < kLossSums  ? tile.header(row).sums[k]
                           : gradient < 0 ? 0.0f
                                          : tile.at(row, gradient)[k - kLossSums];
        const float term = part - compensation, next = sum + term;
        compensation = is_finite(next) ? (next - sum) - term : 0.0f, sum = next;
      }
      *total = sum, *error = compensation;
    });
  }
};

// What a kernel needs of its rounds.
struct RoundsNeeds {
  const Program& program;
  int extra_floats;  // In each slot.
  int team_width;
  bool repeats;  // Whether the weights are read often enough to gain from a copy in shared memory.
  bool fp16 = program.quantized;
};

struct RoundsPlan {
  Rounds rounds;
  Shape shape;
};

// The shared memory that a tile of one row takes, without a copy of the weights.
int64_t row_bytes(const RoundsNeeds& needs);

// The rows of the tallest tile that the device has room for, which may be none.
int most_rows(const RoundsNeeds& needs, int device);

// Sizes the tiles so that `groups` of `group` jobs, at least one, cover the device.
RoundsPlan plan_rounds(const RoundsNeeds& needs, int64_t groups, int group, int device);

}  // namespace tx::cuda
