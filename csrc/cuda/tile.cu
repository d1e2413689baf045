#include <stdexcept>
#include <string>

#include "cuda/tile.cuh"

namespace tx::cuda {

int64_t record_quads(const Program& program, int count) {
  int64_t floats = 0;
  for (int i = 0; i < count; ++i) {
    const Slots& s = program.ops[i].slots;
    floats = greater(floats, greater(s.value, greater(s.slopes, s.gradient)) + buffer_size(program.ops[i]));
  }
  return kHeaderQuads + floats / 4;
}

int threads_for(const Layout& layout, int rows, int per_row) {
  int64_t useful = int64_t{rows} * per_row;
  for (const PackedOp& p : layout.ops) {
    // A product needs enough for register tiles of four rows.
    const int64_t lanes = greater(p.forward.lanes(), p.backward.lanes());
    useful = greater(useful, greater(lanes * ceil_div(rows, 4), int64_t{rows} * p.team));
  }
  return static_cast<int>(lesser<int64_t>(round_up<int64_t>(useful, kWarp), kMaxThreads));
}

void require_room(int64_t quads, const Limits& device) {
  const int64_t bytes = quads * int{sizeof(float4)};
  if (bytes <= device.shared_bytes) return;
  throw std::invalid_argument("one row of this program needs " + std::to_string(bytes) +
                              " bytes of shared memory, and the GPU has " + std::to_string(device.shared_bytes));
}

Shape shape_for(int64_t blocks, int threads, int64_t quads, const Limits& device) {
  const int64_t bytes = quads * int{sizeof(float4)};
  const int64_t resident = lesser<int64_t>(kMaxThreads / threads, device.shared_bytes / bytes) * device.multiprocessors;
  return {dim3(static_cast<unsigned>(lesser(blocks, resident))), dim3(threads), bytes};
}

}  // namespace tx::cuda
