"""The fused loss on a GPU against cuDNN, eager and replayed as a CUDA graph. `make gpu-check` runs these."""

import pytest

from benchmarks.bottleneck_cases import THESIS, Shape
from benchmarks.bottleneck_peers import torch_step
from benchmarks.test_gpu_projection import Bench, backend  # noqa: F401

TARGETS = {"cudnn": 3, "cudnn_graph": 2}


@pytest.mark.parametrize("runner", ["ours", "ours_graph", *TARGETS])
@pytest.mark.parametrize("shape", [*THESIS, Shape(32, 168, 14), Shape(32, 168, 14, hidden=128)], ids=str)
def test_loss(benchmark, device, shape, runner):
    bench, target = Bench(benchmark, device), TARGETS.get(runner) if shape in THESIS else None
    group, shape = f"bottleneck loss, {shape}", shape._replace(batch=bench.rows(shape.batch))
    model, *data = shape.build(device)
    if bench.toy:  # A replay writes nll and kl again, and the shim's graph, unlike CUDA's, does not hold their memory.
        outputs = []
        model.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    step = torch_step(model, *data, ours=runner.startswith("ours"))
    answer, timed = bench.prepare(step, runner.endswith("graph"), data)
    bench.time(timed, group, ours=runner == "ours", target=target, quality=shape.check(answer))
