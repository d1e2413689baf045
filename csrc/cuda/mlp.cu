// Packing an MLP, and laying out its tiles.
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/mlp.cuh"

namespace tx::cuda {
namespace {

constexpr int kQuadBytes = sizeof(float4);
constexpr int kMaxTileRows = kMaxThreads;
constexpr int kPackThreads = 256;

int quads_of(int count) { return ceil_div(count, 4); }

// Slices are added while they occupy idle threads and each keeps four quads, which pay for combining them.
PackedMatrix shape_matrix(int inputs, int outputs) {
  PackedMatrix m{0, quads_of(inputs), quads_of(outputs), 0};
  while (m.slices() < kWarp && 2 * m.lanes() <= kMaxThreads && 8 * m.slices() <= m.input_quads) ++m.log_slices;
  return m;
}

struct Layout {
  std::vector<PackedLayer> layers;
  int64_t quads;  // Offsets are only valid if this fits an int.
};

Layout lay_out(const Mlp& mlp) {
  Layout layout{{}, int64_t{mlp.depth} * int{sizeof(PackedLayer) / kQuadBytes}};
  const auto take = [&](int64_t quads) {
    const int64_t start = round_up<int64_t>(layout.quads, 8);  // A line of the cache.
    layout.quads = start + quads;
    return static_cast<int>(start);
  };
  int64_t slopes = 0;
  for (int l = 0; l < mlp.depth; ++l) {
    const Layer& layer = mlp.layers[l];
    const int depth = layer.diagonal ? 0 : layer.inputs;
    PackedMatrix forward = shape_matrix(depth, layer.outputs);
    PackedMatrix backward = mlp.backward ? shape_matrix(layer.outputs, depth) : PackedMatrix{};
    forward.offset = take(forward.quads());
    backward.offset = take(backward.quads());
    const int bias = take(forward.output_quads), scales = layer.diagonal ? take(forward.output_quads) : -1;
    layout.layers.push_back(
        {forward, backward, bias, static_cast<int>(slopes), layer.outputs, layer.activation, layer.parameter, scales});
    slopes += forward.output_quads;
  }
  return layout;
}

// A matrix whose element (k, j) is data[k * depth_stride + j * width_stride].
struct Source {
  const float* data;
  int depth, width;
  int64_t depth_stride, width_stride;

  __device__ __forceinline__ float cell(int k, int j) const {
    return k < depth && j < width ? data[k * depth_stride + j * width_stride] : 0.0f;
  }

  __device__ __forceinline__ float4 quad(int k, int j) const {
    return make_float4(cell(k, 4 * j), cell(k, 4 * j + 1), cell(k, 4 * j + 2), cell(k, 4 * j + 3));
  }
};

__device__ __forceinline__ void pack_matrix(const Source& source, const PackedMatrix& m, float4* packed) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < m.quads(); i += gridDim.x * blockDim.x) {
    const int line = static_cast<int>(i) / m.lanes(), lane = static_cast<int>(i) % m.lanes();
    const int input_quad = line / 4 * m.slices() + lane % m.slices();
    packed[m.offset + i] = source.quad(4 * input_quad + line % 4, lane / m.slices());
  }
}

__global__ void __launch_bounds__(kPackThreads) pack_mlp_kernel(const float* weight, const float* bias, int inputs,
                                                                const PackedLayer layer, int l, float4* packed) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread == 0) reinterpret_cast<PackedLayer*>(packed)[l] = layer;
  pack_matrix({weight, inputs, layer.outputs, 1, inputs}, layer.forward, packed);
  pack_matrix({weight, layer.outputs, inputs, inputs, 1}, layer.backward, packed);
  for (int j = thread; j < layer.forward.output_quads; j += gridDim.x * blockDim.x) {
    packed[layer.bias + j] = Source{bias, 1, layer.outputs, 0, 1}.quad(0, j);
    if (layer.scales >= 0) packed[layer.scales + j] = Source{weight, 1, layer.outputs, 0, 1}.quad(0, j);
  }
}

// Where the parts of a record begin, and its length, in quads.
struct Record {
  int64_t even, odd, slopes, extra, stride;
};

