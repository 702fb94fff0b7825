"""One sample of a model or an estimator as an ONNX graph."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchsysid.export.extras import needs
from torchsysid.export.methods import Exportable, Exported
from torchsysid.export.writing import write
from torchsysid.support.algebra import Algebra

OPSET, IR_VERSION = 13, 7  # old enough for embedded runtimes


def to_onnx(
    model: Exportable,
    path: str | os.PathLike[str],
    dtype: Any = "float64",
    overwrite: bool = False,
    method: str = "step",
) -> Path:
    """Write a graph whose inputs and outputs are each `(batch, size)`.

    Args:
        model: A fitted model, or its estimator.
        path: The file to write. Its metadata holds `inputs`, `outputs` and `dt`, as JSON.
        dtype: `"float64"`, or `"float32"` if the model stays accurate in it.
        overwrite: Whether an existing file may be replaced.
        method: `"step"` is `(state, u) -> (y, next_state)`. An estimator also has `"update"`,
            which is `(state, u, y) -> next_state`.
    """
    with needs("onnx", "onnx"):
        from onnx import helper, numpy_helper

    exported = Exported.of(model, dtype)
    plant, tape = exported.model, _Tape(exported.formula.bias.dtype)
    algebra = Algebra(
        lambda matrix: tape.record("Exp", matrix),
        lambda matrices: tape.record("Concat", *matrices, axis=1),
        lambda matrix, columns: tape.record("Gather", matrix, columns, axis=1),
        lambda condition, chosen, other: tape.record("Where", condition, chosen, other),
    )
    arguments, results, evaluate = exported.method(method, algebra)
    values = evaluate(*(_Value(tape, name) for name in arguments))
    for name, value in zip(results, values, strict=True):
        tape.nodes.append(("Identity", [value.name], name, {}))

    def ports(sizes: dict[str, int]) -> list[Any]:
        kind = helper.np_dtype_to_tensor_dtype(tape.dtype)
        return [helper.make_tensor_value_info(k, kind, ["batch", n]) for k, n in sizes.items()]

    graph = helper.make_graph(
        [helper.make_node(op, reads, [name], **options) for op, reads, name, options in tape.nodes],
        method,
        ports(arguments),
        ports(results),
        [numpy_helper.from_array(array, name) for name, array in tape.constants.items()],
    )
    proto = helper.make_model(
        graph,
        producer_name="torchsysid",
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    facts = {"inputs": plant.input_names, "outputs": plant.output_names, "dt": plant.dt}
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in facts.items()})
    write({Path(path): proto.SerializeToString()}, overwrite)
    return Path(path)


class _Tape:
    """The operations that a formula performs, and the constants that they read."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.nodes: list[tuple[str, list[str], str, dict[str, Any]]] = []
        self.constants: dict[str, np.ndarray] = {}

    def record(self, op: str, *operands: _Value | np.ndarray | float, **options: Any) -> _Value:
        name = f"{op.lower()}{len(self.nodes)}"
        self.nodes.append((op, [self._name(operand) for operand in operands], name, options))
        return _Value(self, name)

    def _name(self, operand: _Value | np.ndarray | float) -> str:
        if isinstance(operand, _Value):
            return operand.name
        if isinstance(operand, float):
            operand = np.array(operand, self.dtype)
        self.constants[name := f"constant{len(self.constants)}"] = operand
        return name


@dataclass(frozen=True)
class _Value:
    """A matrix whose arithmetic is recorded instead of done."""

    tape: _Tape
    name: str

    def __add__(self, other: Any) -> _Value:
        return self.tape.record("Add", self, other)

    def __sub__(self, other: Any) -> _Value:
        return self.tape.record("Sub", self, other)

    def __mul__(self, other: Any) -> _Value:
        return self.tape.record("Mul", self, other)

    def __neg__(self) -> _Value:
        return self.tape.record("Neg", self)

    def __gt__(self, other: Any) -> _Value:
        return self.tape.record("Greater", self, other)

    def __matmul__(self, other: Any) -> _Value:
        return self.tape.record("MatMul", self, other)
