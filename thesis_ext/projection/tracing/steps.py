"""Following the latent through a decoder's recorded calls, to keep those that the output depends on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from thesis_ext._hooks import has_global_hooks, hooks_of
from thesis_ext.projection.recording import Call, Lineage, leaves, map_leaves
from thesis_ext.projection.tracing.builder import NotFusedError
from thesis_ext.projection.tracing.readers import READERS

_WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)  # They only compute a weight, which the trace sees.


@dataclass(frozen=True, slots=True)
class Result:
    step: int  # -1 for the latent.
    part: int = 0  # Of a call that gives several tensors.


@dataclass(frozen=True, slots=True)
class Constant:
    index: int


@dataclass(frozen=True, slots=True)
class FromContext:
    """See `ContextPart`."""

    call: int
    operand: int
    function: Any
    shape: tuple[int, ...]


class Step(NamedTuple):
    """A call, with one of the three classes above in the place of each tensor."""

    function: Any
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    shape: tuple[int, ...]  # Of its first result.


class Trace(NamedTuple):
    steps: dict[int, Step]
    shape: tuple[int, ...]  # Of the input, with its two rows.
    output: Result
    constants: list[Tensor]


def trace(calls: Sequence[Call], inputs: Tensor, outputs: Tensor, context: Sequence[Tensor] = ()) -> Trace:
    """Raises NotFusedError if `outputs` depends on `inputs` through a call that has no reader."""
    tracer = _Tracer(inputs, context)
    for call in calls:
        if tracer.lineage.is_read_by(call):
            tracer.follow(call)
        else:
            tracer.follow_other(call)
    output = tracer.results.get(id(outputs))
    if output is None:
        raise NotFusedError("its output does not come from its input by torch's functions")
    needed, steps, constants = {output.step}, {}, dict[int, tuple[Constant, Tensor]]()

    def number(value: Any) -> Any:
        if isinstance(value, Result):
            needed.add(value.step)
        elif isinstance(value, Tensor):
            _check_constant(value, inputs)
            return constants.setdefault(id(value), (Constant(len(constants)), value))[0]
        return value

    for index, (step, obstacle) in reversed(list(enumerate(tracer.steps))):
        if index in needed:
            if obstacle:
                raise NotFusedError(obstacle)
            steps[index] = step._replace(args=map_leaves(number, step.args), kwargs=map_leaves(number, step.kwargs))
    return Trace(dict(reversed(steps.items())), tuple(inputs.shape), output, [pair[1] for pair in constants.values()])


class _Tracer:
    def __init__(self, inputs: Tensor, context: Sequence[Tensor]) -> None:
        self.inputs, self.lineage = inputs, Lineage(inputs)
        self.results, self.steps = {id(inputs): Result(-1)}, list[tuple[Step, str | None]]()
        self.given = {id(t): FromContext(-1, index, None, tuple(t.shape)) for index, t in enumerate(context)}
        self.context_memory = set(map(_memory, context))  # By memory, so that writing to a view marks its base.
        self.constant_memory = set[int]()  # Of those that the steps have read.
        self.views = defaultdict(list, {_memory(inputs): [id(inputs)]})  # The results that share each memory.

    def follow_other(self, call: Call) -> None:
        """A call that reads no descendant of the latent."""
        results = [call.args[0]] if call.name == "__setitem__" else list(leaves([call.result]))
        if call.is_in_place() and _any_in(results, self.constant_memory):
            raise NotFusedError("it changes a constant after using it")
        if not (self.context_memory and _any_in(call.inputs(), self.context_memory)):
            return
        if not all(isinstance(result, Tensor) for result in results):
            raise NotFusedError(f"it calls {call.name} on its context")
        if call.is_in_place():
            self.given.clear()  # What was read before may have changed.
        self.context_memory.update(map(_memory, results))

    def follow(self, call: Call) -> None:
        results, places = list(leaves([call.result])), {id(value): i for i, value in enumerate(call.operands())}
        in_place = call.is_in_place()
        if not results or not all(isinstance(result, Tensor) for result in results):
            raise NotFusedError(f"it calls {call.name}")
        if in_place and ("out" in call.kwargs or id(results[0]) not in self.results):
            raise NotFusedError(f"it calls {call.name} to write into another tensor")

        def refer(value: Any) -> Any:
            if not isinstance(value, Tensor) or id(value) in self.results:
                return self.results.get(id(value), value)
            if value in self.lineage:
                raise NotFusedError("it changes a tensor in place, and then reads another view of it")
            if (memory := _memory(value)) in self.context_memory:
                found = FromContext(self.lineage.calls, places[id(value)], call.function, tuple(value.shape))
                return self.given.setdefault(id(value), found)
            self.constant_memory.add(memory)
            return value

        args, kwargs = map_leaves(refer, (tuple(call.args), call.kwargs))
        obstacle = None if call.function in READERS else f"it calls {call.name}"
        if any(result.dtype != self.inputs.dtype or result.device != self.inputs.device for result in results):
            obstacle = obstacle or "it mixes dtypes or devices"
        if in_place:
            for stale in self.views.pop(_memory(results[0]), ()):
                self.results.pop(stale, None)
        for part, result in enumerate(results):
            self.results[id(result)] = Result(len(self.steps), part)
            self.views[_memory(result)].append(id(result))
        self.steps.append((Step(call.function, call.name, args, kwargs, tuple(results[0].shape)), obstacle))
        self.lineage.add(results)


def _any_in(values: Iterable[Any], memory: set[int]) -> bool:
    return any(isinstance(value, Tensor) and _memory(value) in memory for value in values)


def _memory(tensor: Tensor) -> int:
    if is_functorch_wrapped_tensor(tensor):
        raise NotFusedError("it uses torch.func's transforms")
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and tensor.numel() else id(tensor)


def _check_constant(tensor: Tensor, like: Tensor) -> None:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        raise NotFusedError("its weights are not plain tensors")
    if tensor.dim() and tensor.is_floating_point() and tensor.device != like.device:
        raise NotFusedError("it mixes dtypes or devices")


def check_modules(modules: Sequence[nn.Module]) -> None:
    """Other hooks must really run, and the kernels would not run them."""
    if has_global_hooks():
        raise NotFusedError("global module hooks are registered")
    for module in modules:
        if isinstance(module, torch.jit.ScriptModule):
            raise NotFusedError("it is TorchScript")
        if any(hooks := hooks_of(module)) and not all(
            isinstance(h, _WEIGHT_HOOKS) for own in hooks for h in own.values()
        ):
            raise NotFusedError(f"its {type(module).__name__} has a hook")
