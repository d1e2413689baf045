"""Running a program again as a module, so that an exported layer traces to the program that it was made from."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from thesis_ext._ops.program import Program
from thesis_ext.projection.interpreter import interpret
from thesis_ext.projection.tracing.builder import Builder, Cells


class Replay(nn.Module):
    """A program without a context, as a module that traces to that same program."""

    def __init__(self, program: Program, shape: Sequence[int], like: Tensor) -> None:
        super().__init__()
        self.program, self.shape = program, shape
        self.register_buffer("like", like.new_empty(0))  # It shows the dtype and the device.

    def forward(self, rows: Tensor) -> Tensor:
        return replay(rows, self)


def replay(rows: Tensor, module: Replay) -> Tensor:
    if has_torch_function((rows,)):
        return handle_torch_function(replay, (rows,), rows, module)
    return interpret(module.program, rows.reshape(len(rows), -1)).reshape(-1, *module.shape)


def inline(builder: Builder, input: Cells, program: Program) -> int:
    """Apply a program to these cells."""
    values = [builder.rows(input, program[0].width)]
    for op in program[1:]:
        operands = {name: values[old] for name in ("input", "factor", "addend") if (old := getattr(op, name)) >= 0}
        values.append(builder.append(op._replace(**operands)))
    return values[-1]
