#include "mma.h"

#include <vector>

#include "scheduler.h"

// To the nearest, with ties to even, subnormals, and overflow to infinity.
__half __float2half_rn(float value) {
  const auto with_sign = [&](int bits) { return __half{static_cast<uint16_t>((signbit(value) ? 0x8000 : 0) | bits)}; };
  const float size = fabsf(value);
  if (size != size) return with_sign(0x7fff);
  if (size >= 65520) return with_sign(0x7c00);
  const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
  return with_sign(((exponent + 14) << 10) + static_cast<int>(rintf(ldexpf(size, 10 - exponent))));
}

namespace shim {
namespace {

constexpr int kLanes = 32, kOutputs = 32, kColumns = 8, kDepth = 16;

const std::vector<float> kValues = [] {
  std::vector<float> values(1 << 16);
  for (int bits = 0; bits < 1 << 15; ++bits) {
    const int exponent = bits >> 10, fraction = bits & 1023;
    values[bits] = exponent == 31  ? (fraction ? NAN : INFINITY)
                   : exponent == 0 ? ldexpf(fraction, -24)
                                   : ldexpf(1024 + fraction, exponent - 25);
    values[bits | 1 << 15] = -values[bits];
  }
  return values;
}();

// Calls body(call, i, cell) for the i-th element of each lane's share of a matrix of `cells`, a power of two.
template <class Call, class Body>
void for_each_element(void* const* calls, int cells, Body body) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const Call& call = *static_cast<const Call*>(calls[lane]);
    for (int i = 0; i < cells / kLanes; ++i) body(call, i, (37 * (i * kLanes + lane) + 11) & (cells - 1));
  }
}

template <class Call>
const char* check_memory(void* const* calls) {
  const Call& first = *static_cast<const Call*>(calls[0]);
  for (int lane = 1; lane < kLanes; ++lane) {
    const Call& other = *static_cast<const Call*>(calls[lane]);
    if (other.memory != first.memory || other.pitch != first.pitch) return "the lanes disagree on a fragment's address";
  }
  const bool aligned = (reinterpret_cast<uintptr_t>(first.memory) | first.pitch * sizeof(*first.memory)) % 32 == 0;
  return aligned ? nullptr : "a misaligned fragment";
}

struct Load {
  __half* share;
  const __half* memory;
  unsigned pitch;
  int rows;

  static const char* complete(void* const* calls) {
    if (const char* fault = check_memory<Load>(calls)) return fault;
    for_each_element<Load>(
        calls, static_cast<const Load*>(calls[0])->rows * kDepth,
        [](const Load& l, int i, int cell) { l.share[i] = l.memory[cell / kDepth * l.pitch + cell % kDepth]; });
    return nullptr;
  }
};

struct Multiply {
  float* d;
  const __half *a, *b;
  const float* c;

  static const char* complete(void* const* calls) {
    float a[kDepth][kOutputs], b[kColumns * kDepth], sums[kColumns * kOutputs];
    for_each_element<Multiply>(calls, kOutputs * kDepth, [&](const Multiply& m, int i, int cell) {
      a[cell % kDepth][cell / kDepth] = kValues[m.a[i].bits];
    });
    for_each_element<Multiply>(calls, kColumns * kDepth,
                               [&](const Multiply& m, int i, int cell) { b[cell] = kValues[m.b[i].bits]; });
    for_each_element<Multiply>(calls, kColumns * kOutputs,
                               [&](const Multiply& m, int i, int cell) { sums[cell] = m.c[i]; });
    for (int n = 0; n < kColumns; ++n) {
      for (int k = 0; k < kDepth; ++k) {
        for (int j = 0; j < kOutputs; ++j) sums[n * kOutputs + j] += a[k][j] * b[n * kDepth + k];
      }
    }
    for_each_element<Multiply>(calls, kColumns * kOutputs,
                               [&](const Multiply& m, int i, int cell) { m.d[i] = sums[cell]; });
    return nullptr;
  }
};

struct Store {
  const float* share;
  float* memory;
  unsigned pitch;
  bool by_columns;

  static const char* complete(void* const* calls) {
    if (const char* fault = check_memory<Store>(calls)) return fault;
    for_each_element<Store>(calls, kColumns * kOutputs, [](const Store& s, int i, int cell) {
      const int j = cell % kOutputs, n = cell / kOutputs;
      s.memory[s.by_columns ? n * s.pitch + j : j * s.pitch + n] = s.share[i];
    });
    return nullptr;
  }
};

template <class Call>
void with_whole_warp(Call call, Site site) {
  warp_collective(&call, Call::complete, site);
}

}  // namespace

void load_fragment(__half* share, int rows, const __half* from, unsigned pitch, Site site) {
  with_whole_warp(Load{share, from, pitch, rows}, site);
}

void multiply_fragments(float* d, const __half* a, const __half* b, const float* c, Site site) {
  with_whole_warp(Multiply{d, a, b, c}, site);
}

void store_fragment(const float* share, float* to, unsigned pitch, bool by_columns, Site site) {
  with_whole_warp(Store{share, to, pitch, by_columns}, site);
}

}  // namespace shim
