"""Traces a function to a `Program`: inlines calls, and hoists out what does not depend on the arguments."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import Literal, primitives

from jax_fmha._attention.mods.code import MAX_LINES, too_long
from jax_fmha._attention.mods.operations import ELEMENTWISE, refuse
from jax_fmha._attention.mods.program import TABLES, Constant, Operand, Program, Step, bind
from jax_fmha._core.sharding import Named

_CALLS = "jit", "closed_call", "remat2"
_SMALL = 4096  # Below this size, `x[3]` is a read of the table `x`, not a hoisted table of its own.
# Dead and repeated steps emit no line, so inlining needs a bound of its own.
_MAX_STEPS = 10 * MAX_LINES
_SHARDING_OPS = "pvary", "reshard", "sharding_constraint"


class _Value(NamedTuple):
    """A value in the program (`inner`), or in the caller's trace (`outer`). A literal is in both."""

    inner: Operand | None
    outer: Any = None
    recompute: Callable[[], list["_Value"]] | None = None  # Emits it in the program, which saves a table.


def _known(x: Any, dtype: Any) -> _Value:
    is_number = not isinstance(x, jax.Array) and np.ndim(x) == 0
    return _Value(Constant(np.asarray(x, dtype).tobytes(), np.dtype(dtype)) if is_number else None, x)


class _Flattener:
    """With `tables`, it adds the closed-over arrays to them, and keeps `custom_jvp` calls for autodiff.
    Without, it is the final pass, and also inlines those calls and drops sharding annotations."""

    def __init__(self, role: str, tables: Named | None) -> None:
        self.role, self.tables = role, tables
        self.steps: list[Step] = []
        self._numbers = itertools.count()

    def call(self, jaxpr: Any, arguments: Sequence[_Value], source: Any) -> list[_Value]:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        values = {var: _known(x, var.aval.dtype) for var, x in zip(jaxpr.constvars, consts, strict=True)}
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atoms: Sequence[Any]) -> list[_Value]:
            return [
                _known(x.val, cast(Any, x.aval).dtype) if isinstance(x, Literal) else values[x] for x in atoms
            ]

        for equation in jaxpr.eqns:
            # Equations inside JAX's own jitted functions have no user frame, so they take the call's.
            has_line = source is None or source_info_util.summarize(equation.source_info)
            results = self._apply(
                equation, read(equation.invars), equation.source_info if has_line else source
            )
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _apply(self, equation: Any, operands: list[_Value], source: Any) -> list[_Value]:
        name, params, is_final = equation.primitive.name, equation.params, self.tables is None
        is_known = not is_final and all(x.outer is not None for x in operands)
        is_literal = is_known and all(x.inner is not None for x in operands)
        if name in _CALLS and (is_literal or not is_known):
            return self.call(params.get("jaxpr") or params["call_jaxpr"], operands, source)
        if is_final and name == "custom_jvp_call":
            return self.call(params["call_jaxpr"], operands, source)
        if is_final and name in _SHARDING_OPS:
            return operands
        if equation.effects and not is_known and name != "pvary":
            refuse(self.role, f"`{name}`", source)
        types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.outvars]
        if name == "cond" and not is_known:
            branches = (self.call(branch, operands[1:], source) for branch in params["branches"])
            return [
                self._record(primitives.select_n_p, {}, [operands[0], *cases], [result], source)[0]
                for result, *cases in zip(types, *branches, strict=True)
            ]
        if is_final:  # The program may run under another mesh.
            params = {key: None if key.endswith("sharding") else x for key, x in params.items()}
        record = functools.partial(self._record, equation.primitive, params, operands, types, source)
        if not is_known:
            return record()
        outer = bind(equation.primitive, params, [x.outer for x in operands])
        if is_literal and (name in ELEMENTWISE or name in _SHARDING_OPS):
            return [_Value(record()[0].inner, outer[0])]
        picks_one = name in ("slice", "squeeze") and types[0].size == 1
        if picks_one and (operands[0].recompute or np.size(operands[0].outer) in range(2, _SMALL)):
            return [_Value(None, outer[0], record)]
        return [_Value(None, x) for x in outer]

    def _record(
        self,
        primitive: Any,
        params: Mapping[str, Any],
        operands: Sequence[_Value],
        types: Sequence[Any],
        source: Any,
    ) -> list[_Value]:
        if len(self.steps) >= _MAX_STEPS:
            raise too_long(self.role)
        results = tuple((next(self._numbers), x) for x in types)
        inner = tuple(self.inner(x, source) for x in operands)
        self.steps.append(Step(primitive, tuple(params.items()), inner, results, source))
        return [_Value(number) for number, _ in results]

    def inner(self, value: _Value, source: Any) -> Operand:
        if value.inner is not None:
            return value.inner
        if value.recompute:
            return self.inner(value.recompute()[0], source)
        if self.tables is None:
            refuse(self.role, "an array that is a constant of a `custom_jvp` function", source)
        name = next((name for name, x in self.tables.items() if x is value.outer), f"table{len(self.tables)}")
        if name not in TABLES:
            raise ValueError(
                f"score_mod and mask_mod can close over {len(TABLES)} arrays in all, but got more; stack "
                "some into one, and index that"
            )
        self.tables[name] = value.outer
        return name


def flattened(
    role: str, function: Callable[[Named], Array], inputs: Mapping[str, Any], tables: Named | None = None
) -> Program:
    """`inputs` are arrays or avals. `tables` receives the arrays that the function closes over."""
    jaxpr = jax.make_jaxpr(lambda *xs: function(dict(zip(inputs, xs, strict=True))))(*inputs.values())
    flattener = _Flattener(role, tables)
    (result,) = flattener.call(jaxpr, list(map(_Value, inputs)), None)
    inner = flattener.inner(result, source_info_util.current())
    return Program.pruned(role, {**inputs, **(tables or {})}, flattener.steps, inner)
