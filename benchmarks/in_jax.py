"""The benchmarks' decoders and the best loop, written in JAX."""

import numpy as np
import pytest
import torch
from torch import nn

import thesis_ext as tx
from benchmarks import decoders


def require_jax():
    return pytest.importorskip("jax", reason="the peers beyond torch are in the `peers` extra")


def weights_of(module):
    """A tree of arrays, with each weight as JAX prefers it: (*window, inputs, outputs)."""
    own = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
    if isinstance(module, nn.Linear):
        own["weight"] = module.weight.T
    if isinstance(module, nn.ConvTranspose2d):
        own["weight"] = module.weight.flip(2, 3).permute(2, 3, 0, 1)
    arrays = {name: require_jax().numpy.asarray(tensor.detach().numpy()) for name, tensor in own.items()}
    return arrays | {name: weights_of(child) for name, child in module.named_children()}


def apply(module, w, h, *context):
    """`module(h, *context)` with the weights `w`. Images have their channels last."""
    jax = require_jax()
    jnp = jax.numpy

    def child(name, h):
        return apply(module.get_submodule(name), w[name], h)

    activations = {nn.ReLU: jax.nn.relu, nn.Sigmoid: jax.nn.sigmoid, nn.Tanh: jnp.tanh, nn.SiLU: jax.nn.silu}
    match module:
        case nn.Sequential():
            for name, _ in module.named_children():
                h = child(name, h)
            return h
        case nn.Linear():
            return h @ w["weight"] + w["bias"]
        case nn.GELU():
            return jax.nn.gelu(h, approximate=False)
        case nn.LayerNorm():
            return jax.nn.standardize(h, epsilon=module.eps) * w["weight"] + w["bias"]
        case nn.BatchNorm2d():
            return (h - w["running_mean"]) * (w["weight"] * jax.lax.rsqrt(w["running_var"] + module.eps)) + w["bias"]
        case nn.ConvTranspose2d() if h.shape[1:3] == (1, 1):  # As an expert would, a plain product.
            return jnp.einsum("bi,yxio->byxo", h[:, 0, 0], w["weight"][::-1, ::-1])
        case nn.ConvTranspose2d():
            margin = [(module.kernel_size[0] - 1 - module.padding[0],) * 2] * 2
            return jax.lax.conv_transpose(h, w["weight"], module.stride, margin) + w.get("bias", 0)
        case nn.Unflatten():
            return h[:, None, None]
        case nn.Flatten():
            return h.reshape(len(h), -1)
        case decoders.Residual():
            return h + child("body", h)
        case decoders.Rescaled():
            return child("decoder", h) * w["scale"] + w["shift"]
        case decoders.Conditional():
            return jax.nn.sigmoid(child("body", jnp.concatenate([h, jax.nn.one_hot(context[0], 10)], 1)))
        case decoders.DeepSdf():
            latents = jnp.repeat(h[:, None], context[0].shape[1], 1)
            return child("body", jnp.concatenate([latents, 3 * context[0]], 2))[..., 0]
        case decoders.Siren():
            shifts, h = jnp.split(child("shifts", h)[:, None], 3, 2), w["grid"]
            for (name, layer), shift in zip(module.layers.named_children(), shifts, strict=True):
                h = jnp.sin(module.FREQUENCY * (apply(layer, w["layers"][name], h) + shift))
            return child("out", h)[..., 0]
    return activations[type(module)](h)


def compiled_loop(case, loop):
    """The loop as one jitted scan. It takes a case like this one and its starts, and gives each row's objective."""
    jax, loss = require_jax(), case.options.get("loss")
    jnp, (first, second), matrix = jax.numpy, loop.betas, case.options.get("operator")

    def objective(latents, fixed, x, context, weight):
        points = apply(case.decoder, fixed[0], latents, *context)
        errors = abs((points if matrix is None else points @ fixed[1]) - x)
        cells = errors if loss == "l1" else errors**2
        if isinstance(loss, tx.Huber):
            cells = jnp.where(errors < loss.delta, cells, loss.delta * (2 * errors - loss.delta))
        return (cells if weight is None else cells * weight).sum(1) + case.options.get("prior", 0) * (latents**2).sum(1)

    @jax.jit
    def solve(start, *problem):
        def step(state, k):
            latents, mean, square = state
            g = jax.grad(lambda latents: jnp.sqrt(objective(latents, *problem)).sum())(latents)
            mean, square = first * mean + (1 - first) * g, second * square + (1 - second) * g * g
            move = mean / (1 - first ** (k + 1)) / (jnp.sqrt(square / (1 - second ** (k + 1))) + 1e-8)
            return (latents - loop.rate * (1 + jnp.cos(jnp.pi * k / loop.steps)) / 2 * move, mean, square), None

        (latents, *_), _ = jax.lax.scan(step, (start, 0 * start, 0 * start), jnp.arange(float(loop.steps)))
        return objective(latents, *problem)

    fixed = weights_of(case.decoder), None if matrix is None else jnp.asarray(matrix.T.numpy())

    def run(case, start):
        context, weight = [tensor.numpy() for tensor in case.arguments.get("context", ())], case.arguments.get("weight")
        found = solve(start.numpy(), fixed, case.x.numpy(), context, None if weight is None else weight.numpy())
        return torch.from_numpy(np.array(found))

    return run
