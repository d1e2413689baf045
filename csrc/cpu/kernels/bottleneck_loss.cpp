// Each worker takes a tile of sequences through encoder, sample, decoder, both loss terms and the whole backward pass
// before it starts the next tile. So the tape is reused, and memory does not grow with the batch.
#include "core/lstm.h"
#include "cpu/bottleneck.h"
#include "cpu/bottleneck_network.h"

namespace tx::cpu {
namespace {

using Params = BottleneckLossParams;

constexpr int64_t kChunkRows = 12 * kTileRows;

// How the work is cut. Tile `t` goes to worker `t % workers`, which fixes the order of every sum.
struct Plan {
  // A wide model has one worker, whose team shares out the columns of every product. Then the weights are read once for
  // all threads, and neither they nor their gradients are copied whole. Many threads with many sequences do without.
  bool by_columns;
  Team team;
  int workers, sequences, chunk_steps;  // The last two are the most that a tile and a chunk hold.
  int64_t tiles;

  explicit Plan(const Params& p) {
    constexpr int64_t kLeastRowsPerWorker = 16, kWideTile = 8 * kTileRows;
    const NetworkSizes &encoder = p.model.encoder, &decoder = p.model.decoder;
    const int hidden = greater(encoder.hidden, decoder.hidden), members = clamp(hidden / 64, 1, p.threads);
    const bool wide = hidden > 256;
    by_columns = wide && (members == p.threads || p.batch < kWideTile * members);
    team = {by_columns ? members : 1};
    // A small tile keeps the tape in the cache, but weights that outgrow the cache must serve more rows for each read.
    int64_t most = hidden <= 128 ? kTileRows : wide ? kWideTile : 2 * kTileRows;
    // Short sequences fill a chunk by their number.
    const int64_t least_rows = wide ? 4 * kChunkRows : kChunkRows;
    most = greater(most, least_rows / p.steps / kTileRows * kTileRows);
    const int64_t tape_floats = int64_t{wide ? 64 : 16} << 20;
    const int64_t step_floats = 10 * (encoder.layers * encoder.hidden + decoder.layers * decoder.hidden);
    if (p.has_backward()) most = clamp<int64_t>(team.size * tape_floats / (p.steps * step_floats), 1, most);
    workers =
        by_columns ? 1 : int(clamp<int64_t>(lesser(p.batch, p.batch * p.steps / kLeastRowsPerWorker), 1, p.threads));
    tiles = lesser(round_up<int64_t>(ceil_div(p.batch, most), workers), p.batch);
    sequences = tiles ? int(ceil_div(p.batch, tiles)) : 1;
    // Every chunk reads and writes all the sums of weight gradients, and by columns it also packs the weights.
    const int64_t rows = by_columns ? 4 * least_rows : least_rows;
    chunk_steps = int(ceil_div(p.steps, ceil_div(p.steps, ceil_div<int64_t>(rows, sequences))));
  }
};

struct Networks {
  PackingBuffer packing{};
  Network encoder, decoder;

  Networks(Arena& arena, const Params& p, const Plan& plan)
      : encoder(arena, p.model.encoder, options(p, plan, p.x_grad)),
        decoder(arena, p.model.decoder, options(p, plan, true)) {
    packing.data = arena.take(packing.floats);
  }

