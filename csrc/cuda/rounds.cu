#include <stdexcept>

#include "cuda/rounds.cuh"

namespace tx::cuda {
namespace {

// The sizes of the parts of shared memory, in quads.
struct Sizes {
  int64_t record, slot;
  int sites;

  explicit Sizes(const RoundsNeeds& needs)
      : record(stride_for(record_quads(needs.program, needs.program.count))),
        slot(stride_for(int{sizeof(Slot) / sizeof(float4)} +
                        quads_of(2 * (Rounds::kLossSums + needs.program.inputs()) + needs.extra_floats))),
        sites(needs.program.ops[needs.program.count - 1].sites) {}

  int slots(int rows) const { return ceil_div(rows, sites); }
  int64_t first_slot(int rows) const { return rows * record + 1; }
  int64_t total(int rows) const { return first_slot(rows) + slots(rows) * slot; }
};

}  // namespace

int64_t tile_bytes(const RoundsNeeds& needs, int rows) { return Sizes(needs).total(rows) * int{sizeof(float4)}; }

RoundsPlan plan_rounds(const RoundsNeeds& needs, int64_t groups, int group, int device) {
  if (groups * group > INT32_MAX) throw std::invalid_argument("one launch takes fewer than 2^31 jobs");
  const Limits found = limits(device);
  const Layout layout = lay_out(needs.program);
  const Sizes sizes(needs);
  require_room(sizes.total(1), found);

  // Each multiprocessor gets one block, since a taller tile reads the weights less often for each row.
  const int64_t share = ceil_div<int64_t>(groups, found.multiprocessors), wanted = share * group * sizes.sites;
  const int with_copy = tallest_tile(wanted, found, [&](int rows) { return sizes.total(rows) + layout.quads; });
  const bool copied = needs.repeats && with_copy >= lesser<int64_t>(wanted, kMaxRegisterRows);
  const int rows = copied ? with_copy : tallest_tile(wanted, found, [&](int rows) { return sizes.total(rows); });

  const auto narrow = [](int64_t count) { return static_cast<int>(count); };
  const Tile tile{reinterpret_cast<const float4*>(needs.program.packed),
                  narrow(sizes.total(rows)),
                  copied ? narrow(layout.quads) : 0,
                  needs.program.count,
                  rows,
                  narrow(sizes.record)};
  const Rounds rounds{tile,
                      needs.program.inputs(),
                      sizes.sites,
                      sizes.slots(rows),
                      narrow(sizes.first_slot(rows)),
                      narrow(sizes.slot),
                      needs.team_width};
  const int64_t blocks = ceil_div(groups, clamp<int64_t>(rounds.slots / group, 1, share));
  return {rounds, shape_for(blocks, threads_for(layout, rows, needs.team_width), tile.copy + tile.copied_quads, found)};
}

}  // namespace tx::cuda
