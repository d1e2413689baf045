"""Random programs for the kernels, made directly and not by the tracer."""

import random

import torch

from thesis_ext._ops.decode import Prior
from thesis_ext._ops.descent import Descent, Method
from thesis_ext._ops.program import Activation, Kind, Op

SMOOTH = [kind for kind in Activation if kind not in (Activation.LEAKY_RELU, Activation.EXP)]  # exp would overflow.


def first_gradients(packed, latents, observed):
    """The objective's gradients, as the solver keeps them from one evaluation in the kernels."""
    dim = packed.inputs
    method = Method("quasi_newton", dim, torch.float32, packed.device, max_evaluations=1)
    descent = Descent(method, latents[:, None], Prior())
    descent.search(packed, observed)
    return descent.states[:, 3 + 2 * dim : 3 + 3 * dim]  # See `View` in csrc/core/quasi_newton.h.


def random_program(seed, length=6, widest=40, sites=1, across_sites=False):
    """`length` random steps on the latent, a context and constants. Each is read by the next, so that all are live."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    ops, context_size = [Op(Kind.LATENT, 1, rng.randint(1, 9))], 0

    def normal(*shape):
        return torch.randn(shape, generator=generator, device="cpu")

    def emit(kind, sites, width, **fields):
        ops.append(Op(kind, sites, width, **fields))
        return len(ops) - 1

    def dense(source, width):
        depth = ops[source].width
        weights = {"weight": normal(width, depth) / depth**0.5, "bias": normal(width) / 4}
        return emit(Kind.DENSE, ops[source].sites, width, input=source, **weights)

    def partner(sites, width):
        """A value of this width, with these sites or one."""
        nonlocal context_size
        source, own = rng.choice([i for i, op in enumerate(ops) if op.sites in (1, sites)]), rng.choice([1, sites])
        if (choice := rng.random()) < 0.2:
            context_size += own * width
            return emit(Kind.CONTEXT, own, width, source=context_size - own * width)
        if choice < 0.3:
            return emit(Kind.CONSTANT, own, width, weight=normal(own, width))
        return source if ops[source].width == width else dense(source, width)

    def sparse(source):
        given = ops[source]
        block = rng.choice([size for size in range(1, given.width + 1) if given.width % size == 0])
        shape, entries = (rng.randint(1, sites), block * rng.randint(1, 3)), rng.randint(1, 3 * given.cells // block)
        ends = [
            torch.randint(cells // block, (entries,), generator=generator, device="cpu")
            for cells in (shape[0] * shape[1], given.cells)
        ]
        emit(Kind.SPARSE, *shape, input=source, count=block, weight=normal(entries), blocks=torch.stack(ends).int())

    dense(0, rng.randint(3, widest))
    kinds = [Kind.DENSE, Kind.DENSE, Kind.SCALE, Kind.SLICE, Kind.PRODUCT, Kind.NORM, Kind.SOFTMAX]
    for step in range(length):
        head, kind = len(ops) - 1, rng.choice(kinds + [Kind.SPARSE] * across_sites)
        given = ops[head]
        if kind == Kind.SPARSE:
            sparse(head)
            continue
        if given.sites < sites and step >= length // 3:
            kind, own = rng.choice([Kind.SCALE, Kind.SLICE, Kind.PRODUCT]), sites if given.sites == 1 else given.sites
        else:
            own = given.sites
        width = rng.randint(3, widest) if kind in (Kind.DENSE, Kind.SLICE) else given.width
        fields = {"input": head, "activation": rng.choice([Activation.IDENTITY] * 4 + SMOOTH), "parameter": 0.7}
        if rng.random() < 0.5:
            fields["addend"] = partner(own, width)
        if kind == Kind.DENSE:
            fields |= {"weight": normal(width, given.width) / given.width**0.5, "bias": normal(width) / 4}
        if kind in (Kind.SCALE, Kind.NORM):
            fields |= {"weight": 1 + normal(width) / 3, "bias": normal(width) / 4, "epsilon": 0.1}
        if kind == Kind.NORM and across_sites:
            fields["count"] = rng.choice([0, *(size for size in range(1, width + 1) if width % size == 0)])
        if kind == Kind.SLICE:
            count = rng.randint(1, min(width, given.width))
            fields |= {"count": count, "source": rng.randint(0, given.width - count)}
            fields["target"] = rng.randint(0, width - count)
        if kind == Kind.PRODUCT:
            fields["factor"] = partner(own, width)
        emit(kind, own, width, **fields)
    return ops, context_size
