"""Processes that are given different data stop, all of them; and those that torchrun started part cleanly."""

import os
import socket
import subprocess
import sys
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributed as dist

import thesis_ext as tx
from thesis_ext._distributed import World, torchrun_world
from thesis_ext.surface.files import Source, write_answers

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def disagree(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    import_module("torch.distributed.nn.functional")  # Before the group exists, as in `torchrun_world`.
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    same = np.random.default_rng(0).normal(size=(60, 4))
    changed = same.copy()
    changed[-1, -1] += rank
    model, other = (tx.SurfaceModel(1, (4,), 1, random_state=seed).fit(same) for seed in (0, rank))
    series = pd.DataFrame(changed, pd.date_range("2020", periods=60), list("abcd"))
    jobs = [
        lambda: tx.SurfaceModel(distributed=True).fit(same[:, rank:]),
        lambda: tx.fit_surface(torch.nn.Sequential(torch.nn.Linear(1, 4)), changed, distributed=True),
        lambda: tx.Forecaster("a", 1, distributed=True).fit(series),
        lambda: write_answers(model, Source(same[rank:], ""), "points", folder / "out.npy", World.of(True)),
        lambda: write_answers(model, Source(changed, ""), "points", folder / "out.npy", World.of(True)),
        lambda: write_answers(other, Source(same, ""), "points", folder / "out.npy", World.of(True)),
    ]
    for job in jobs:
        with pytest.raises(ValueError, match=r"must be given the same .*rank 1 differs"):
            job()
    dist.barrier()
    dist.destroy_process_group()
    (folder / f"stopped {rank}").touch()


def test_ranks_that_see_different_data_stop(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    torch.multiprocessing.spawn(disagree, (tmp_path,), nprocs=2)
    assert {path.name for path in tmp_path.iterdir()} - {"store"} == {"stopped 0", "stopped 1"}


@pytest.fixture
def group(monkeypatch):
    """The last of two processes that torchrun started, with a mock for torch.distributed."""
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    group = mock.Mock(get_rank=lambda: 1, get_world_size=lambda: 2, is_available=lambda: 1, is_initialized=lambda: 1)
    monkeypatch.setattr("thesis_ext._distributed.dist", group)
    return group


@pytest.mark.parametrize(
    ("device", "gpus", "backend", "selected"),
    [
        ("cuda", 2, "cpu:gloo,cuda:nccl", [1]),
        ("cuda", 1, "gloo", [0]),
        ("cuda:0", 2, "gloo", []),
        ("cpu", 2, "gloo", []),
    ],
)
def test_nccl_is_only_for_ranks_with_a_gpu_each(group, monkeypatch, device, gpus, backend, selected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", (calls := []).append)
    with torchrun_world(device):
        group.init_process_group.assert_called_once_with(backend)
    assert calls == selected


def test_ranks_wait_for_each_other_before_they_part_unless_one_has_failed(group):
    with torchrun_world("cpu"):
        group.reset_mock()
    assert [call[0] for call in group.mock_calls] == ["all_gather_object", "destroy_process_group"]
    with pytest.raises(KeyError), torchrun_world("cpu"):
        group.reset_mock()
        raise KeyError
    assert [call[0] for call in group.mock_calls] == ["destroy_process_group"]


_TRAIN_AND_PART = """
import functools, weakref, torch
from torch import distributed as dist
from thesis_ext._distributed import torchrun_world

dist.init_process_group = functools.partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
with torchrun_world("cpu"):
    group = weakref.ref(dist.group.WORLD)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])
print("alive" if group() else "gone")
"""


def test_the_group_and_its_threads_end_with_the_block():
    """In a new process, where the first optimiser has yet to import its modules."""
    environment = os.environ | {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": LOOPBACK}
    printed = subprocess.check_output([sys.executable, "-c", _TRAIN_AND_PART], env=environment, text=True)
    assert printed.splitlines()[-1] == "gone"  # In torch 2.10, Gloo prints a line of its own first.
