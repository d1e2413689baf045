#include <stdexcept>

#include "cuda/rounds.cuh"

namespace tx::cuda {
namespace {

// The sizes of the parts of shared memory, in quads.
struct Sizes {
  int64_t record, slot;
  int sites;
  int pitch;  // Of the rows in fp16; 0 if there are none.

  Sizes(const RoundsNeeds& needs, const Layout& layout)
      : record(stride_for(record_quads(needs.program, needs.program.count))),
        slot(stride_for(int{sizeof(Slot) / sizeof(float4)} +
                        quads_of(2 * (Rounds::kLossSums + needs.program.inputs()) + needs.extra_floats))),
        sites(needs.program.ops[needs.program.count - 1].sites),
        pitch(needs.fp16 ? layout.half_pitch : 0) {}

  int slots(int rows) const { return ceil_div(rows, sites); }
  int64_t first_slot(int rows) const { return rows * record + 1; }
  int64_t first_staged(int rows) const { return round_up<int64_t>(first_slot(rows) + slots(rows) * slot, 2); }
  Staging staging(int rows) const { return {static_cast<int>(first_staged(rows)), round_up(rows, kGroup)}; }
  int64_t total(int rows) const { return first_staged(rows) + (pitch ? staging(rows).quads(pitch) : 0); }
};

}  // namespace

int64_t row_bytes(const RoundsNeeds& needs) {
  return Sizes(needs, lay_out(needs.program)).total(1) * int{sizeof(float4)};
}

int most_rows(const RoundsNeeds& needs, int device) {
  const Sizes sizes(needs, lay_out(needs.program));
  return tallest_tile(kMaxThreads, limits(device), [&](int rows) { return sizes.total(rows); });
}

RoundsPlan plan_rounds(const RoundsNeeds& needs, int64_t groups, int group, int device) {
  if (groups * group > INT32_MAX) throw std::invalid_argument("one launch takes fewer than 2^31 jobs");
  const Limits found = limits(device);
  const Layout layout = lay_out(needs.program);
  const Sizes sizes(needs, layout);
  require_room(sizes.total(1), found);

  // Each multiprocessor gets one block, since a taller tile reads the weights less often for each row. On the
  // tensor cores a few rows cost what one does, and more blocks would only load the second-level cache.
  const int64_t group_rows = int64_t{group} * sizes.sites,
                least = sizes.pitch ? ceil_div<int64_t>(kGroup, group_rows) : 1;
  const int64_t share = greater(ceil_div<int64_t>(groups, found.multiprocessors), lesser(least, groups));
  const int64_t wanted = share * group_rows;
  const int with_copy = tallest_tile(wanted, found, [&](int rows) { return sizes.total(rows) + layout.quads; });
  const bool copied = needs.repeats && with_copy >= lesser<int64_t>(wanted, kMaxRegisterRows);
  const int rows = copied ? with_copy : tallest_tile(wanted, found, [&](int rows) { return sizes.total(rows); });

  const auto narrow = [](int64_t count) { return static_cast<int>(count); };
  const Tile tile{reinterpret_cast<const float4*>(needs.program.packed),
                  narrow(sizes.total(rows)),
                  copied ? narrow(layout.quads) : 0,
                  needs.program.count,
                  rows,
                  narrow(sizes.record),
                  static_cast<const float4*>(needs.program.quantized),
                  sizes.staging(rows)};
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
