// Each worker takes a tile of sequences through encoder, sample, decoder, both loss terms and the whole backward pass
// before it starts the next tile. So the tape is reused, and memory does not grow with the batch.
#include "core/gaussian.h"
#include "core/lstm.h"
#include "cpu/bottleneck.h"
#include "cpu/bottleneck_network.h"
#include "cpu/threads.h"

namespace tx::cpu {
namespace {

using Params = BottleneckLossParams;

constexpr int64_t kChunkRows = 12 * kTileRows;

// How the batch is cut. Tile `t` goes to worker `t % workers`, which fixes the order of every sum.
struct Plan {
  int workers, sequences, chunk_steps;  // The last two are the most that a tile and a chunk hold.
  int64_t tiles;

  explicit Plan(const Params& p) {
    constexpr int64_t kLeastRowsPerWorker = 16, kTapeFloats = 16 << 20;
    const int hidden = greater(p.model.encoder.hidden, p.model.decoder.hidden);
    // A small tile keeps the tape in the cache, but weights that outgrow the cache must serve more rows for each read.
    int64_t most = hidden <= 128 ? kTileRows : hidden <= 256 ? 2 * kTileRows : 4 * kTileRows;
    // Short sequences fill a chunk by their number.
    most = greater(most, kChunkRows / p.steps / kTileRows * kTileRows);
    if (p.weight_grads) most = clamp<int64_t>(kTapeFloats / (p.steps * 20 * hidden), 1, most);
    workers = int(clamp<int64_t>(lesser(p.batch, p.batch * p.steps / kLeastRowsPerWorker), 1, p.threads));
    tiles = lesser(round_up<int64_t>(ceil_div(p.batch, most), workers), p.batch);
    sequences = tiles ? int(ceil_div(p.batch, tiles)) : 1;
    // Every chunk reads and writes all the sums of weight gradients.
    const int64_t rows = hidden <= 256 ? kChunkRows : 3 * kChunkRows;
    chunk_steps = int(ceil_div(p.steps, ceil_div(p.steps, ceil_div<int64_t>(rows, sequences))));
  }
};

struct Networks {
  Network encoder, decoder;

  Networks(Arena& arena, const Params& p)
      : encoder(arena, p.model.encoder, gradients(p, p.x_grad)), decoder(arena, p.model.decoder, gradients(p, true)) {}

