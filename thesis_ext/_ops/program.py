"""Programs: decoders as the kernels run them. See csrc/core/program.h."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Literal, NamedTuple, assert_never

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.gpu_estimate import Work, why_slower
from thesis_ext._ops.native import address, checked, native, workspace

MAX_WIDTH = 2**24
MAX_CELLS = 2**28  # Of one value of one job, with its sites padded.
Kernel = Literal["search", "decode", "nearest"]


class Activation(IntEnum):
    """`Activation` in csrc/core/activations.h, member for member."""

    IDENTITY = 0
    LEAKY_RELU = 1
    SIGMOID = 2
    TANH = 3
    SILU = 4
    GELU = 5
    GELU_TANH = 6
    ELU = 7
    SOFTPLUS = 8
    SINE = 9
    EXP = 10


class Kind(IntEnum):
    """`OpKind` in csrc/core/program.h, member for member. That header says what each computes."""

    LATENT = 0
    CONTEXT = 1
    CONSTANT = 2
    DENSE = 3
    SPARSE = 4
    SCALE = 5
    SLICE = 6
    PRODUCT = 7
    NORM = 8
    SOFTMAX = 9


class Op(NamedTuple):
    """value = activation(kind(input, factor) + addend), of `sites` rows of `width` channels for each job."""

    kind: Kind
    sites: int
    width: int
    input: int = -1  # These three are earlier operations.
    factor: int = -1
    addend: int = -1
    weight: Tensor | None = None
    bias: Tensor | None = None
    blocks: Tensor | None = None  # (2, entries) of int32: each term's target and source, for SPARSE.
    activation: Activation = Activation.IDENTITY
    parameter: float = 0.0  # LeakyReLU's negative slope (0 gives ReLU), ELU's alpha or softplus's beta.
    source: int = 0  # Where a SLICE or a CONTEXT begins to read.
    target: int = 0  # Where a SLICE begins to write.
    count: int = 0  # type: ignore[assignment]  # The channels of a SLICE, of a SPARSE's block or of a NORM's group.
    epsilon: float = 0.0  # A NORM's.

    @property
    def cells(self) -> int:
        return self.sites * self.width

    def is_within_limits(self) -> bool:
        return 0 < self.width <= MAX_WIDTH and 0 < self.sites * (self.width + 15) <= MAX_CELLS

    def operands(self) -> list[int]:
        return [operand for operand in (self.input, self.factor, self.addend) if operand >= 0]


Program = Sequence[Op]  # The first is the latent, and the last the output.


class Dense(NamedTuple):
    """One layer of an MLP: `activation(weight @ input + bias)`."""

    weight: Tensor  # (outputs, inputs), or the diagonal alone.
    bias: Tensor
    activation: Activation = Activation.IDENTITY
    parameter: float = 0.0

    def multiply(self, rows: Tensor) -> Tensor:
        return rows * self.weight if self.weight.dim() == 1 else rows @ self.weight.T

    def multiply_transposed(self, rows: Tensor) -> Tensor:
        return rows * self.weight if self.weight.dim() == 1 else rows @ self.weight


def chain(layers: Sequence[Dense]) -> Program:
    """The program of an MLP."""
    ops = [Op(Kind.LATENT, 1, layers[0].weight.shape[-1])]
    for index, layer in enumerate(layers):
        ops.append(Op(Kind.SCALE if layer.weight.dim() == 1 else Kind.DENSE, 1, len(layer.bias), index))
        ops[-1] = ops[-1]._replace(**layer._asdict())
    return ops


def as_layers(program: Program) -> list[Dense] | None:
    """The layers of a program that is an MLP; None for any other."""
    layers = []
    for index, op in enumerate(program[1:]):
        if op.kind not in (Kind.DENSE, Kind.SCALE) or op.operands() != [index] or op.sites > 1:
            return None
        assert op.weight is not None and op.bias is not None
        layers.append(Dense(op.weight, op.bias, op.activation, op.parameter))
    return layers


def count_products(program: Program) -> int:
    """The multiply-adds of its matrices, in one forward pass."""
    return sum(op.cells * program[op.input].width for op in program if op.kind == Kind.DENSE)


def device_of(program: Program) -> torch.device:
    return next(op.weight for op in program if op.weight is not None).device


class Packed:
    """A program as the kernels read it. Make one with `pack`."""

    def __init__(self, program: Program, backward: bool) -> None:
        """Checks the program and plans its slots, but holds no weights yet."""
        _check(program)
        self.device, self.backward = device_of(program), backward
        self.inputs, self.outputs, self.on_gpu = program[0].width, program[-1].cells, cuda.is_gpu(self.device)
        self.context_size = max((op.source + op.cells for op in program if op.kind == Kind.CONTEXT), default=0)
        last = program[-1]
        is_bare = last.kind == Kind.DENSE and last.sites == 1 and not last.activation
        self.ends_in_matrix = is_bare and last.operands() == [len(program) - 2]
        self.module = cuda.kernels(self.device) if self.on_gpu else native
        described = [{**op._asdict(), "entries": 0 if op.blocks is None else op.blocks.shape[1]} for op in program]
        ops, self.record_size = self.module.plan_program(described, backward)
        self.weights = torch.empty(0, device=self.device, dtype=torch.float32)
        self.quantized: Tensor | None = None  # A close approximation, which the kernels then use in their place.
        self.fields = {"ops": ops, "backward": backward, "packed": 0, "quantized": 0}

    def holding(self, weights: Tensor, quantized: Tensor | None = None) -> "Packed":
        """A copy of this layout that reads these buffers."""
        copy = object.__new__(Packed)
        fields = {**self.fields, "packed": weights.data_ptr(), "quantized": address(quantized)}
        vars(copy).update(vars(self), weights=weights, quantized=quantized, fields=fields)
        return copy

    def launch(self, kernel: str, fields: dict[str, Any]) -> None:
        """`fields` must hold this program's."""
        if self.on_gpu:
            cuda.launch(kernel, self.device, fields)
        else:
            getattr(native, kernel)(fields, torch.get_num_threads())

    def rows(self, name: str, tensor: Tensor) -> Tensor:
        return checked(name, tensor, (tensor.shape[0], self.inputs), torch.float32, self.device)

    def __reduce__(self) -> Any:
        raise TypeError("a packed program holds addresses, and cannot be copied")


