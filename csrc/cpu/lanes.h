// One thread's vector lanes, as the teams that core/operations.h works through.
#pragma once

#include "cpu/simd.h"

namespace tx::cpu {
inline namespace TX_ISA {

// Up to one vector of a row's channels.
struct Lanes {
  int64_t site;  // Where the row begins.
  int first, used;

  TX_INLINE Vec operator()(const float* row) const { return load_first(row + site + first, used); }
  TX_INLINE Vec shared(const float* weights) const { return load_first(weights + first, used); }
  TX_INLINE void set(float* row, Vec v) const { store_first(row + site + first, v, used); }
  TX_INLINE void add(float* row, Vec v) const { set(row, (*this)(row) + v); }
  TX_INLINE Vec or_else(Vec v, Vec other) const { return used == kLanes ? v : first_lanes(used) ? v : other; }
};

// Takes the same channels at each of `sites` rows. If they are several groups, those must fit in one vector.
struct LaneTeam {
  using Value = Vec;

  int sites = 1;
  int64_t stride = 0;
  int group = 0;  // How many channels share a mean, if not all.

  template <class Body>
  TX_INLINE void each(int count, Body body) const {
    for (int s = 0; s < sites; ++s) {
      in_vectors(count, [&](int j, int used) __attribute__((always_inline)) { body(Lanes{s * stride, j, used}); });
    }
  }

  template <class Term>
  TX_INLINE Vec mean(int count, Term term) const {
    Vec even{}, odd{};
    each(count, [&](Lanes at) __attribute__((always_inline)) {
      const Vec next = even + at.or_else(term(at), Vec{});
      even = odd, odd = next;
    });
    const Vec total = even + odd;
    if (group == 0 || group == count) return splat(sum(total) / (float(count) * float(sites)));
    Vec means{};
    for (int first = 0; first < count; first += group) {
      const IntVec own = first_lanes(first + group) & ~first_lanes(first);
      means = own ? splat(sum(own ? total : Vec{})) : means;
    }
    return means / (float(group) * float(sites));
  }

  template <class Term>
  TX_INLINE Vec most(int count, Term term) const {
    Vec top = splat(-__builtin_inff());
    each(count, [&](Lanes at) __attribute__((always_inline)) { top = greater(top, at.or_else(term(at), top)); });
    return splat(greatest(top));
  }
};

}  // namespace TX_ISA
}  // namespace tx::cpu