  static Network::Gradients gradients(const Params& p, bool of_inputs) {
    if (!p.weight_grads) return Network::Gradients::kNone;
    return of_inputs ? Network::Gradients::kWeightsAndInputs : Network::Gradients::kWeights;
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

// One step of one sequence.
struct Site {
  int row;        // In the chunk's buffers.
  int64_t index;  // In the (batch, steps) arrays.
  bool live;      // False in the padding, where the inputs are not read.
  bool kept;
};

class Worker {
 public:
  Worker(Arena& arena, const Params& p, const Plan& plan, const Networks& networks)
      : p_(p), plan_(plan), networks_(networks), backward_(p.weight_grads) {
    const BottleneckModel& m = p.model;
    const int64_t taped_steps = backward_ ? p.steps : plan.chunk_steps;
    const int chunk_rows = plan.sequences * plan.chunk_steps;
    encoder_tape_ = LstmTape(arena, m.encoder, plan.sequences, taped_steps);
    decoder_tape_ = LstmTape(arena, m.decoder, plan.sequences, taped_steps);
    code_tape_ = HeadTape(arena, m.encoder, plan.sequences * taped_steps);
    prediction_ = HeadTape(arena, m.decoder, chunk_rows);
    if (!backward_) return;
    decoder_hidden_grads_ = take_rows(arena, plan.sequences * taped_steps, m.decoder.hidden);
    encoder_hidden_grads_ = take_rows(arena, chunk_rows, m.encoder.hidden);
    encoder_grads_ = ChunkGrads(arena, m.encoder, plan.sequences, chunk_rows);
    decoder_grads_ = ChunkGrads(arena, m.decoder, plan.sequences, chunk_rows);
    encoder_sums_ = WeightGrads(arena, m.encoder);
    decoder_sums_ = WeightGrads(arena, m.decoder);
  }

  void run(int worker, int64_t kept, Interrupt& interrupt) {
    nll_weight_ = p_.nll_weight() / float(greater<int64_t>(kept, 1));
    kl_weight_ = p_.kl_weight() / float(greater<int64_t>(kept, 1));
    if (backward_) {
      encoder_sums_.clear();
      decoder_sums_.clear();
    }
    for (int64_t tile = worker; tile < plan_.tiles; tile += plan_.workers) {
      start_tile(tile);
      const int64_t chunks = ceil_div<int64_t>(longest_, plan_.chunk_steps);
      for (int64_t i = 0; i < (backward_ ? 2 : 1) * chunks; ++i) {
        if (interrupt.poll(worker)) return;
        first_step_ = (i < chunks ? i : 2 * chunks - 1 - i) * plan_.chunk_steps;
        chunk_.steps = int(lesser<int64_t>(plan_.chunk_steps, longest_ - first_step_));
        i < chunks ? forward() : backward();
      }
    }
  }

  double nll() const { return nll_; }
  double kl() const { return kl_; }
  const WeightGrads& sums(bool of_decoder) const { return of_decoder ? decoder_sums_ : encoder_sums_; }

 private:
  void start_tile(int64_t tile) {
    const int64_t size = p_.batch / plan_.tiles, larger = p_.batch % plan_.tiles;
    first_sequence_ = tile * size + lesser(tile, larger);
    chunk_.sequences = int(size + (tile < larger));
    longest_ = 0;
    for (int i = 0; i < chunk_.sequences; ++i) {
      lengths_[i] = length_of(p_, first_sequence_ + i);
      longest_ = greater(longest_, lengths_[i]);
      zero_padding(p_.x_grad, p_.model.encoder.inputs, i);
      zero_padding(p_.y_grad, p_.model.targets(), i);
      zero_padding(p_.side_grad, p_.model.sides(), i);
    }
    const Rows states[] = {encoder_tape_.hidden, encoder_tape_.cell, decoder_tape_.hidden, decoder_tape_.cell};
    for (const Rows state : states) fill(state.data, 0.0f, chunk_.sequences * state.stride);
    if (!backward_) return;
    encoder_grads_.reset(chunk_.sequences);
    decoder_grads_.reset(chunk_.sequences);
  }

  void zero_padding(float* grad, int width, int i) const {
    if (grad)
      fill(grad + ((first_sequence_ + i) * p_.steps + lengths_[i]) * width, 0.0f, (p_.steps - lengths_[i]) * width);
  }

  template <class Body>
  TX_INLINE void for_each_site(Body body) const {
    const Chunk chunk = chunk_;
    for (int i = 0; i < chunk.sequences; ++i) {
      const int64_t sequence = first_sequence_ + i, length = lengths_[i];
      for (int64_t step = first_step_, row = i; row < chunk.rows(); ++step, row += chunk.sequences) {
        body(Site{int(row), sequence * p_.steps + step, step < length, p_.keeps(sequence, step)});
      }
    }
  }

  int64_t tape_row() const { return backward_ ? first_step_ * chunk_.sequences : 0; }

  void forward() {
    const LstmTape encoder = encoder_tape_.from(tape_row()), decoder = decoder_tape_.from(tape_row());
    const HeadTape code = code_tape_.from(tape_row());
    const Rows decoder_hidden = decoder.hidden.from(chunk_.sequences);
    gather(p_.x, p_.model.encoder.inputs, encoder.inputs);
    networks_.encoder.lstm_forward(encoder, chunk_);
    networks_.encoder.head_forward(encoder.hidden.from(chunk_.sequences), code, chunk_.rows());
    sample_code(code.outputs, decoder.inputs);
    if (p_.side) gather(p_.side, p_.model.sides(), {decoder.inputs.data + p_.model.latent(), decoder.inputs.stride});
    networks_.decoder.lstm_forward(decoder, chunk_);
    networks_.decoder.head_forward(decoder_hidden, prediction_, chunk_.rows());
    score_prediction();
    if (backward_) {
      // This head's backward pass needs nothing from later steps, so it runs while its activations are in the cache.
      networks_.decoder.head_backward(decoder_hidden, prediction_, chunk_.rows(), decoder_grads_,
                                      decoder_hidden_grads_.from(tape_row()), decoder_sums_);
    } else {
      encoder.rewind(chunk_);
      decoder.rewind(chunk_);
    }
  }

  void backward() {
    const BottleneckModel& m = p_.model;
    const LstmTape encoder = encoder_tape_.from(tape_row());
    const HeadTape code = code_tape_.from(tape_row());
    networks_.decoder.lstm_backward(decoder_tape_.from(tape_row()), chunk_, decoder_hidden_grads_.from(tape_row()),
                                    decoder_grads_, decoder_sums_);
    if (p_.side_grad) scatter(decoder_grads_.carried, m.decoder.hidden + m.latent(), m.sides(), p_.side_grad);
    sample_code_backward(code.outputs);
    networks_.encoder.head_backward(encoder.hidden.from(chunk_.sequences), code, chunk_.rows(), encoder_grads_,
                                    encoder_hidden_grads_, encoder_sums_);
    networks_.encoder.lstm_backward(encoder, chunk_, encoder_hidden_grads_, encoder_grads_, encoder_sums_);
    if (p_.x_grad) scatter(encoder_grads_.carried, m.encoder.hidden, m.encoder.inputs, p_.x_grad);
  }

  void gather(const float* from, int width, Rows to) const {
    for_each_site([&](Site site) {
      site.live ? read_input(to[site.row], from + site.index * width, width) : fill(to[site.row], 0.0f, width);
    });
  }

  void scatter(Rows from, int column, int width, float* to) const {
    for_each_site([&](Site site) {
      if (site.live) copy(to + site.index * width, from[site.row] + column, width);
    });
  }

  TX_INLINE Vec noise_at(Site site, int column, int used) const {
    return site.live ? load_first(p_.noise + site.index * p_.model.latent() + column, used) : Vec{};
  }

  void sample_code(Rows code, Rows samples) {
    const int latent = p_.model.latent();
    Vec kl{};
    for_each_site([&](Site site) {
      for_each_vector(latent, [&](int j, int used) {
        const Gaussian<Vec> z = gaussian(load(code[site.row] + j), load(code[site.row] + latent + j));
        store(samples[site.row] + j, inf_to_nan(sample(z, noise_at(site, j, used))));
        if (site.kept) kl += keep_first(kl_term(z), used);
      });
    });
    kl_ += sum(kl);
  }

  void sample_code_backward(Rows code) const {
    const int latent = p_.model.latent();
    for_each_site([&](Site site) {
      const float* sample_grads = decoder_grads_.carried[site.row] + p_.model.decoder.hidden;
      for_each_vector(latent, [&](int j, int used) {
        const Gaussian<Vec> z = gaussian(load(code[site.row] + j), load(code[site.row] + latent + j));
        const GaussianGrad<Vec> grad =
            code_grad(z, noise_at(site, j, used), load(sample_grads + j), site.kept ? kl_weight_ : 0.0f);
        store_first(encoder_grads_.outputs[site.row] + j, grad.mean, used);
        store_first(encoder_grads_.outputs[site.row] + latent + j, grad.raw_std, used);
      });
    });
  }

  void score_prediction() {
    const int targets = p_.model.targets();
    Vec nll{};
    for_each_site([&](Site site) {
      const float* outputs = prediction_.outputs[site.row];
      for_each_vector(targets, [&](int j, int used) {
        const int64_t at = site.index * targets + j;
        const Vec target = site.kept ? load_first(p_.y + at, used) : splat(__builtin_nanf(""));
        const Likelihood<Vec> term =
            likelihood(gaussian(load(outputs + j), load(outputs + targets + j)), target, nll_weight_);
        nll += keep_first(term.nll, used);
        if (!backward_) return;
        store_first(decoder_grads_.outputs[site.row] + j, term.grad.mean, used);
        store_first(decoder_grads_.outputs[site.row] + targets + j, term.grad.raw_std, used);
        if (p_.y_grad) store_first(p_.y_grad + at, -term.grad.mean, used);
      });
    });
    nll_ += sum(nll);
  }

  const Params& p_;
  const Plan& plan_;
  const Networks& networks_;
  const bool backward_;
  float nll_weight_ = 0.0f, kl_weight_ = 0.0f;
  double nll_ = 0.0, kl_ = 0.0;

  int64_t first_sequence_ = 0, lengths_[kChunkRows] = {}, longest_ = 0, first_step_ = 0;
  Chunk chunk_{};

  LstmTape encoder_tape_{}, decoder_tape_{};
  HeadTape code_tape_{}, prediction_{};
  Rows decoder_hidden_grads_{}, encoder_hidden_grads_{};
  ChunkGrads encoder_grads_{}, decoder_grads_{};
  WeightGrads encoder_sums_{}, decoder_sums_{};
};

// Calls `body(is decoder)` for both networks: side by side, if their weights are worth waking a thread for.
template <class Body>
void for_each_network(const Params& p, Body body) {
  const int workers = p.threads > 1 && p.model.encoder.hidden > 96 ? 2 : 1;
  for_each_worker(workers, [&](int worker) {
    for (int network = worker; network < 2; network += workers) body(network == 1);
  });
}

// The workspace: the packed networks, then each worker's state, then each worker's buffers.
struct Job {
  Arena arena;
  const Plan plan;
  Networks networks;
  struct alignas(64) Slot {
    Worker worker;
  }* slots;

  Job(const Params& p, void* workspace)
      : arena(workspace), plan(p), networks(arena, p), slots(arena.take<Slot>(plan.workers)) {
    for (int i = 0; i < plan.workers; ++i) {
      const Slot slot{Worker(arena, p, plan, networks)};
      if (workspace) __builtin_memcpy(static_cast<void*>(slots + i), &slot, sizeof slot);
    }
  }

  void report(const Params& p, int64_t kept) const {
    double nll = 0.0, kl = 0.0;
    for (int i = 0; i < plan.workers; ++i) {
      nll += slots[i].worker.nll();
      kl += slots[i].worker.kl();
    }
    p.report(nll, kl, kept);
    if (!p.weight_grads) return;
    float* flat = p.weight_grads;
    const GaussianLstm<float> grads[] = {carve_like(p.model.encoder, flat), carve_like(p.model.decoder, flat)};
    for_each_network(p, [&](bool decoder) {
      const WeightGrads& total = slots[0].worker.sums(decoder);
      for (int i = 1; i < plan.workers; ++i) total.add(slots[i].worker.sums(decoder));
      total.write(grads[decoder]);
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
  const int64_t kept = count_kept(params);
  for_each_network(params,
                   [&](bool decoder) { (decoder ? job.networks.decoder : job.networks.encoder).pack_weights(); });
  for_each_worker(job.plan.workers, [&](int i) { job.slots[i].worker.run(i, kept, interrupt); });
  job.report(params, kept);
}

}  // namespace tx::cpu