Record lay_out_record(const TileNeeds& needs) {
  int64_t widths[2] = {}, slopes = 0;
  for (int l = 0; l < needs.depth; ++l) {
    const int64_t quads = quads_of(needs.mlp.layers[l].outputs);
    widths[l % 2] = greater(widths[l % 2], quads);
    if (needs.backward && l + 1 < needs.depth) slopes += quads;
    if (needs.backward && l + 1 == needs.depth) widths[1 - l % 2] = greater(widths[1 - l % 2], quads);
  }
  const int64_t even = quads_of(needs.mlp.layers[0].inputs), odd = even + widths[0], rest = odd + widths[1];
  // With an odd stride, eight adjacent records start in different banks.
  return {even, odd, rest, rest + slopes, (rest + slopes + needs.extra_quads) | 1};
}

int height_within(int rows) {
  while (height_for(rows) > rows) --rows;
  return rows;
}

// Enough for register tiles of four rows in the widest product.
int64_t useful_threads(const Layout& layout, int64_t rows) {
  int lanes = 0;
  for (const PackedLayer& layer : layout.layers) {
    lanes = greater(lanes, greater(layer.forward.lanes(), layer.backward.lanes()));
  }
  return lanes * ceil_div<int64_t>(rows, 4);
}

}  // namespace

int64_t packed_mlp_size(const Mlp& mlp) { return 4 * lay_out(mlp).quads; }

int64_t pack_mlp(const PackParams& params, Launch launch) {
  const Layout layout = lay_out(params.mlp);
  if (layout.quads > INT32_MAX) throw std::invalid_argument("the CUDA kernels take at most 32 GB of packed weights");
  for (int l = 0; launch.workspace && l < params.mlp.depth; ++l) {
    const PackedLayer& layer = layout.layers[l];
    const auto blocks = clamp<int64_t>(ceil_div<int64_t>(layer.forward.quads(), kPackThreads), 1,
                                       8 * limits(launch.device).multiprocessors);
    start("pack_mlp", pack_mlp_kernel, {static_cast<unsigned>(blocks), kPackThreads}, launch, params.weights[l],
          params.biases[l], params.mlp.layers[l].inputs, layer, l, reinterpret_cast<float4*>(params.mlp.packed));
  }
  return 0;
}

int64_t row_bytes(const TileNeeds& needs) { return kQuadBytes * lay_out_record(needs).stride; }

TilePlan plan_tiles(const TileNeeds& needs, int64_t rows, int threads_per_row, int device) {
  const Limits device_limits = limits(device);
  const Layout layout = lay_out(needs.mlp);
  const Record record = lay_out_record(needs);
  const int64_t room = device_limits.shared_bytes / kQuadBytes;
  if (record.stride > room) {
    throw std::invalid_argument("one row of this MLP needs " + std::to_string(row_bytes(needs)) +
                                " bytes of shared memory, and the GPU has " + std::to_string(room * kQuadBytes));
  }

  // One tile for each multiprocessor, since a taller tile reads the weights less often for each row.
  const int64_t share = ceil_div<int64_t>(rows, device_limits.multiprocessors);
  const int64_t wanted = height_for(static_cast<int>(lesser<int64_t>(share, kMaxTileRows)));
  // Only a search reads the weights often enough to gain from a copy.
  const bool copied =
      needs.backward && layout.quads + lesser<int64_t>(wanted, kMaxRegisterRows) * record.stride <= room;
  const int64_t weights = copied ? layout.quads : 0;
  const int64_t height = height_within(static_cast<int>(lesser(wanted, (room - weights) / record.stride)));

  const int outputs = needs.mlp.layers[needs.mlp.depth - 1].outputs, output_team = team_width(quads_of(outputs));
  const int64_t useful = greater(useful_threads(layout, height), height * greater(threads_per_row, output_team));
  const int64_t threads = lesser<int64_t>(round_up<int64_t>(useful, kWarp), kMaxThreads);
  const int64_t quads = height * record.stride + weights;
  const int64_t resident = lesser(kMaxThreads / threads, room / quads) * device_limits.multiprocessors;

  const auto narrow = [](int64_t count) { return static_cast<int>(count); };
  const Tile tile{reinterpret_cast<const float4*>(needs.mlp.packed),
                  narrow(weights),
                  needs.depth,
                  needs.mlp.layers[0].inputs,
                  outputs,
                  narrow(height),
                  narrow(record.stride),
                  narrow(record.even),
                  narrow(record.odd),
                  narrow(record.slopes),
                  narrow(record.extra),
                  output_team};
  return {tile, {dim3(narrow(lesser(ceil_div(rows, height), resident))), dim3(narrow(threads)), quads * kQuadBytes}};
}

}  // namespace tx::cuda
