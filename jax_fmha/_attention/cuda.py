"""Calls to the CUDA kernels; cpp/ffi/attention.cc receives them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fmha import _extension, _runtime
from jax_fmha._attention import cuda_operands
from jax_fmha._attention.cuda_operands import ABSENT, Pairs, Shape
from jax_fmha._attention.extras import Extras
from jax_fmha._attention.options import Options

Shaped = Array | jax.ShapeDtypeStruct

# The precisions that ask for no more than TF32 gives.
_ALLOW_TF32 = (
    lax.Precision.DEFAULT,
    lax.Precision.HIGH,
    lax.DotAlgorithmPreset.DEFAULT,
    lax.DotAlgorithmPreset.TF32_TF32_F32,
    lax.DotAlgorithmPreset.F16_F16_F16,
    lax.DotAlgorithmPreset.F16_F16_F32,
    lax.DotAlgorithmPreset.BF16_BF16_BF16,
    lax.DotAlgorithmPreset.BF16_BF16_F32,
)


def _choices(options: Options) -> dict[str, Any]:
    """The options that the choice of kernels depends on."""
    precisions = options.precision if isinstance(options.precision, tuple) else (options.precision,)
    return {
        "causal": options.causal,
        "reproducible": options.reproducible,
        "full_precision": not all(precision in _ALLOW_TF32 for precision in precisions),
        "forced": options.forced,
    }


def _window(options: Options) -> dict[str, int]:
    unlimited = _extension.UNLIMITED_WINDOW
    left, right = options.window or (unlimited, unlimited)
    return {"window_left": min(left, unlimited), "window_right": min(right, unlimited)}


def _attributes(options: Options, extras: Extras, batch: Shape) -> dict[str, Any]:
    def repeats(x: Array | None) -> int:
        return 1 if x is None else Pairs.of(x.shape, batch).repeats

    return {
        "scale": np.float32(options.scale),
        "softcap": np.float32(options.softcap or 0),
        "kept_scale": np.float32(options.dropout_scale),
        "dropout_threshold": options.dropout_threshold,
        "mask_repeats": repeats(extras.mask),
        "bias_repeats": repeats(extras.bias),
        **_window(options),
        **_choices(options),
    }


def _extra_shapes(
    options: Options, extras: Extras, batch: Shape, bias_gradient: bool
) -> _extension.ExtraShapes:
    def shape(x: Array | None) -> _extension.PairShape:
        return _extension.PairShape() if x is None else Pairs.of(x.shape, batch).for_planner()

    return _extension.ExtraShapes(
        **_window(options),
        bounds=cuda_operands.has_bounds(extras),
        segments=extras.query_segments is not None,
        softcap=options.softcap is not None,
        alibi=extras.slopes is not None,
        sinks=extras.sinks is not None,
        dropout=extras.seeds is not None,
        mask=shape(extras.mask),
        bias=shape(extras.bias),
        bias_dtype=_extension.DType[(ABSENT if extras.bias is None else extras.bias).dtype.name],
        bias_gradient=bias_gradient,
    )


def problem_of(
    query: Shaped, value: Shaped, options: Options, extras: Extras, bias_gradient: bool = False
) -> _extension.AttentionProblem:
    """The call as the planner sees it. Raises if the kernels do not take it."""
    *batch, queries, query_heads, head_dim = query.shape
    keys, key_heads, value_dim = value.shape[-3:]
    problem = _extension.AttentionProblem(
        dtype=_extension.DType[query.dtype.name],
        batches=math.prod(batch),
        queries=queries,
        keys=keys,
        query_heads=query_heads,
        key_heads=key_heads,
        head_dim=head_dim,
        value_dim=value_dim,
        extras=_extra_shapes(options, extras, tuple(batch), bias_gradient),
        **_choices(options),
    )
    problem.check_supported()
    return problem


def _scratch(size_in_bytes: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size_in_bytes,), jnp.uint8)


def _floats(shape: Shape) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def forward(
    query: Array, key: Array, value: Array, extras: Extras, *, options: Options
) -> tuple[Array, Array, Array | None]:
    results = (
        jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), query.dtype),
        _floats(query.shape[:-1]),
        _floats(ABSENT.shape if extras.bias is None else query.shape[:-1]),
        _scratch(_extension.forward_scratch_bytes(problem_of(query, value, options, extras))),
    )
    output, residual, remainder, _ = jax.ffi.ffi_call(_runtime.ATTENTION_FORWARD, results)(
        query,
        key,
        value,
        *cuda_operands.operands(extras, query, key),
        **_attributes(options, extras, query.shape[:-3]),
    )
    return output, residual, None if extras.bias is None else remainder


def backward(
    query: Array,
    key: Array,
    value: Array,
    extras: Extras,
    output: Array,
    residual: Array,
    remainder: Array | None,
    d_output: Array,
    d_residual: Array | None,
    *,
    options: Options,
    bias_gradient: bool,
) -> tuple[Array, Array, Array, Array | None]:
    buffers = _extension.backward_buffers(problem_of(query, value, options, extras, bias_gradient))
    parts, batch = buffers.parts, query.shape[:-3]
    bias = extras.bias if bias_gradient else None

    def in_parts(x: Array) -> jax.ShapeDtypeStruct:
        if parts == 1:
            return jax.ShapeDtypeStruct(x.shape, x.dtype)
        return _floats((*x.shape[:-1], parts, x.shape[-1]))

    def added(gradient: Array) -> Array:
        return gradient if parts == 1 else gradient.sum(-2).astype(query.dtype)

    results = (
        jax.ShapeDtypeStruct(query.shape, query.dtype),
        in_parts(key),
        in_parts(value),
        _floats(ABSENT.shape if bias is None else Pairs.of(bias.shape, batch).filled),
        _scratch(buffers.scratch_bytes),
    )
    d_query, d_key, d_value, bias_sums, _ = jax.ffi.ffi_call(_runtime.ATTENTION_BACKWARD, results)(
        query,
        key,
        value,
        *cuda_operands.operands(extras, query, key),
        *(ABSENT if x is None else x for x in (output, residual, remainder, d_output, d_residual)),
        **_attributes(options, extras, batch),
    )
    d_bias = None if bias is None else Pairs.of(bias.shape, batch).summed(bias_sums).astype(bias.dtype)
    return d_query, added(d_key), added(d_value), d_bias