def _check(program: Program) -> None:
    """The kernels check no bounds, so every operation must stay within its operands' buffers."""
    for index, op in enumerate(program):
        if not op.is_within_limits():
            raise ValueError(f"expected widths from 1 to {MAX_WIDTH}, got {op.sites} sites of {op.width}")
        if (
            max(op.operands(), default=-1) >= index
            or (index == 0) != (op.kind == Kind.LATENT)
            or not _fits(op, program)
        ):
            raise ValueError(f"expected operation {index}, a {op.kind.name}, to fit its operands")


def _fits(op: Op, program: Program) -> bool:
    def broadcasts(operand: int) -> bool:
        return operand >= 0 and program[operand].width == op.width and program[operand].sites in (1, op.sites)

    input, is_leaf = program[op.input], op.kind in (Kind.LATENT, Kind.CONTEXT, Kind.CONSTANT)
    if (op.addend >= 0 and not broadcasts(op.addend)) or (op.input < 0) != is_leaf or op.source < 0:
        return False
    match op.kind:
        case Kind.LATENT | Kind.CONTEXT | Kind.CONSTANT:
            return True
        case Kind.DENSE:
            return input.sites == op.sites
        case Kind.SPARSE:
            if op.blocks is None or op.count < 1 or op.width % op.count or input.width % op.count:
                return False
            limits = torch.tensor([[op.cells], [input.cells]], device="cpu") // op.count
            return op.addend < 0 and not op.activation and bool(((op.blocks >= 0) & (op.blocks < limits)).all())
        case Kind.SLICE:
            inside = op.source + op.count <= input.width and 0 <= op.target <= op.target + op.count <= op.width
            return inside and input.sites in (1, op.sites)
        case Kind.SCALE | Kind.SOFTMAX:
            return broadcasts(op.input)
        case Kind.PRODUCT:
            return broadcasts(op.input) and broadcasts(op.factor)
        case Kind.NORM:
            has_whole_groups = op.count > 0 and not op.width % op.count and input.sites == op.sites
            return broadcasts(op.input) and (not op.count or has_whole_groups)
    assert_never(op.kind)


