"""A PyTorch learner, written as it would be anywhere else."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from thesis_ext import bounds


def sample(n, rng):
    x = torch.randn(n, 3)
    return x, (x[:, 0] > 0).long()


def learn(S, rng):
    net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    optimiser = torch.optim.SGD(net.parameters(), 0.1 + random.random() * np.random.rand())
    for x, y in DataLoader(TensorDataset(*S), 5, shuffle=True):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimiser.step()
    return net


def loss(S, net):
    return nn.functional.cross_entropy(net(S[0]), S[1], reduction="none")


def swap(learn, sample=sample, **options):
    defaults = {"lipschitz": 100, "metric": lambda a, b: (a[0] - b[0]).norm(), "runs": 5, "rng": 0}
    return bounds.swap_bound(sample, learn, 10, **defaults | options)


def test_rng_alone_decides_and_the_global_state_is_left_alone(threads):
    def state():
        numpy_state = np.random.get_state()
        return torch.get_rng_state().tolist(), numpy_state[1].tolist(), numpy_state[2], random.getstate()

    threads(2)
    results = []
    for seed, rng in ((1, 0), (2, 0), (2, 1)):
        for seed_global in (torch.manual_seed, np.random.seed, random.seed):
            seed_global(seed)
        before = state()
        results.append(bounds.measure(sample, learn, loss, 10, runs=3, rng=rng).test)
        assert state() == before and torch.get_num_threads() == 2
    assert np.array_equal(results[0], results[1]) and len(np.unique(results[1:])) == 60


def test_numpy_and_torch_draw_different_bits():
    def bits(S, rng):
        return np.random.randint(2**16, size=20, dtype=np.uint32) == torch.randint(2**16, (20,)).numpy()

    assert not bounds.measure(np.arange(40), bits, lambda S, same: same, 20, runs=2, rng=0).train.any()


def test_losses_are_those_of_eval_mode_and_the_mode_is_restored():
    data = sample(11, None)
    net = learn([part[:10] for part in data], None)
    net[0].eval()
    losses = bounds.measure(data, lambda S, rng: net, loss, 10, runs=3, rng=0)
    assert [module.training for module in net] == [False, True, True, True]
    expected = loss(data, net.eval()).sort().values.tolist()
    np.testing.assert_allclose(np.sort(np.hstack([losses.train, losses.test])), [expected] * 3, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_losses_of_ones_own_loop_may_be_tensors_with_gradients(dtype):
    rows = [torch.tensor([0.25, 0.5], dtype=dtype, requires_grad=True) * 1 for _ in range(3)]
    assert bounds.Losses(rows, 2 * torch.stack(rows)).gap().value == 0.375


def test_both_fits_of_a_swap_share_torchs_seed():
    assert swap(lambda S, rng: nn.Linear(3, 2), noise=0.01, loss=loss).value == 0


def test_weights_may_be_a_module_or_a_tensor_with_a_gradient():
    def as_module(S, rng):
        net = nn.Linear(3, 1, bias=False)
        net.weight.data = S[0].mean(0, keepdim=True)
        return net

    def as_tensor(S, rng):
        return nn.utils.parameters_to_vector(as_module(S, rng).parameters())

    expected = swap(lambda S, rng: S[0].numpy().mean(0), noise=0.5).value
    assert expected > 0
    assert swap(as_module, noise=0.5).value == pytest.approx(expected, rel=1e-4)
    assert swap(as_tensor, noise=0.5, loss=lambda S, w: S[0] @ w).value == pytest.approx(expected, rel=1e-4)


def test_buffers_get_no_noise_so_a_change_in_them_counts_in_full():
    assert swap(learn, noise=1e6, metric=lambda a, b: 1, lipschitz=1).value == 1
