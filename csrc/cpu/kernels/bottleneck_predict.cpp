// Three passes, each spread over the threads: encode the sequences, decode groups of paths, merge the groups' moments.
// Grouping the paths gives every thread work even when there is a single series.
#include "core/lstm.h"
#include "cpu/bottleneck.h"
#include "cpu/bottleneck_network.h"

namespace tx::cpu {
namespace {

using Params = BottleneckPredictParams;

constexpr int kGroupPaths = 16;  // Fixed, so that the order of the sums is too.
constexpr int kMaxTileRows = 4 * kTileRows, kChunkRows = 72;

struct Buffers {
  LstmTape lstm;
  Rows units, outputs;
};

// One network, applied to `batch` sequences of `paths` rows each, in tiles.
class Pass {
 public:
  struct Tile {
    int64_t first_sequence;
    int sequences, first_path, paths;
  };

  Pass(Arena& arena, const Params& p, const NetworkWeights<const float>& net, int paths)
      : p_(p), network_(arena, net, {}), paths_(paths) {
    // Waking a thread costs about as much as this many multiply-adds.
    constexpr int64_t kWorkPerThread = 1 << 19;
    const int64_t work = p.batch * p.steps * paths * 4 * net.hidden * ((2 * net.layers - 1) * net.hidden + net.inputs);
    const int threads = int(clamp<int64_t>(work / kWorkPerThread, 1, p.threads));
    const int tile_paths = lesser(paths, kGroupPaths);
    tile_sequences_ = int(clamp<int64_t>(ceil_div<int64_t>(p.batch, threads), 1, kMaxTileRows / tile_paths));
    tiles_ = ceil_div<int64_t>(p.batch, tile_sequences_) * groups();
    workers_ = int(lesser<int64_t>(threads, tiles_));
    const int rows = tile_sequences_ * tile_paths;
    chunk_steps_ = int(lesser<int64_t>(ceil_div(kChunkRows, rows), p.steps));
    buffers_ = arena.take<Buffers>(workers_);
    for (int i = 0; i < workers_; ++i) {
      const Buffers own{LstmTape(arena, net, rows, chunk_steps_), take_rows(arena, rows * chunk_steps_, net.head),
                        take_rows(arena, rows * chunk_steps_, net.outputs)};
      if (buffers_) buffers_[i] = own;
    }
  }

  int groups() const { return ceil_div(paths_, kGroupPaths); }

  // For each step of each sequence of a tile, calls `feed(tile, sequence, step, its paths' input rows)` and later
  // `take(tile, sequence, step, its paths' output rows)`.
  template <class Feed, class Take>
  void run(const StateParams& state, Interrupt& interrupt, Feed feed, Take take) {
    network_.pack_weights();
    Tickets tickets;
    for_each_worker(workers_, [&](int worker) {
      const Buffers& own = buffers_[worker];
      for (int64_t index; (index = tickets.take()) < tiles_;) {
        const Tile tile = tile_at(index);
        for_each_path(tile, [&](int row, int64_t path) { own.lstm.read_state(row, state.start, path); });
        for (int64_t step = 0; step < p_.steps; step += chunk_steps_) {
          if (interrupt.poll(worker)) return;
          const Chunk chunk{tile.sequences * tile.paths, int(lesser<int64_t>(chunk_steps_, p_.steps - step))};
          visit(tile, step, chunk, own.lstm.inputs, feed);
          network_.lstm_forward(own.lstm, chunk);
          network_.head_forward(own.lstm, chunk, own.units, own.outputs);
          visit(tile, step, chunk, own.outputs, take);
          own.lstm.rewind(chunk);
        }
        for_each_path(tile, [&](int row, int64_t path) { own.lstm.write_state(row, state.end, path); });
      }
    });
  }

 private:
  Tile tile_at(int64_t index) const {
    const int64_t first_sequence = index / groups() * tile_sequences_;
    const int first_path = int(index % groups()) * kGroupPaths;
    return {first_sequence, int(lesser<int64_t>(tile_sequences_, p_.batch - first_sequence)), first_path,
            lesser(kGroupPaths, paths_ - first_path)};
  }

  // Calls `body(row of the tape, the path's number among all sequences')` for each path of the tile.
  template <class Body>
  void for_each_path(Tile tile, Body body) const {
    for (int row = 0; row < tile.sequences * tile.paths; ++row) {
      body(row, (tile.first_sequence + row / tile.paths) * paths_ + tile.first_path + row % tile.paths);
    }
  }

  template <class Body>
  static void visit(Tile tile, int64_t first_step, Chunk chunk, Rows rows, Body body) {
    for (int step = 0; step < chunk.steps; ++step) {
      for (int i = 0; i < tile.sequences; ++i) {
        body(tile, tile.first_sequence + i, first_step + step, rows.from(step * chunk.sequences + i * tile.paths));
      }
    }
  }

