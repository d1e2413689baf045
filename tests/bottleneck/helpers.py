import copy
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from thesis_ext import CausalIB
from thesis_ext.bottleneck import StreamState

# With so many sampled paths, `predict` cuts even a dozen steps of a few sequences into pieces.
MANY_PATHS = 6000


@dataclass
class Problem:
    """A model and the keyword arguments of one call to it. A state is held as its two tensors."""

    model: CausalIB
    inputs: dict = field(default_factory=dict)

    def __call__(self, **changes):
        inputs = self.inputs | changes
        if "encoder_state" in inputs:
            inputs["state"] = StreamState(0, inputs.pop("encoder_state"), inputs.pop("decoder_state"))
        return self.model(**inputs)

    def cut(self, steps=slice(None), sequences=slice(None)):
        """The same model, on a part of the data."""
        parts = {
            name: value[sequences] if name.endswith("state") else value[sequences, steps]
            for name, value in self.inputs.items()
            if torch.is_tensor(value)
        }
        return replace(self, inputs=self.inputs | parts)

    def predict(self, steps=slice(None), **options):
        side = self.inputs["side"]
        return self.model.predict(self.inputs["x"][:, steps], None if side is None else side[:, steps], **options)

    def to(self, where):
        """A copy on another device or in another dtype. Float64 takes the reference."""

        def move(value):
            if not torch.is_tensor(value) or (not value.is_floating_point() and isinstance(where, torch.dtype)):
                return value
            return value.detach().to(where, copy=True).requires_grad_(value.requires_grad)

        inputs = {name: move(value) for name, value in self.inputs.items()}
        return replace(self, model=copy.deepcopy(self.model).to(where), inputs=inputs)

    def leaves(self):
        tensors = dict(self.model.named_parameters()) | self.inputs
        return {name: tensor for name, tensor in tensors.items() if torch.is_tensor(tensor) and tensor.requires_grad}

    def results(self, objective=lambda out: out.loss):
        """The three terms, both last states, and every gradient of `objective`, by name."""
        out, leaves = self(), self.leaves()
        grads = torch.autograd.grad(objective(out), list(leaves.values()), materialize_grads=True)
        return out._asdict() | states_of(out) | dict(zip(leaves, grads, strict=True))


def states_of(result):
    return {"encoder": result.state.encoder, "decoder": result.state.decoder}


def make_problem(
    batch=3,
    steps=5,
    inputs=3,
    targets=2,
    latent=4,
    hidden=7,
    head=9,
    sides=2,
    *,
    ragged=False,
    layers=1,
    categorical=False,
    state=False,
    device="cpu",
    seed=0,
):
    """With `ragged`, sequences differ in length, the padding holds NaN, and some steps and targets are missing.

    With `categorical`, there is one class more than `targets`. With `state`, the sequences start from a random one.
    """
    torch.manual_seed(seed)
    options = {"num_layers": layers, "likelihood": "categorical" if categorical else "gaussian"}
    model = CausalIB(inputs, targets + categorical, latent, hidden, head, sides, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.5)
    widths = {"x": inputs, "y": targets, "noise": latent, "side": sides}
    tensors = {name: torch.randn(batch, steps, width) for name, width in widths.items() if width}
    mask = None
    if ragged:
        live = torch.arange(steps) < torch.randint(0, steps + 1, (batch, 1))
        live[:1] = True
        mask = live & (torch.rand(batch, steps) > 0.2)
        tensors = {name: tensor.where(live[..., None], torch.nan) for name, tensor in tensors.items()}
        tensors["y"][torch.rand(batch, steps, targets) < 0.2] = torch.nan
    if state:
        tensors["encoder_state"] = torch.randn(batch, 2 * layers, hidden)
        tensors["decoder_state"] = torch.randn(batch, 1, 2 * layers, hidden)
    for name in tensors.keys() - {"noise"}:
        tensors[name].requires_grad_()
    if categorical:
        tensors["y"] = torch.randint(targets + 1, (batch, steps)).masked_fill(tensors["y"][..., 0].isnan(), -100)
        if ragged:
            tensors["y"][~mask] = 10**12
    return Problem(model, {"side": None, "mask": mask, "beta": 0.3} | tensors).to(device)


@contextmanager
def matmul_precision(precision):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def is_fused(problem):
    return "path: fused" in repr(problem.model)


def assert_agree(actual, expected, tolerance=2e-5):
    """Each tensor is within `tolerance` of the expected one's largest entry."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        wanted, got = wanted.detach().cpu().double(), actual[name].detach().cpu().double()
        scale = wanted.abs().max().item() if wanted.numel() else 0.0
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * scale + 1e-9, msg=f"{name}: {{}}".format)


def assert_matches_reference(problem, objective=lambda out: out.loss, tolerance=2e-5):
    assert_agree(problem.results(objective), problem.to("cpu").to(torch.float64).results(objective), tolerance)
