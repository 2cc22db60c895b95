"""Translates a `Program` to the scalar code that is compiled into the kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax_fmha._attention.mods import operations
from jax_fmha._attention.mods.arrays import ON_ARRAYS, Arrays, Coords, ElementFn, Lazy
from jax_fmha._attention.mods.code import FLOAT32, INT32, TYPE_NAMES, Code, Scalar
from jax_fmha._attention.mods.program import TABLES, Constant, Operand, Program, Step

# The name of the table that holds the other tables' symbolic dimensions at run time, and those dimensions.
Sizes = tuple[str, tuple[Any, ...]]
Read = Callable[[Scalar], Scalar]


class _Translator:
    def __init__(self, role: str, sizes: Sizes) -> None:
        self.code, self._sizes = Code(role), sizes
        self._arrays = Arrays(self.code, self._symbolic_size)

    def _read(self, table: str, dtype: Any, offset: Scalar) -> Scalar:
        return self.code(dtype, "read", TYPE_NAMES[dtype.name], TABLES.index(table), offset)

    def _symbolic_size(self, size: Any) -> Scalar:
        table, sizes = self._sizes
        if size not in sizes:
            raise ValueError(
                f"{self.code.role} can slice by no symbolic size but an array's own, and got {size}; slice "
                "the array outside the function"
            )
        return self._read(table, INT32, self.code.constant(sizes.index(size), INT32))

    def result_of(self, program: Program, read_tangent: Read | None = None) -> Scalar:
        values: dict[Operand, Lazy] = {name: _rank0(x) for name, x in self.code.inputs.items()}
        for name, x in program.inputs:
            if name in TABLES:
                values[name] = self._arrays.stored(x.shape, functools.partial(self._read, name, x.dtype))
            elif name not in values and read_tangent:
                values[name] = self._arrays.stored(x.shape, read_tangent)

        def value_of(x: Operand) -> Lazy:
            return _rank0(self.code.constant(x.value, x.dtype)) if isinstance(x, Constant) else values[x]

        try:
            for step in program.steps:
                rules = self._rules(step, list(map(value_of, step.operands)))
                for (number, result), rule in zip(step.results, rules, strict=True):
                    values[number] = Lazy(result.shape, functools.cache(rule))
                    if not result.shape:
                        values[number].at(())  # Eagerly, or a long function would recurse deeply.
        except RecursionError:
            raise ValueError(
                f"{program.role} chains more operations on arrays than Python's recursion limit allows; "
                "write them on scalars"
            ) from None
        return value_of(program.result).at(())

    def slope_of(self, tangent: Program, chosen: Scalar | None) -> tuple[Scalar, list[Scalar]]:
        """Returns the derivative by the table's element at offset `chosen`, and all offsets that are read.
        The JVP is linear, so that derivative is its value for a one-hot tangent."""
        offsets: dict[Scalar, None] = {}

        def read(offset: Scalar) -> Scalar:
            offsets[offset] = None
            return self.code.constant(1, FLOAT32) if offset == chosen else self.code.symbolic_zero

        return self.result_of(tangent, read), list(offsets)

    def _rules(self, step: Step, operands: list[Lazy]) -> list[ElementFn]:
        code, result, params = self.code, step.results[0][1], dict(step.params)
        if step.name in ON_ARRAYS:
            found = getattr(self._arrays, step.name)(result, *operands, **params)
            return found if step.primitive.multiple_results else [found]

        def at(coords: Coords) -> Scalar:
            own = (
                x.at(tuple(0 if n == 1 else i for n, i in zip(x.shape, coords, strict=False)))
                for x in operands
            )
            found = operations.ELEMENTWISE[step.name](
                code, *own, **{name: params[name] for name in operations.PARAMETERS if name in params}
            )
            is_narrow = (
                found.dtype == FLOAT32
                and result.dtype.itemsize == 2
                and found not in (*code.constants, code.symbolic_zero)
            )
            return code(FLOAT32, "round_to", TYPE_NAMES[result.dtype.name], found) if is_narrow else found

        return [at]


def _rank0(x: Scalar) -> Lazy:
    return Lazy((), lambda _: x)


def checked(program: Program) -> Program:
    """Raises for a primitive or dtype that has no translation."""
    for step in program.steps:
        if step.name not in operations.ELEMENTWISE and step.name not in ON_ARRAYS:
            operations.refuse(program.role, f"`{step.name}`", step.source)
        for x in (*step.operands, *(number for number, _ in step.results)):
            if str(dtype := (x if isinstance(x, Constant) else program.types[x]).dtype) not in TYPE_NAMES:
                operations.refuse(program.role, f"the dtype {dtype}", step.source)
            if step.name == "bitcast_convert_type" and dtype.itemsize != 4:
                operations.refuse(program.role, f"the bits of {dtype}", step.source)
    return program


@functools.lru_cache(256)
def value_code(program: Program, sizes: Sizes) -> str:
    translator = _Translator(program.role, sizes)
    return translator.code.text([translator.result_of(program)])


@functools.lru_cache(256)
def count_reads(tangent: Program, sizes: Sizes) -> int:
    return len(_Translator(tangent.role, sizes).slope_of(tangent, None)[1])


@functools.lru_cache(256)
def gradient_code(tangents: Sequence[tuple[str, Program]], sizes: Sizes) -> str:
    """Code that accumulates the tables' gradients, given the score's JVP for each table."""
    translator, additions = _Translator("score_mod's derivative", sizes), list[Scalar]()
    for table, tangent in tangents:
        for offset in translator.slope_of(tangent, None)[1]:
            slope, _ = translator.slope_of(tangent, offset)
            additions.append(
                translator.code(FLOAT32, "add_gradient", len(additions), TABLES.index(table), offset, slope)
            )
    return translator.code.text(additions) if additions else ""
