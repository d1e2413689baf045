"""The fused loss on a GPU against cuDNN: eager against eager, and graph against graph. `make gpu-check` runs these."""

import pytest
import torch

from benchmarks.bottleneck_cases import THESIS, Shape
from benchmarks.bottleneck_peers import torch_step
from benchmarks.gpu import OURS, tf32

TARGET = 2  # Against cuDNN in float32, at the thesis's shapes.


@pytest.mark.parametrize("runner", [OURS, "cuDNN", "cuDNN in TF32"])
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("shape", [*THESIS, Shape(32, 168, 14), Shape(32, 168, 14, hidden=128)], ids=str)
def test_loss(bench, shape, mode, runner):
    case, target = f"loss, {shape}", TARGET if shape in THESIS and runner == "cuDNN" else None
    shape = shape._replace(batch=3, steps=4) if bench.toy else shape
    model, *data = shape.build(bench.device)
    with torch.enable_grad(), tf32("TF32" in runner):
        answer, timed = bench.prepare(torch_step(model, *data, ours=runner == OURS), mode == "graph")
        quality = shape.check(answer, tolerance=5e-2) if "TF32" in runner else shape.check(answer)
        against = None if runner == OURS else f"{OURS}, {mode}"
        bench.time(timed, case, f"{runner}, {mode}", quality, against, target)
    assert "path: fused" in repr(model)