  Network::Options options(const Params& p, const Plan& plan, bool of_inputs) {
    using Gradients = Network::Gradients;
    const Gradients some = of_inputs ? Gradients::kWeightsAndInputs : Gradients::kWeights;
    return {p.has_backward() ? some : Gradients::kNone,
            {plan.team, p.quantize_forward},
            {plan.team, p.quantize_backward},
            plan.by_columns ? &packing : nullptr};
  }
};

// One past the last step that the mask keeps.
int64_t length_of(const Params& p, int64_t sequence) {
  int64_t length = p.steps;
  while (length > 0 && !p.keeps(sequence, length - 1)) --length;
  return length;
}

int64_t count_kept(const Params& p) {
  if (!p.mask) return p.batch * p.steps;
  int64_t kept = 0;
  for (int64_t i = 0; i < p.batch * p.steps; ++i) kept += p.mask[i] != 0;
  return kept;
}

// Rows with no padding between them, so that the Gaussian terms fill their vectors however few the columns are.
// They are written in order and in whole vectors, each row replacing what the last wrote past its end.
Rows take_dense_rows(Arena& arena, int64_t rows, int width) { return {arena.take(rows * width + kLanes), width}; }

void copy_rows(Rows to, Rows from, int rows, int width) {
  for (int row = 0; row < rows; ++row) {
    for (int j = 0; j < width; j += kLanes) store(to[row] + j, load(from[row] + j));
  }
}

// One step of one sequence.
struct Site {
  int row;        // In the chunk's buffers.
  int64_t index;  // In the (batch, steps) arrays.
  bool live;      // False in the padding, where the inputs are not read.
  bool kept;
};

// One worker's buffers for one network.
struct Buffers {
  const StateParams* state;
  LstmTape tape;
  Rows units, outputs, hidden_grads;
  ChunkGrads grads;
  WeightGrads sums;
};

class Worker {
 public:
  Worker(Arena& arena, const Params& p, const Plan& plan, const Networks& networks, int index)
      : p_(p), plan_(plan), networks_(networks), index_(index), backward_(p.has_backward()) {
    const BottleneckModel& m = p.model;
    const int64_t taped_steps = backward_ ? p.steps : plan.chunk_steps, taped_rows = plan.sequences * taped_steps;
    const int chunk_rows = plan.sequences * plan.chunk_steps;
    const auto take_buffers = [&](Buffers& own, const NetworkSizes& net, const StateParams& state,
                                  const NetworkWeights<float>& grads, int64_t unit_rows, int64_t hidden_grad_rows) {
      own.state = &state;
      own.tape = LstmTape(arena, net, plan.sequences, taped_steps);
      own.units = take_rows(arena, unit_rows, net.head);
      own.outputs = take_rows(arena, chunk_rows, net.outputs);
      if (!backward_) return;
      own.hidden_grads = take_rows(arena, hidden_grad_rows, net.hidden);
      own.grads = ChunkGrads(arena, net, plan.sequences, chunk_rows);
      own.sums = WeightGrads(arena, grads, plan.by_columns, {plan.team, p.quantize_backward});
    };
    // The decoder's head needs nothing from later steps, so its backward pass runs at once, and only the result is
    // taped.
    take_buffers(encoder_, m.encoder, p.encoder_state, p.encoder_grads, taped_rows, chunk_rows);
    take_buffers(decoder_, m.decoder, p.decoder_state, p.decoder_grads, chunk_rows, taped_rows);
    lengths_ = arena.take<int64_t>(plan.sequences);
    Rows* const code[] = {&code_.mean, &code_.std, &code_.slope, &noise_, &kept_};
    for (Rows* rows : code) *rows = take_dense_rows(arena, taped_rows, m.latent());
    const int widest = greater(m.latent(), m.categorical ? 0 : m.targets());
    for (float*& scratch : scratch_) scratch = take_dense_rows(arena, chunk_rows, widest).data;
  }

  void run(int64_t kept, Interrupt& interrupt) {
    nll_weight_ = p_.nll_weight() / float(greater<int64_t>(kept, 1));
    kl_weight_ = p_.kl_weight() / float(greater<int64_t>(kept, 1));
    if (backward_) for_both([](const Buffers& own) { own.sums.clear(); });
    for (int64_t tile = index_; tile < plan_.tiles; tile += plan_.workers) {
      start_tile(tile);
      const int64_t chunks = ceil_div<int64_t>(longest_, plan_.chunk_steps);
      for (int64_t i = 0; i < (backward_ ? 2 : 1) * chunks; ++i) {
        if (interrupt.poll(index_)) return;
        first_step_ = (i < chunks ? i : 2 * chunks - 1 - i) * plan_.chunk_steps;
        chunk_.steps = int(lesser<int64_t>(plan_.chunk_steps, longest_ - first_step_));
        chunk_.tape_row = backward_ ? first_step_ * chunk_.sequences : 0;
        chunk_.from_zero = first_step_ == 0 && !p_.encoder_state.start && !p_.decoder_state.start;
        i < chunks ? forward() : backward();
      }
      for_both([&](const Buffers& own) {
        for (int i = 0; own.state->start_grad && i < chunk_.sequences; ++i) {
          own.grads.write_state(i, own.state->start_grad, first_sequence_ + i);
        }
      });
    }
  }

