"""`gemm` as a JAX primitive. Its derivatives are GEMMs too."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_fmha._core.backends import register_backends
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Named, Placement, like, sharded_like, summed_to
from jax_fmha._gemm import cuda, int8_split_k, portable
from jax_fmha._gemm.operands import FLOAT8, K, Options, without_epilogue

Names = tuple[str, ...]
_SCALES = "row_scales", "column_scales"

gemm_p = Primitive("jax_fmha_dense_product")


def matmul(arrays: Mapping[str, Any], options: Options, **changes: Any) -> Array:
    return gemm_p.bind(*arrays.values(), given=tuple(arrays), options=dataclasses.replace(options, **changes))


@gemm_p.def_abstract_eval
def _result_aval(*operands: ShapedArray, given: Names, options: Options) -> ShapedArray:
    avals = dict(zip(given, operands, strict=True))
    return Placement(avals, options.labels(avals)).aval("result", options.result_type(avals), avals["a"])


def _lower(uses_kernels: bool, *operands: Array, given: Names, options: Options) -> Array:
    arrays = dict(zip(given, operands, strict=True))
    placement = Placement({name: jax.typeof(x) for name, x in arrays.items()}, options.labels(arrays))

    def on_each_shard(arrays: Named, options: Options) -> Array:
        def local(arrays: Named) -> Named:
            is_empty = any(0 in x.shape for x in arrays.values())
            backend = (cuda if uses_kernels and not is_empty else portable).matmul
            if int8_split_k.may_overflow(arrays, options):
                return {"result": int8_split_k.matmul(backend, arrays, options)}
            return {"result": backend(arrays, options)}

        return placement.on_each_shard(local, arrays, {"result": options.result_type(arrays)})["result"]

    if K not in placement.axes:
        return on_each_shard(arrays, options)
    overflows = int8_split_k.may_overflow(arrays, options)
    dtype = jnp.dtype(jnp.float32) if overflows else sum_dtype(arrays["a"].dtype)
    acc = on_each_shard(*without_epilogue(arrays, options, dtype))
    shape = options.result_type(arrays).shape
    del arrays["a"], arrays["b"]
    model = jax.reshard(
        jnp.broadcast_to(acc, shape), jax.NamedSharding(placement.mesh, placement.spec("result", shape))
    )
    return sharded_like(model, functools.partial(portable.epilogue, options=options), model, arrays)


def _batch(operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple[Array, int]:
    leading = (batching.bdim_at_front(x, axis, 1) for x, axis in zip(operands, axes, strict=True))
    return gemm_p.bind(*leading, **params), 0


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, given: Names, options: Options
) -> tuple[Array, Any]:
    arrays = dict(zip(given, operands, strict=True))
    result, dtype = matmul(arrays, options), options.epilogue_dtype(arrays["a"].dtype)
    factors = {name: x for name, x in arrays.items() if name not in ("beta", "c")}

    def term(name: str, tangent: Array) -> Array:
        if name in ("a", "b"):
            return matmul(factors | {name: tangent}, options)
        if name in _SCALES:
            return tangent * matmul({x: y for x, y in factors.items() if x != name}, options, out_dtype=dtype)
        return tangent.astype(dtype) * arrays["c" if name == "beta" else "beta"].astype(dtype)

    terms = [term(name, x) for name, x in zip(given, tangents, strict=True) if not isinstance(x, ad.Zero)]
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, like(functools.reduce(jnp.add, (x.astype(result.dtype) for x in terms)), result)


def _batch_as_k(arrays: Named, wanted: ShapedArray, options: Options) -> Named:
    """For the gradient of an operand that the batch shares: folds the batch into K, if that is a reshape."""
    a, b = arrays["a"], arrays["b"]
    is_contiguous = options.transpose_a and not options.transpose_b and a.shape[:-2] == b.shape[:-2]
    is_shared = all(math.prod(x.shape[:-2]) == 1 for x in (wanted, arrays.get("row_scales", wanted)))
    if not is_contiguous or not is_shared or any(any(jax.typeof(x).sharding.spec) for x in (a, b)):
        return arrays
    return arrays | {
        name: x.reshape(*wanted.shape[:-2], math.prod(x.shape[:-1]), x.shape[-1])
        for name, x in (("a", a), ("b", b))
    }


def _gradient_dtype(operand: np.dtype, cotangent: np.dtype) -> np.dtype:
    """Of the GEMM for an operand's gradient. FP8 and float16 lack the range for another dtype's cotangent."""
    if operand.name in FLOAT8:
        return jnp.dtype(jnp.bfloat16)
    return jnp.dtype(jnp.float32) if operand == jnp.float16 and cotangent != jnp.float16 else operand


def _transpose(cotangent: Any, *operands: Any, given: Names, options: Options) -> list[Array | None]:
    """Relies on wider floats than FP8 having no scale but the scalar alpha."""
    arrays, cotangent = dict(zip(given, operands, strict=True)), ad.instantiate_zeros(cotangent)
    flip_a, flip_b = options.transpose_a, options.transpose_b

    def gradient(name: str, wanted: ShapedArray) -> Array:
        if name == "c":
            return summed_to(arrays["beta"] * cotangent.astype(arrays["beta"].dtype), wanted)
        d, scales = cotangent, {x: arrays[x] for x in _SCALES if x in arrays}
        wide = _gradient_dtype(wanted.dtype, cotangent.dtype)
        if "column_scales" in scales:  # One of the two lies along this GEMM's K.
            d, scales = d.astype(jnp.float32) * scales["row_scales"] * scales["column_scales"], {}
        d, other = d.astype(wide), arrays["b" if name == "a" else "a"].astype(wide)
        if name == "a":
            left, right, flips = (other, d, (flip_b, True)) if flip_a else (d, other, (False, not flip_b))
        else:
            left, right, flips = (d, other, (True, flip_a)) if flip_b else (other, d, (not flip_a, False))
        flipped = dataclasses.replace(options, transpose_a=flips[0], transpose_b=flips[1])
        if wide != wanted.dtype and options.forced:  # What is forced may not take that dtype.
            flipped = dataclasses.replace(
                flipped, implementation="cuda" if options.forced == "sm90" else "cuda:warp"
            )
        factors = _batch_as_k({"a": left, "b": right} | scales, wanted, flipped)
        is_summed = flipped.result_type(factors).shape != wanted.shape
        dtype = (
            options.epilogue_dtype(wanted.dtype) if is_summed or wanted.dtype.name in FLOAT8 else wanted.dtype
        )
        return summed_to(matmul(factors, flipped, out_dtype=dtype), wanted)

    return [gradient(name, x.aval) if ad.is_undefined_primal(x) else None for name, x in arrays.items()]


register_backends(gemm_p, _lower)
batching.primitive_batchers[gemm_p] = _batch
ad.primitive_jvps[gemm_p] = _jvp
ad.primitive_transposes[gemm_p] = _transpose
