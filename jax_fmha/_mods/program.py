"""A scalar function as a flat list of JAX primitives. It holds no array, so a primitive can have it as a
parameter."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import Primitive

from jax_fmha._sharding import Named, varying_alike

# The user's arguments. A program's other inputs are `TABLES`, the arrays that it indexes, and their tangents.
CELL = "score", "batch", "head", "query", "key"
TABLES = tuple(f"table{i}" for i in range(8))

_INDEXING = "dynamic_slice", "gather", "slice", "squeeze", "reshape", "transpose"
_FEW = 16  # Values that each cell can afford its own copy of.


class Constant(NamedTuple):
    data: bytes
    dtype: np.dtype

    @property
    def value(self) -> Any:
        return np.frombuffer(self.data, self.dtype)[0]


Operand = str | int | Constant  # An input's name, or the number of a step's result.


@dataclasses.dataclass(frozen=True)
class Step:
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    operands: tuple[Operand, ...]
    results: tuple[tuple[int, jax.ShapeDtypeStruct], ...]
    source: Any = dataclasses.field(compare=False)  # For the user's line.

    @property
    def name(self) -> str:
        return self.primitive.name


def bind(primitive: Primitive, params: Mapping[str, Any], operands: Sequence[Any]) -> Sequence[Array]:
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _clamp_indices(step: Step, params: dict[str, Any], operands: list[Any]) -> None:
    """Left to itself, a mapped read clamps them, but its transpose drops what is out of range."""
    if step.name == "gather" and params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        params["mode"] = lax.GatherScatterMode.CLIP
    if step.name == "dynamic_slice":
        sizes = zip(operands[1:], operands[0].shape, params["slice_sizes"], strict=True)
        operands[1:] = [jnp.clip(_widened(start), 0, size - taken) for start, size, taken in sizes]


def _run_step(step: Step, operands: list[Any], is_mapped: bool) -> Sequence[Array]:
    params = dict(step.params)
    if is_mapped:
        _clamp_indices(step, params, operands)
    with source_info_util.user_context(step.source.traceback):
        return bind(
            step.primitive, params, operands if step.name == "custom_jvp_call" else varying_alike(operands)
        )


def _widened(index: Array) -> Array:
    return jnp.asarray(index, jnp.int32) if index.dtype.itemsize < 4 else index


@dataclasses.dataclass(frozen=True)
class Program:
    role: str  # The argument that it came from.
    inputs: tuple[tuple[str, jax.ShapeDtypeStruct], ...]
    steps: tuple[Step, ...]
    result: Operand

    def __repr__(self) -> str:
        return f"<{self.role} of {len(self.steps)} steps>"

    @classmethod
    def pruned(cls, role: str, types: Mapping[str, Any], steps: Sequence[Step], result: Operand) -> "Program":
        needed, kept = {result}, []
        for step in reversed(steps):
            if any(number in needed for number, _ in step.results):
                needed.update(step.operands)
                kept.append(step)
        inputs = (
            (name, jax.ShapeDtypeStruct(x.shape, x.dtype)) for name, x in types.items() if name in needed
        )
        return cls(role, tuple(inputs), tuple(reversed(kept)), result)

    @functools.cached_property
    def types(self) -> dict[Operand, jax.ShapeDtypeStruct]:
        return dict((*self.inputs, *(result for step in self.steps for result in step.results)))

    def reads(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.types]

    def run(self, inputs: Named, is_mapped: bool = False) -> Array:
        """For one cell.

        A table's tangent may be float32, so that its transpose sums in float32. It counts only where the
        input `live` is true: transposed, a hidden cell would add zero times a slope that may be infinite.
        """
        values: dict[Operand, Any] = dict(inputs.items())
        tangents: set[Operand] = {name for name in inputs if name.startswith("d_")}

        def value_of(x: Operand, is_indexed: bool = False) -> Any:
            if isinstance(x, Constant):
                return x.value
            if x not in tangents or is_indexed:
                return values[x]
            is_few = isinstance(values[x].size, int) and values[x].size <= _FEW
            return (jnp.where(inputs["live"], values[x], 0) if is_few else values[x]).astype(
                self.types[x].dtype
            )

        for step in self.steps:
            numbers, indexes = [number for number, _ in step.results], step.name in _INDEXING
            values.update(
                zip(
                    numbers,
                    _run_step(step, [value_of(x, indexes) for x in step.operands], is_mapped),
                    strict=True,
                )
            )
            if indexes and step.operands[0] in tangents:
                tangents.update(numbers)
        return jnp.asarray(value_of(self.result))

    def over(self, cells: Named, tables: Named) -> Array:
        """For arrays of cells, all of one rank. Tables are flat, with dims in front that broadcast to
        theirs."""
        cells = {name: x for name, x in cells.items() if name in self.types or name == "live"}
        tables = {name: tables[name] for name in self.reads(tables)}

        def one(*operands: Array) -> Array:
            named = dict(zip((*cells, *tables), operands, strict=True))
            return self.run(
                named | {name: named[name].reshape(self.types[name].shape) for name in tables}, is_mapped=True
            )

        if not cells and not tables:
            return one()
        signature = ",".join(["()"] * len(cells) + [f"({name})" for name in tables]) + "->()"
        return jnp.vectorize(one, signature=signature)(*cells.values(), *tables.values())