  double nll() const { return nll_; }
  double kl() const { return kl_; }
  const WeightGrads& sums(bool of_decoder) const { return (of_decoder ? decoder_ : encoder_).sums; }

 private:
  template <class Body>
  TX_INLINE void for_both(Body body) const {
    body(encoder_);
    body(decoder_);
  }

  void start_tile(int64_t tile) {
    const int64_t size = p_.batch / plan_.tiles, larger = p_.batch % plan_.tiles;
    first_sequence_ = tile * size + lesser(tile, larger);
    chunk_.sequences = int(size + (tile < larger));
    longest_ = 0;
    for (int i = 0; i < chunk_.sequences; ++i) {
      const int64_t sequence = first_sequence_ + i;
      lengths_[i] = length_of(p_, sequence);
      longest_ = greater(longest_, lengths_[i]);
      zero_padding(p_.x_grad, p_.model.encoder.inputs, i);
      zero_padding(p_.y_grad, p_.model.targets(), i);
      zero_padding(p_.side_grad, p_.model.sides(), i);
      for_both([&](const Buffers& own) {
        own.tape.read_state(i, own.state->start, sequence);
        if (lengths_[i] > 0) return;
        // A sequence that is all padding hands its state on, and a NaN in it must not reach the gradients.
        own.tape.write_state(i, own.state->end, sequence);
        own.tape.read_state(i, nullptr, sequence);
      });
    }
    if (backward_) for_both([&](const Buffers& own) { own.grads.reset(chunk_.sequences); });
  }

  void zero_padding(float* grad, int width, int i) const {
    if (grad)
      fill(grad + ((first_sequence_ + i) * p_.steps + lengths_[i]) * width, 0.0f, (p_.steps - lengths_[i]) * width);
  }

  // In the order of the rows.
  template <class Body>
  TX_INLINE void for_each_site(Body body) const {
    const int sequences = chunk_.sequences;
    const int64_t steps = p_.steps, end = first_step_ + chunk_.steps;
    const uint8_t* const mask = p_.mask;
    int row = 0;
    for (int64_t step = first_step_; step < end; ++step) {
      int64_t index = first_sequence_ * steps + step;
      for (int i = 0; i < sequences; ++i, index += steps) {
        body(Site{row++, index, step < lengths_[i], !mask || mask[index]});
      }
    }
  }

  void forward() {
    const BottleneckModel& m = p_.model;
    gather(p_.x, m.encoder.inputs, encoder_.tape.inputs_of(0, chunk_));
    networks_.encoder.lstm_forward(encoder_.tape, chunk_);
    networks_.encoder.head_forward(encoder_.tape, chunk_, encoder_.units.from(chunk_.tape_row), encoder_.outputs);
    sample_code();
    if (p_.side) gather(p_.side, m.sides(), decoder_.tape.inputs_of(0, chunk_).from_column(m.latent()));
    networks_.decoder.lstm_forward(decoder_.tape, chunk_);
    networks_.decoder.head_forward(decoder_.tape, chunk_, decoder_.units, decoder_.outputs);
    m.categorical ? score_labels() : score_targets();
    write_last_states();
    if (!backward_) return for_both([&](const Buffers& own) { own.tape.rewind(chunk_); });
    networks_.decoder.head_backward(decoder_.tape, chunk_, decoder_.units, decoder_.grads,
                                    decoder_.hidden_grads.from(chunk_.tape_row), decoder_.sums);
  }

  void backward() {
    const BottleneckModel& m = p_.model;
    networks_.decoder.lstm_backward(decoder_.tape, chunk_, decoder_.hidden_grads.from(chunk_.tape_row), decoder_.grads,
                                    decoder_.sums);
    if (p_.side_grad) scatter(decoder_.grads.inputs_of(0).from_column(m.latent()), m.sides(), p_.side_grad);
    sample_code_backward();
    networks_.encoder.head_backward(encoder_.tape, chunk_, encoder_.units.from(chunk_.tape_row), encoder_.grads,
                                    encoder_.hidden_grads, encoder_.sums);
    networks_.encoder.lstm_backward(encoder_.tape, chunk_, encoder_.hidden_grads, encoder_.grads, encoder_.sums);
    if (p_.x_grad) scatter(encoder_.grads.inputs_of(0), m.encoder.inputs, p_.x_grad);
  }