  const Params& p_;
  Network network_;
  const int paths_;
  int tile_sequences_, chunk_steps_, workers_;
  int64_t tiles_;
  Buffers* buffers_;
};

class Job {
 public:
  Job(Arena& arena, const Params& p)
      : p_(p),
        encoder_(arena, p, p.model.encoder, 1),
        decoder_(arena, p, p.model.decoder, p.paths),
        codes_(take_rows(arena, p.batch * p.steps, 2 * p.model.latent())),
        means_(arena.take(decoder_.groups() * outputs())),
        spreads_(arena.take(decoder_.groups() * outputs())) {}

  void encode(Interrupt& interrupt) {
    const int inputs = p_.model.encoder.inputs;
    encoder_.run(
        p_.encoder_state, interrupt,
        [&](Pass::Tile, int64_t sequence, int64_t step, Rows rows) {
          read_input(rows.data, p_.x + (sequence * p_.steps + step) * inputs, inputs);
        },
        [&](Pass::Tile, int64_t sequence, int64_t step, Rows rows) {
          copy(codes_[sequence * p_.steps + step], rows.data, 2 * p_.model.latent());
        });
  }

  void decode(Interrupt& interrupt) {
    decoder_.run(
        p_.decoder_state, interrupt,
        [&](Pass::Tile tile, int64_t sequence, int64_t step, Rows rows) { sample_paths(tile, sequence, step, rows); },
        [&](Pass::Tile tile, int64_t sequence, int64_t step, Rows rows) { mix_paths(tile, sequence, step, rows); });
  }

  void merge() const {
    constexpr int64_t kBlock = 1 << 14;
    const int workers = int(lesser<int64_t>(ceil_div(outputs(), kBlock), p_.threads));
    for_each_worker(workers, [&](int worker) {
      for (int64_t first = worker * kBlock; first < outputs(); first += workers * kBlock) {
        for_each_vector(int(lesser(kBlock, outputs() - first)),
                        [&](int j, int used) { merge_groups(first + j, used); });
      }
    });
  }

 private:
  int64_t outputs() const { return p_.batch * p_.steps * p_.model.targets(); }

  void sample_paths(Pass::Tile tile, int64_t sequence, int64_t step, Rows inputs) const {
    const int latent = p_.model.latent(), sides = p_.model.sides();
    const int64_t index = sequence * p_.steps + step;
    const float* noise = p_.noise + (step * p_.paths + tile.first_path) * latent;
    for_each_vector(latent, [&](int j, int used) {
      const Gaussian<Vec> z = gaussian(load(codes_[index] + j), load(codes_[index] + latent + j));
      for (int path = 0; path < tile.paths; ++path) {
        store(inputs[path] + j, inf_to_nan(sample(z, load_first(noise + path * latent + j, used))));
      }
    });
    for (int path = 0; sides > 0 && path < tile.paths; ++path) {
      read_input(inputs[path] + latent, p_.side + index * sides, sides);
    }
  }

  void mix_paths(Pass::Tile tile, int64_t sequence, int64_t step, Rows rows) const {
    const int targets = p_.model.targets();
    const int64_t at = tile.first_path / kGroupPaths * outputs() + (sequence * p_.steps + step) * targets;
    Softmax softmax[kGroupPaths] = {};
    for (int path = 0; p_.model.categorical && path < tile.paths; ++path)
      softmax[path] = softmax_of(rows[path], targets);
    for_each_vector(targets, [&](int j, int used) {
      Mixture<Vec> mixture{};
      for (int path = 0; path < tile.paths; ++path) {
        const Vec first = load(rows[path] + j);
        mixture.add(p_.model.categorical ? indicator(softmax[path].probability(first))
                                         : Mixture<Vec>::of(gaussian(first, load(rows[path] + targets + j))));
      }
      store_first(means_ + at + j, mixture.mean, used);
      store_first(spreads_ + at + j, mixture.spread, used);
    });
  }

  void merge_groups(int64_t first, int used) const {
    Mixture<Vec> mixture{};
    for (int group = 0; group < decoder_.groups(); ++group) {
      const int64_t at = group * outputs() + first;
      const int paths = lesser(kGroupPaths, p_.paths - group * kGroupPaths);
      mixture.add({load_first(means_ + at, used), load_first(spreads_ + at, used), float(paths)});
    }
    store_first(p_.mean + first, mixture.mean, used);
    store_first(p_.std + first, mixture.std(), used);
  }

  const Params& p_;
  Pass encoder_, decoder_;
  Rows codes_;
  float *means_, *spreads_;  // (groups, batch, steps, targets)
};

}  // namespace

template <>
int64_t bottleneck_predict_bytes<kIsa>(const Params& params) {
  Arena arena;
  [[maybe_unused]] const Job job(arena, params);
  return arena.bytes();
}

template <>
void bottleneck_predict<kIsa>(const Params& params, Interrupt& interrupt) {
  Arena arena(params.workspace);
  Job job(arena, params);
  prefer_huge_pages(params.workspace, arena.bytes());
  job.encode(interrupt);
  job.decode(interrupt);
  job.merge();
}

}  // namespace tx::cpu