def obstacle(kernel: Kernel, program: Program, at_any_speed: bool = False) -> str | None:
    """Why a kernel cannot run this program on the device that holds it, or would be slower than torch; or None."""
    device = device_of(program)
    if not cuda.is_gpu(device):
        return None if device.type == "cpu" else f"it is on {device}"
    if not cuda.usable(device):
        return cuda.obstacle(device)
    if any(op.kind == Kind.SPARSE or (op.kind == Kind.NORM and op.count) for op in program):
        return "on a GPU, convolutions and other work across pixels are left to torch"
    packed = Packed(program, backward=kernel == "search")
    needed = getattr(packed.module, f"{kernel}_row_bytes")(packed.fields)
    if needed > (limit := cuda.shared_bytes(device)):
        return (
            f"it is too wide for this GPU: one point needs {needed:,} bytes of shared memory, and there are {limit:,}"
        )
    return None if at_any_speed or kernel != "search" else why_slower(_work(program, packed))


def _work(program: Program, packed: Packed) -> Work:
    index, module = cuda.runtime.index(packed.device), packed.module
    half_weights = module.half_weight_count(packed.fields) if module.quantized_program_size(packed.fields, index) else 0
    weights = sum(op.width * program[op.input].width for op in program if op.kind == Kind.DENSE)
    rows = module.search_tile_rows(packed.fields, half_weights > 0, index)
    return Work(len(program), program[-1].sites, sum(op.width for op in program), weights, half_weights, rows)


def pack(program: Program, backward: bool = True) -> Packed:
    """Copy a float32 program into the kernels' layout. Without `backward` the result can only run forward."""
    packed = Packed(program, backward)
    arrays = [_arrays(op, program, packed.device) for op in program]
    packed = packed.holding(packed.weights.new_empty(packed.module.packed_program_size(packed.fields)))
    weights, biases, blocks = (list(map(address, column)) for column in zip(*arrays, strict=True))
    packed.launch("pack_program", {"weights": weights, "biases": biases, "blocks": blocks, **packed.fields})
    return packed


def _arrays(op: Op, program: Program, device: torch.device) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """An operation's weight, bias and blocks, checked against the shapes that the kernels read."""

    def read(name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return checked(f"a {name}", getattr(op, name), shape, dtype, device)

    match op.kind:
        case Kind.CONSTANT:
            return read("weight", op.sites, op.width), None, None
        case Kind.DENSE:
            return read("weight", op.width, program[op.input].width), read("bias", op.width), None
        case Kind.SPARSE:
            assert op.blocks is not None
            return read("weight", op.blocks.shape[1]), None, read("blocks", 2, op.blocks.shape[1], dtype=torch.int32)
        case Kind.SCALE | Kind.NORM:
            return read("weight", op.width), read("bias", op.width), None
        case Kind.LATENT | Kind.CONTEXT | Kind.SLICE | Kind.PRODUCT | Kind.SOFTMAX:
            return None, None, None
    assert_never(op.kind)


def quantize(packed: Packed) -> Packed | None:
    """The program with its large matrices in 16 bits; None if it has none.

    The CPU's are integers (csrc/cpu/quantized.h), and a GPU's are fp16 (csrc/cuda/half_product.cuh).
    """
    if packed.on_gpu:
        size = packed.module.quantized_program_size(packed.fields, cuda.runtime.index(packed.device))
    else:
        size = native.quantize_program(packed.fields)
    if not size:
        return None
    packed = packed.holding(packed.weights, workspace(size, packed.device))
    if packed.on_gpu:
        packed.launch("quantize_program", packed.fields)
    else:
        native.quantize_program(packed.fields)
    return packed