  // Of the sequences that end in this chunk.
  void write_last_states() const {
    for (int i = 0; i < chunk_.sequences; ++i) {
      const int64_t steps = lengths_[i] - first_step_;
      if (steps < 1 || steps > chunk_.steps) continue;
      for_both([&](const Buffers& own) {
        own.tape.write_state(chunk_.tape_row + steps * chunk_.sequences + i, own.state->end, first_sequence_ + i);
      });
    }
  }

  // Fills a chunk's rows, in whole vectors, with `value(site, column, lanes in use)`.
  template <class Value>
  TX_INLINE void fill_rows(Rows to, int width, Value value) const {
    for_each_site([=](Site site) {
      for_each_vector(width, [=](int j, int used) { store(to[site.row] + j, value(site, j, used)); });
    });
  }

  void gather(const float* from, int width, Rows to) const {
    fill_rows(to, width, [=](Site site, int j, int used) {
      return site.live ? inf_to_nan(load_first(from + site.index * width + j, used)) : Vec{};
    });
  }

  void scatter(Rows from, int width, float* to, float sign = 1.0f) const {
    for_each_site([=](Site site) {
      for (int j = 0; site.live && j < width; ++j) to[site.index * width + j] = sign * from[site.row][j];
    });
  }

  // A head's outputs, or their gradients, are these two side by side.
  void split_halves(Rows from, int width, float* means, float* raw_stds) const {
    copy_rows({means, width}, from, chunk_.rows(), width);
    copy_rows({raw_stds, width}, from.from_column(width), chunk_.rows(), width);
  }

  void join_halves(float* means, float* raw_stds, int width, Rows to) const {
    copy_rows(to, {means, width}, chunk_.rows(), width);
    copy_rows(to.from_column(width), {raw_stds, width}, chunk_.rows(), width);
  }

  void sample_code() {
    const int latent = p_.model.latent();
    const int64_t row = chunk_.tape_row;
    float *means = code_.mean[row], *stds = code_.std[row], *slopes = code_.slope[row], *samples = scratch_[0];
    const float *noise = noise_[row], *kept = kept_[row];
    split_halves(encoder_.outputs, latent, means, stds);
    gather(p_.noise, latent, noise_.from(row));
    fill_rows(kept_.from(row), latent, [](Site site, int, int) { return splat(site.kept); });
    Vec kl{};
    for_each_vector(chunk_.rows() * latent, [&](int j, int used) {
      const Gaussian<Vec> z = gaussian(load(means + j), load(stds + j));
      store(stds + j, z.std);
      store(slopes + j, z.slope);
      store(samples + j, inf_to_nan(sample(z, load(noise + j))));
      kl += keep_first(load(kept + j) > 0 ? kl_term(z) : Vec{}, used);
    });
    kl_ += sum(kl);
    copy_rows(decoder_.tape.inputs_of(0, chunk_), {samples, latent}, chunk_.rows(), latent);
  }

  void sample_code_backward() const {
    const int latent = p_.model.latent(), count = chunk_.rows() * latent;
    const int64_t row = chunk_.tape_row;
    const float *means = code_.mean[row], *stds = code_.std[row], *slopes = code_.slope[row];
    const float *noise = noise_[row], *kept = kept_[row], weight = kl_weight_;
    float *mean_grads = scratch_[0], *raw_std_grads = scratch_[1];
    copy_rows({mean_grads, latent}, decoder_.grads.inputs_of(0), chunk_.rows(), latent);
    for (int j = 0; j < count; j += kLanes) {
      const Gaussian<Vec> z{load(means + j), load(stds + j), load(slopes + j)};
      const GaussianGrad<Vec> grad = code_grad(z, load(noise + j), load(mean_grads + j), weight * load(kept + j));
      store(mean_grads + j, grad.mean);
      store(raw_std_grads + j, grad.raw_std);
    }
    join_halves(mean_grads, raw_std_grads, latent, encoder_.grads.outputs);
  }

