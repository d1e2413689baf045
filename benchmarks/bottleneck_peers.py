"""The bottleneck's model as one would write it for speed without this package: no masks, and no checks."""

import math

import pytest
import torch
from torch.nn import functional as F

BETA = 0.1


def _gaussian(network, inputs, state=None):
    hidden, state = network.lstm(inputs, state)
    mean, raw = network.head(hidden).chunk(2, -1)
    return mean, F.softplus(raw) + 1e-4, state


def _kl(log, mean, std):
    return (0.5 * (mean**2 + std**2 - 1) - log(std)).sum(-1).mean()


def _loss(log, gaussian, encoder, decoder, x, y, noise):
    z_mean, z_std, *_ = gaussian(encoder, x)
    mean, std, *_ = gaussian(decoder, z_mean + z_std * noise)
    nll = (0.5 * ((y - mean) / std) ** 2 + log(std)).sum(-1).mean() + 0.5 * math.log(2 * math.pi) * y.shape[-1]
    return nll + BETA * _kl(log, z_mean, z_std)


def _categorical_loss(encoder, decoder, x, labels, noise):
    z_mean, z_std, _ = _gaussian(encoder, x)
    logits = decoder.head(decoder.lstm(z_mean + z_std * noise)[0])
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + BETA * _kl(torch.log, z_mean, z_std)


def torch_step(model, x, y, noise, *, ours):
    """A function that returns the loss and the gradient of every parameter: ours, or on `nn.LSTM`."""
    parameters = list(model.parameters())

    def step():
        for parameter in parameters:
            parameter.grad = None
        if ours:
            loss = model(x, y, BETA, noise).loss
        elif model.likelihood == "categorical":
            loss = _categorical_loss(model.encoder, model.decoder, x, y, noise)
        else:
            loss = _loss(torch.log, _gaussian, model.encoder, model.decoder, x, y, noise)
        loss.backward()
        return [loss.detach(), *(parameter.grad for parameter in parameters)]

    return step


def jax_step(model, x, y, noise):
    """The same as a jitted scan: time-major, with the inputs' product and the heads outside the scan."""
    jax = pytest.importorskip("jax")
    jnp = jax.numpy

    def gaussian(weights, inputs):
        w_input, w_hidden, b_input, b_hidden, w_head, b_head, w_output, b_output = weights

        def cell(state, from_input):
            i, f, g, o = jnp.split(from_input + state[0] @ w_hidden.T, 4, axis=-1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        start = jnp.zeros((inputs.shape[1], w_hidden.shape[1]))
        _, hidden = jax.lax.scan(cell, (start, start), inputs @ w_input.T + (b_input + b_hidden))
        mean, raw = jnp.split(jax.nn.relu(hidden @ w_head.T + b_head) @ w_output.T + b_output, 2, axis=-1)
        return mean, jax.nn.softplus(raw) + 1e-4

    @jax.jit
    def run(weights, *data):
        loss, grads = jax.value_and_grad(lambda w: _loss(jnp.log, gaussian, w[:8], w[8:], *data))(weights)
        return [loss, *grads]

    weights = [jnp.asarray(parameter.detach().numpy()) for parameter in model.parameters()]
    data = [jnp.asarray(tensor.transpose(0, 1).numpy()) for tensor in (x, y, noise)]
    return lambda: jax.block_until_ready(run(weights, *data))


@torch.inference_mode()
def torch_predict(model, x, noise, states=(None, None)):
    """The mean, standard deviation and states; `noise` is (steps, paths, latent)."""
    z_mean, z_std, encoder_state = _gaussian(model.encoder, x, states[0])
    z = z_mean[:, None] + z_std[:, None] * noise.transpose(0, 1)
    means, stds, decoder_state = _gaussian(model.decoder, z.flatten(0, 1), states[1])
    means, stds = means.unflatten(0, z.shape[:2]), stds.unflatten(0, z.shape[:2])
    mean = means.mean(1, keepdim=True)
    return mean[:, 0], (stds**2 + (means - mean) ** 2).mean(1).sqrt(), (encoder_state, decoder_state)
