"""Calls to the CUDA kernels; cpp/ffi/attention.cc receives them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fmha import _extension, _runtime
from jax_fmha._attention.options import Options

Shaped = Array | jax.ShapeDtypeStruct

# Takes the place of an optional operand.
_ABSENT = np.empty(0, np.float32)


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


def _attributes(options: Options) -> dict[str, Any]:
    return {"scale": np.float32(options.scale), **_choices(options)}


def problem_of(query: Shaped, value: Shaped, options: Options) -> _extension.AttentionProblem:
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
        **_choices(options),
    )
    problem.check_supported()
    return problem


def _scratch(size_in_bytes: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size_in_bytes,), jnp.uint8)


def forward(query: Array, key: Array, value: Array, *, options: Options) -> tuple[Array, Array]:
    problem_of(query, value, options)
    results = (
        jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), query.dtype),
        jax.ShapeDtypeStruct(query.shape[:-1], jnp.float32),
        _scratch(_extension.FORWARD_SCRATCH_BYTES),
    )
    call = jax.ffi.ffi_call(_runtime.ATTENTION_FORWARD, results)
    output, residual, _ = call(query, key, value, **_attributes(options))
    return output, residual


def backward(
    query: Array,
    key: Array,
    value: Array,
    output: Array,
    residual: Array,
    d_output: Array,
    d_residual: Array | None = None,
    *,
    options: Options,
) -> tuple[Array, Array, Array]:
    buffers = _extension.backward_buffers(problem_of(query, value, options))
    parts = buffers.parts

    def in_parts(x: Array) -> jax.ShapeDtypeStruct:
        if parts == 1:
            return jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.ShapeDtypeStruct((*x.shape[:-1], parts, x.shape[-1]), jnp.float32)

    def added(gradient: Array) -> Array:
        return gradient if parts == 1 else gradient.sum(-2).astype(query.dtype)

    results = (
        jax.ShapeDtypeStruct(query.shape, query.dtype),
        in_parts(key),
        in_parts(value),
        _scratch(buffers.scratch_bytes),
    )
    d_query, d_key, d_value, _ = jax.ffi.ffi_call(_runtime.ATTENTION_BACKWARD, results)(
        query,
        key,
        value,
        output,
        residual,
        d_output,
        _ABSENT if d_residual is None else d_residual,
        **_attributes(options),
    )
    return d_query, added(d_key), added(d_value)
