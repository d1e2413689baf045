// L-BFGS's memory of one job: its last few curvature pairs, and the inverse Hessian that they imply.
#pragma once

#include "core/solver.h"

namespace tx {

// A team may overload these three with quicker ones.
template <class T, class Team>
TX_INLINE T dot(const Team& team, int dim, const T* a, const T* b) {
  return team.sum(dim, [&](int i) { return a[i] * b[i]; });
}

template <class T, class Team>
TX_INLINE void add_multiple(const Team& team, int dim, T weight, const T* from, T* to) {
  team.each(dim, [&](int i) { to[i] += weight * from[i]; });
}

// to = scale * matrix * from, for a symmetric matrix.
template <class T, class Team>
TX_INLINE void multiply_symmetric(const Team& team, int dim, T scale, const T* matrix, const T* from,
                                  T* __restrict__ to) {
  team.sync();
  team.each(dim, [&](int i) { to[i] = 0; });
  for (int j = 0; j < dim; ++j) add_multiple(team, dim, scale * from[j], matrix + j * dim, to);
  team.sync();
}

// A view of part of a job's state. The pairs lie in a ring, whose one spare slot takes a candidate.
template <class T>
struct CurvaturePairs {
  struct Ring {
    int32_t count, next;
  };

  int dim;
  T* memory;  // [size(dim)]

  static TX_INLINE int slots(int dim) { return lesser(2 * dim, 16) + 1; }
  static TX_INLINE int size(int dim) { return 2 * slots(dim) * (dim + 1); }

  TX_INLINE T* step(int slot) const { return memory + slot * dim; }                            // s
  TX_INLINE T* gradient_change(int slot) const { return memory + (slots(dim) + slot) * dim; }  // y

  // Keeps the candidate in `ring.next`, whose s . y is `curvature`.
  template <class Team>
  TX_INLINE void keep(const Team& team, Ring& ring, T curvature) const {
    team.publish(rho(ring.next), 1 / curvature);
    ring = {lesser(ring.count + 1, slots(dim) - 1), after(ring.next)};
  }

  // The two-loop recursion: r = H q, where `apply_initial()` sets r = H0 q. It overwrites q.
  template <class Team, class Initial>
  TX_INLINE void solve(const Team& team, Ring ring, T* q, T* r, Initial apply_initial) const {
    int slot = ring.next;
    for (int k = 0; k < ring.count; ++k) {
      slot = before(slot);
      const T weight = *rho(slot) * dot(team, dim, step(slot), q), *y = gradient_change(slot);
      team.publish(alpha(slot), weight);
      add_multiple(team, dim, -weight, y, q);
    }
    apply_initial();
    for (int k = 0; k < ring.count; ++k, slot = after(slot)) {
      const T weight = *alpha(slot) - *rho(slot) * dot(team, dim, gradient_change(slot), r), *s = step(slot);
      add_multiple(team, dim, weight, s, r);
    }
  }

  // Writes a diagonal H0 that comes from this job alone, and does not depend on the latent's units.
  //
  // By the Cauchy-Schwarz inequality, each pair shows that the Hessian's diagonal is at least y_i^2 / (s . y), and a
  // sum of squares with this gradient and `value` that it is at least g_i^2 / (2 value). Their sum gives H0's
  // shape, and the last pair its size.
  template <class Team>
  TX_INLINE void estimate_diagonal(const Team& team, Ring ring, const T* gradient, T value, T* __restrict__ to) const {
    team.each(dim, [&](int i) { to[i] = gradient[i] * (gradient[i] / (2 * value)); });
    for (int k = 0, slot = before(ring.next); k < ring.count; ++k, slot = before(slot)) {
      const T weight = *rho(slot), *y = gradient_change(slot);
      team.each(dim, [&](int i) { to[i] += y[i] * (y[i] * weight); });
    }
    team.each(dim, [&](int i) { to[i] = is_finite(1 / to[i]) ? 1 / to[i] : 0; });
    if (ring.count == 0) return;
    const T* y = gradient_change(before(ring.next));
    const T scale = 1 / (*rho(before(ring.next)) * team.sum(dim, [&](int i) { return y[i] * (y[i] * to[i]); }));
    team.each(dim, [&](int i) { to[i] *= scale; });
  }

 private:
  TX_INLINE T* rho(int slot) const { return memory + 2 * slots(dim) * dim + slot; }
  TX_INLINE T* alpha(int slot) const { return rho(slots(dim) + slot); }
  TX_INLINE int before(int slot) const { return (slot == 0 ? slots(dim) : slot) - 1; }
  TX_INLINE int after(int slot) const { return slot + 1 == slots(dim) ? 0 : slot + 1; }
};

}  // namespace tx
