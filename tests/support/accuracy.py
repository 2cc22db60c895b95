"""The accuracy rule, and problems to hold a back end to it."""

import dataclasses
import zlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha
from tests.support.dense import dense_attention


@dataclasses.dataclass(frozen=True)
class Case:
    queries: int
    keys: int
    head_dim: int = 64
    dtype: str = "bfloat16"
    is_causal: bool = False
    heads: tuple[int, int] = (2, 2)
    batch: tuple[int, ...] = (2,)
    value_dim: int | None = None
    scale: float | None = None
    reproducible: bool = False
    residual_gradient: bool = False

    def __str__(self):
        changed = [f for f in dataclasses.fields(self)[4:] if getattr(self, f.name) != f.default]
        extras = "".join(f"-{f.name}={getattr(self, f.name)}" for f in changed).replace(" ", "")
        return f"{self.queries}x{self.keys}x{self.head_dim}-{self.dtype}{extras}"

    def inputs(self):
        """Query, key, value, and the gradients of the output and the residual."""
        rng = np.random.default_rng(zlib.crc32(str(self).encode()))
        rows, columns = (*self.batch, self.queries, self.heads[0]), (*self.batch, self.keys, self.heads[1])
        value_dim = self.value_dim or self.head_dim
        shapes = (
            (*rows, self.head_dim),
            (*columns, self.head_dim),
            (*columns, value_dim),
            (*rows, value_dim),
        )
        arrays = [rng.standard_normal(shape, np.float32).astype(jnp.dtype(self.dtype)) for shape in shapes]
        return [*arrays, rng.standard_normal(rows, np.float32) * np.float32(self.residual_gradient)]


def _poisoned(ffi_call):
    """`ffi_call`, with results and scratch that hold NaN, or all ones, when the kernel starts."""

    def make_call(target, results):
        def call(*operands, **attributes):
            poison = [jnp.full(r.shape, 255 if r.dtype == jnp.uint8 else jnp.nan, r.dtype) for r in results]
            aliases = {len(operands) + i: i for i in range(len(results))}
            return ffi_call(target, results, input_output_aliases=aliases)(*operands, *poison, **attributes)

        return call

    return make_call


def run(case, inputs, implementation):
    """The product's results and gradients, by name."""

    def attend(*operands):
        return jax_fmha.attention(
            *operands,
            scale=case.scale,
            is_causal=case.is_causal,
            reproducible=case.reproducible,
            return_residual=True,
            precision="highest",
            implementation=implementation,
        )

    def both_passes(query, key, value, d_output, d_residual):
        if case.residual_gradient:
            results, pull_back = jax.vjp(attend, query, key, value)
            return *results, *pull_back((d_output, d_residual))
        output, pull_back, residual = jax.vjp(attend, query, key, value, has_aux=True)
        return output, residual, *pull_back(d_output)

    with mock.patch.object(jax.ffi, "ffi_call", side_effect=_poisoned(jax.ffi.ffi_call)) as ffi_call:
        results = jax.jit(both_passes)(*inputs)
    assert ffi_call.call_count == (2 if implementation == "cuda" else 0)
    return dict(
        zip(("output", "residual", "d_query", "d_key", "d_value"), map(np.asarray, results), strict=True)
    )


def violations(case, inputs, results):
    """How each result breaks the rule: its largest error may be twice the plain formula's, plus a floor."""
    scale = case.head_dim**-0.5 if case.scale is None else case.scale
    with np.errstate(all="ignore"):
        exact, plain = (
            dense_attention(*inputs, scale=scale, is_causal=case.is_causal, dtype=dtype)
            for dtype in (np.float64, jnp.dtype(case.dtype))
        )

    def largest(x):
        return np.abs(x[np.isfinite(x)]).max(initial=0)

    # Where a gradient cancels to nothing, what is left is float32's rounding of the terms that cancelled.
    cancellation = 32 * np.finfo(np.float32).eps * max(map(largest, exact.values()))
    found = {}
    for name, got in results.items():
        want, finite = exact[name], np.isfinite(exact[name])
        expected_dtype = jnp.dtype("float32" if name == "residual" else case.dtype)
        if (got.shape, got.dtype) != (want.shape, expected_dtype):
            found[name] = f"is {got.dtype}{got.shape}"
            continue
        rounding = float(jnp.finfo(got.dtype).eps) / 2 * largest(want)
        got = got.astype(np.float64)
        if not np.isfinite(got[finite]).all() or not np.array_equal(
            got[~finite], want[~finite], equal_nan=True
        ):
            found[name] = "has NaN or inf in other places"
            continue
        error = largest(got[finite] - want[finite])
        allowed = 2 * largest(plain[name][finite] - want[finite]) + rounding + cancellation
        if error > allowed:
            found[name] = f"error {error:.3g}, allowed {allowed:.3g}"
    return found


def check(case, implementation, inputs=None):
    """The rule's violations by one back end on one case; empty if it passes."""
    inputs = case.inputs() if inputs is None else inputs
    return violations(case, inputs, run(case, inputs, implementation))
