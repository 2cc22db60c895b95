"""A scalar function as a flat list of JAX primitives. It holds no array, so it can be a primitive's param."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import Primitive

from jax_fmha._core.sharding import varying_alike

# `score_mod`'s arguments. A program's other inputs are `TABLES` (the closed-over arrays) and their tangents.
ARGS = "score", "batch", "head", "query", "key"
TABLES = tuple(f"table{i}" for i in range(8))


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
    source: Any = dataclasses.field(compare=False)  # Source info, for error messages.

    @property
    def name(self) -> str:
        return self.primitive.name


def bind(primitive: Primitive, params: Mapping[str, Any], operands: Sequence[Any]) -> Sequence[Array]:
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def run_step(step: Step, operands: list[Any]) -> Sequence[Any]:
    alike = operands if step.name == "custom_jvp_call" else varying_alike(operands)
    with source_info_util.user_context(step.source.traceback):
        return bind(step.primitive, dict(step.params), alike)


@dataclasses.dataclass(frozen=True)
class Program:
    role: str  # Its name in error messages, such as "score_mod".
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

    def run(
        self, inputs: Mapping[str, Any], run_step: Callable[[Step, list[Any]], Sequence[Any]] = run_step
    ) -> Any:
        """Evaluates the program for one score."""
        values: dict[Operand, Any] = dict(inputs.items())

        def value_of(x: Operand) -> Any:
            return x.value if isinstance(x, Constant) else values[x]

        for step in self.steps:
            results = run_step(step, list(map(value_of, step.operands)))
            values.update((number, x) for (number, _), x in zip(step.results, results, strict=True))
        return value_of(self.result)
