"""Processes that are given different data stop, all of them."""

import os
import socket
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributed as dist

import thesis_ext as tx
from thesis_ext._distributed import World
from thesis_ext.surface.files import Source, write_answers


def disagree(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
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
