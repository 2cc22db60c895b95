"""Traces `score_mod` and `mask_mod`, and differentiates `score_mod` with `jax.jvp`."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._attention.mods import translate
from jax_fmha._attention.mods.code import is_float
from jax_fmha._attention.mods.flatten import flattened
from jax_fmha._attention.mods.program import ARGS, TABLES, Constant, Program
from jax_fmha._core.arguments import in_jax
from jax_fmha._core.sharding import Named, replicated

_MAX_KERNEL_READS = 4  # Per table and score. Each read accumulates its gradient in registers.


@dataclasses.dataclass(frozen=True)
class Mods:
    """A call's traced functions. Their closed-over arrays are operands of the call, named by `TABLES`."""

    score: Program | None = None
    slope: Program | None = None  # d score_mod / d score, or None if that is 1.
    # The JVP for each table that the score depends on. Each is linear in `d_TABLE`.
    tangents: tuple[tuple[str, Program], ...] = ()
    mask: Program | None = None
    sizes: translate.Sizes = "", ()

    def code(self, part: str) -> str:
        return "" if (program := getattr(self, part)) is None else translate.value_code(program, self.sizes)

    def gradient_code(self, tables: Collection[str]) -> str:
        return translate.gradient_code(tuple(x for x in self.tangents if x[0] in tables), self.sizes)

    def check_length(self) -> None:
        """Generates all the code, which raises if a function is too long."""
        for part in ("score", "mask", "slope"):
            self.code(part)
        self.gradient_code(self.tables_for_kernels())

    def tables_for_kernels(self) -> list[str]:
        """The tables whose gradients the kernels can compute."""
        reads = {name: translate.count_reads(tangent, self.sizes) for name, tangent in self.tangents}
        return [name for name, count in reads.items() if count <= _MAX_KERNEL_READS]


def _call_mod(role: str, function: Any, inputs: Named) -> Array:
    if not callable(function):
        raise TypeError(
            f"{role} must be a function or None, but got {type(function).__name__}; an array goes in bias or "
            "mask"
        )
    is_mask = role == "mask_mod"
    arguments = [inputs[name] for name in ARGS[is_mask:]]
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        names = ", ".join(("score", "b", "h", "p", "j")[is_mask:])
        raise TypeError(f"{role} must take the arguments ({names}), but: {error}") from None
    try:
        result = function(*arguments)
    except (
        jax.errors.ConcretizationTypeError,
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
    ) as error:
        raise TypeError(
            f"{role}'s arguments are traced: index JAX arrays (`jnp.asarray`) rather than NumPy arrays or "
            "lists, and use `&`, `|`, `jnp.where` and `jnp.minimum` rather than `and`, `or`, `if`, `min` or "
            "`a < x < b`"
        ) from error
    is_array = isinstance(result, jax.Array | np.ndarray | np.generic | int | float)
    found = jnp.asarray(result) if is_array else None
    if (
        found is None
        or found.ndim
        or not jnp.isdtype(found.dtype, "bool" if is_mask else ("real floating", "integral"))
    ):
        came = type(result).__name__ if found is None else f"{found.dtype}{list(found.shape)}"
        raise TypeError(
            f"{role} must return one {'bool' if is_mask else 'number'}, but got {came}; it is called for a "
            "single score, so index arrays with b, h, p and j, and end a mask_mod in a comparison"
        )
    return found if is_mask else found.astype(inputs["score"].dtype)


def _tangent(program: Program, name: str, inputs: Named) -> Array:
    tangent = jnp.ones_like(inputs[name]) if name == "score" else inputs[f"d_{name}"]
    return jax.jvp(lambda x: program.run(inputs | {name: x}), (inputs[name],), (tangent,))[1]


def _add_size_table(tables: Named) -> translate.Sizes:
    sizes = tuple(dict.fromkeys(n for x in tables.values() for n in x.shape if jax.export.is_symbolic_dim(n)))
    if not sizes:
        return "", ()
    if len(tables) == len(TABLES):
        raise ValueError(
            f"with symbolic sizes, score_mod and mask_mod can close over {len(TABLES) - 1} arrays, but got "
            f"{len(TABLES)}; stack two into one, and index that"
        )
    tables[name := TABLES[len(tables)]] = jnp.array(sizes, jnp.int32)
    return name, sizes


def _replicated_table(x: Any, score_dtype: np.dtype) -> Array:
    size = math.prod(x.shape)
    if isinstance(size, int) and not 0 < size < 2**31:
        raise ValueError(
            "an array that score_mod or mask_mod reads can have 1 to 2^31 - 1 values, but got shape "
            f"{x.shape}; leave an empty one out, and split a larger one"
        )
    if x.dtype == jnp.float64 != score_dtype:
        raise TypeError(
            f"the kernels have no float64, but score_mod or mask_mod reads float64{list(x.shape)}; cast it "
            f"to float32 or to integers"
        )
    return replicated(in_jax(x))


def traced(
    score_mod: Callable[..., Array] | None, mask_mod: Callable[..., Array] | None, score_dtype: np.dtype
) -> tuple[Mods, Named]:
    """Returns the traced functions and their closed-over arrays. Raises if the kernels cannot run one."""
    tables: Named = {}
    types = {name: jax.ShapeDtypeStruct((), score_dtype if name == "score" else jnp.int32) for name in ARGS}
    given = {role: x for role, x in (("score_mod", score_mod), ("mask_mod", mask_mod)) if x is not None}
    whole = {
        role: flattened(role, functools.partial(_call_mod, role, x), types, tables)
        for role, x in given.items()
    }
    inputs, sizes = types | tables, _add_size_table(tables)
    final = {role: translate.checked(flattened(role, program.run, inputs)) for role, program in whole.items()}
    mods = Mods(score=final.get("score_mod"), mask=final.get("mask_mod"), sizes=sizes)
    mods.check_length()

    def derived(name: str, **tangent: Array) -> Program:
        function = functools.partial(_tangent, whole["score_mod"], name)
        return translate.checked(flattened("score_mod's derivative", function, inputs | tangent))

    if mods.score is not None:
        slope = derived("score")
        floats = (name for name in mods.score.reads(tables) if is_float(tables[name].dtype))
        tangents = ((name, derived(name, **{f"d_{name}": tables[name]})) for name in floats)
        mods = dataclasses.replace(
            mods,
            slope=None if slope.result == Constant(score_dtype.type(1).tobytes(), score_dtype) else slope,
            tangents=tuple((name, x) for name, x in tangents if x.reads([f"d_{name}"])),
        )
        mods.check_length()
    return mods, {name: _replicated_table(x, score_dtype) for name, x in tables.items()}