  void score_targets() {
    const int width = p_.model.targets();
    float *means = scratch_[0], *raw_stds = scratch_[1], *targets = scratch_[2];
    split_halves(decoder_.outputs, width, means, raw_stds);
    fill_rows({targets, width}, width, [y = p_.y, width](Site site, int j, int used) {
      return site.kept ? load_first(y + site.index * width + j, used) : splat(NAN);
    });
    Vec nll{};
    for_each_vector(chunk_.rows() * width, [&](int j, int used) {
      const Likelihood<Vec> term =
          likelihood(gaussian(load(means + j), load(raw_stds + j)), load(targets + j), nll_weight_);
      nll += keep_first(term.nll, used);
      store(means + j, term.grad.mean);
      store(raw_stds + j, term.grad.raw_std);
    });
    nll_ += sum(nll);
    if (backward_) join_halves(means, raw_stds, width, decoder_.grads.outputs);
    if (p_.y_grad) scatter({means, width}, width, p_.y_grad, -1.0f);
  }

  void score_labels() {
    const int classes = p_.model.targets();
    for_each_site([&](Site site) {
      const float* logits = decoder_.outputs[site.row];
      const Softmax softmax = softmax_of(logits, classes);
      const Label label(site.kept ? p_.labels[site.index] : kMissingLabel, classes);
      nll_ += label.nll(softmax, logits);
      for (int j = 0; backward_ && j < classes; j += kLanes) {
        store(decoder_.grads.outputs[site.row] + j,
              label.grad(softmax.probability(load(logits + j)), lane_numbers() + j, nll_weight_));
      }
    });
  }

  const Params& p_;
  const Plan& plan_;
  const Networks& networks_;
  const int index_;
  const bool backward_;
  float nll_weight_ = 0.0f, kl_weight_ = 0.0f;
  double nll_ = 0.0, kl_ = 0.0;

  int64_t first_sequence_ = 0, *lengths_ = nullptr, longest_ = 0, first_step_ = 0;
  Chunk chunk_{};

  Buffers encoder_{}, decoder_{};
  // These are dense. The first three are taped, and `kept_` is 1 or 0.
  Gaussian<Rows> code_{};
  Rows noise_{}, kept_{};
  float* scratch_[3] = {};
};

// The workspace: the packed networks, then each worker's state, then each worker's buffers.
struct Job {
  const Params& p;
  Arena arena;
  const Plan plan;
  Networks networks;
  struct alignas(64) Slot {
    Worker worker;
  }* slots;

  Job(const Params& params, void* workspace)
      : p(params), arena(workspace), plan(p), networks(arena, p, plan), slots(arena.take<Slot>(plan.workers)) {
    for (int i = 0; i < plan.workers; ++i) {
      const Slot slot{Worker(arena, p, plan, networks, i)};
      if (workspace) __builtin_memcpy(static_cast<void*>(slots + i), &slot, sizeof slot);
    }
  }

  // Calls `body(is decoder)` for both networks: side by side, if their weights are worth waking a thread for.
  template <class Body>
  void for_each_network(Body body) const {
    const int workers = !plan.by_columns && p.threads > 1 && p.model.encoder.hidden > 96 ? 2 : 1;
    for_each_worker(workers, [&](int worker) {
      for (int network = worker; network < 2; network += workers) body(network == 1);
    });
  }

  void report(int64_t kept) const {
    double nll = 0.0, kl = 0.0;
    for (int i = 0; i < plan.workers; ++i) {
      nll += slots[i].worker.nll();
      kl += slots[i].worker.kl();
    }
    p.report(nll, kl, kept);
    if (!p.has_backward()) return;
    for_each_network([&](bool decoder) {
      const WeightGrads& total = slots[0].worker.sums(decoder);
      for (int i = 1; i < plan.workers; ++i) total.add(slots[i].worker.sums(decoder));
      total.write();
    });
  }
};

}  // namespace

template <>
int64_t bottleneck_loss_bytes<kIsa>(const Params& params) {
  return Job(params, nullptr).arena.bytes();
}

template <>
void bottleneck_loss<kIsa>(const Params& params, Interrupt& interrupt) {
  Job job(params, params.workspace);
  prefer_huge_pages(params.workspace, job.arena.bytes());
  if (params.has_backward()) {
    float *first = params.encoder_grads.lstm[0].input_weight, *last = params.decoder_grads.output_bias;
    prefer_huge_pages(first, (last - first) * sizeof(float));
  }
  const int64_t kept = count_kept(params);
  job.for_each_network([&](bool decoder) { (decoder ? job.networks.decoder : job.networks.encoder).pack_weights(); });
  for_each_worker(job.plan.workers, [&](int i) { job.slots[i].worker.run(kept, interrupt); });
  job.report(kept);
}

}  // namespace tx::cpu
