"""An attention call as the planner sees it."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from jax_fmha import _extension
from jax_fmha._attention.mods.program import TABLES
from jax_fmha._attention.operands import batch_of, key_count, primal
from jax_fmha._attention.options import Options

Shaped = Mapping[str, Any]  # Arrays by name, or only their shapes and dtypes.

_MAIN, _PAIRS = ("query", "key", "value", "output", "d_output"), ("mask", "bias")
LARGE = *_MAIN, *_PAIRS


def choices(options: Options) -> dict[str, Any]:
    """The options that the choice of kernels depends on."""
    return {
        "causal": options.causal,
        "reproducible": options.reproducible,
        "full_precision": options.full_precision,
        "forced": options.forced,
    }


def window(options: Options) -> dict[str, int]:
    unlimited = _extension.UNLIMITED_WINDOW
    left, right = options.window or (unlimited, unlimited)
    return {"window_left": min(left, unlimited), "window_right": min(right, unlimited)}


def has_bounds(arrays: Shaped) -> bool:
    return any(name in arrays for name in ("query_lengths", "key_lengths", "query_offset"))


def mod_code(options: Options, gradients: Collection[str]) -> tuple[str, str, str, str]:
    """The fields of `ModCode`."""
    mods, tables = options.mods, [primal(name) for name in gradients]
    return (
        mods.code("score"),
        mods.code("slope") if gradients else "",
        mods.gradient_code(tables),
        mods.code("mask"),
    )


def _extra_shapes(arrays: Shaped, options: Options, gradients: Collection[str]) -> _extension.ExtraShapes:
    def shape(x: Any) -> _extension.PairShape:
        return (
            _extension.PairShape()
            if x is None
            else _extension.PairShape(math.prod(x.shape[:-3]), *x.shape[-3:])
        )

    return _extension.ExtraShapes(
        **window(options),
        bounds=has_bounds(arrays),
        segments="query_segments" in arrays,
        softcap=options.softcap is not None,
        alibi="slopes" in arrays,
        sinks="sinks" in arrays,
        dropout="seeds" in arrays,
        mask=shape(arrays.get("mask")),
        bias=shape(arrays.get("bias")),
        bias_dtype=_extension.DType[arrays["bias"].dtype.name if "bias" in arrays else "float32"],
        bias_gradient="d_bias" in gradients,
        mods=_extension.ModCode(*mod_code(options, gradients)),
        page_size=options.page_size,
        traced_scale="scale" in arrays,
        centers_keys="key_center" in arrays,
        key_flags="key_flags" in arrays,
        scale_gradient="d_scale" in gradients,
    )


def problem_of(
    arrays: Shaped, options: Options, gradients: Collection[str] = (), devices: int = 1
) -> _extension.AttentionProblem:
    """Raises if the kernels do not take the call. With `devices`, it has a share of the batch."""
    batch, (queries, query_heads, head_dim) = batch_of(arrays), arrays["query"].shape[-3:]
    key_heads, value_dim = arrays["value"].shape[-2:]
    shares = any(arrays[name].shape[:-3] != batch for name in _MAIN if name in arrays)
    mapped = [
        arrays[name].shape[: len(batch)]
        for name in (*(LARGE if shares else _PAIRS), *TABLES)
        if name in arrays
    ]
    problem = _extension.AttentionProblem(
        dtype=_extension.DType[arrays["query"].dtype.name],
        batches=-(-math.prod(batch) // devices),
        queries=queries,
        keys=key_count(arrays, options.page_size),
        query_heads=query_heads,
        key_heads=key_heads,
        head_dim=head_dim,
        value_dim=value_dim,
        extras=_extra_shapes(arrays, options, gradients),
        shares_operands=shares,
        batch_runs=max((_extension.batch_runs(own, batch) for own in mapped), default=0),
        **choices(options),
    )
    problem.check_supported()
    return problem
