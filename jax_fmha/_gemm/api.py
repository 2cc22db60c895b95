"""The public `gemm`, and its argument checks."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._core import arguments
from jax_fmha._core.backends import Implementation, check_implementation, current_precision
from jax_fmha._core.eager import one_program
from jax_fmha._core.sharding import Named, Shape, varying_alike
from jax_fmha._gemm import cuda
from jax_fmha._gemm.operands import FLOAT8, Options
from jax_fmha._gemm.primitive import matmul

_FLOATS = "float16", "bfloat16", "float32"
_RESULTS = {
    **dict.fromkeys((*_FLOATS, *FLOAT8), _FLOATS),
    "float64": ("float64",),
    "int8": ("int32", *_FLOATS),
}


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike | tuple[ArrayLike, ArrayLike] = 1.0,
    beta: ArrayLike = 0.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: jax.lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `alpha * a @ b + beta * c` in one kernel. It accumulates in float32, float64 or int32.

    Args:
        a: `[..., M, K]`; float16, bfloat16, float32, float64, int8, float8_e4m3fn or float8_e5m2.
        b: `[..., K, N]`, of the same dtype or, for FP8, of either. The batch dims of the two broadcast.
        c: broadcasts to `[..., M, N]`. It is not read if `beta` is the Python number 0, as by default.
        alpha: a number, which may be traced. For int8 and FP8 it may be a pair of scales, `[..., M]` for the
            rows and `[..., N]` for the columns.
        beta: a number, which may be traced.
        transpose_a: `a` is stored as `[..., K, M]`. It is not copied.
        transpose_b: `b` is stored as `[..., N, K]`. It is not copied.
        precision: for float32, as `jnp.dot` reads it: on a GPU, TF32 unless it is `"highest"`. For FP8,
            `"highest"` keeps every sum in float32, which Hopper's FP8 instructions do not.
        out_dtype: the operands' by default. For int8 it is int32 or, with a pair of scales, bfloat16. For FP8
            it is bfloat16.
        implementation: as in `attention`, with one more atom, `dp4a`.

    Returns:
        `[..., M, N]`, in `out_dtype`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a bad shape or value, or a size beyond the kernels' limits.
    """
    check_implementation(implementation)
    a, b = _matrix("a", a), _matrix("b", b)
    if b.dtype != a.dtype and not {a.dtype.name, b.dtype.name}.issubset(FLOAT8):
        wanted = "an FP8 dtype, as a has" if a.dtype.name in FLOAT8 else f"a's dtype, {a.dtype}"
        raise TypeError(
            f"b must have {wanted}, but got {b.dtype}; cast the narrower one to the other's dtype"
        )
    has_scales = isinstance(alpha, tuple | list)
    options = Options(
        precision=current_precision(precision),
        implementation=implementation,
        transpose_a=_flag("transpose_a", transpose_a),
        transpose_b=_flag("transpose_b", transpose_b),
        out_dtype=_result_dtype(a.dtype, out_dtype, has_scales),
    )
    shape, epilogue_dtype = _result_shape(a, b, options), options.epilogue_dtype(a.dtype)
    arrays: Named = {"a": a, "b": b}
    if has_scales:
        arrays |= _scales(alpha, a, b, shape, options)
    elif not _is_python_number(alpha, 1):
        arrays["row_scales"] = _number("alpha", alpha, epilogue_dtype)
    if not _is_python_number(beta, 0):
        arrays |= {"beta": _number("beta", beta, epilogue_dtype), "c": _addend(c, shape, epilogue_dtype)}
    return _run(arrays, options, len(shape))


@one_program("options", "rank")
def _run(arrays: Named, options: Options, rank: int) -> Array:
    arrays = varying_alike({name: x.reshape((1,) * (rank - x.ndim) + x.shape) for name, x in arrays.items()})
    if options.needs_cuda and arrays["a"].size and arrays["b"].size:
        cuda.custom_call(arrays, options).dry_run()  # Raises at trace time, not when lowering.
    return matmul(arrays, options)


def _flag(name: str, x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        raise arguments.traced_error(name, "a bool")
    return bool(x)


def _array(name: str, x: Any) -> Array:
    return jnp.asarray(x) if isinstance(x, int | float) else arguments.array(name, x)


def _matrix(name: str, x: Any) -> Array:
    array = _array(name, x)
    if array.dtype.name not in _RESULTS:
        raise TypeError(
            f"{name} must be one of {', '.join(_RESULTS)}, but got {array.dtype}; cast it with .astype"
        )
    if array.ndim < 2:
        raise ValueError(
            f"{name} must have two dims or more, but got shape {array.shape}; make a vector a row with "
            "x[None], or a column with x[:, None]"
        )
    return array


def _result_dtype(dtype: np.dtype, given: DTypeLike | None, has_scales: bool) -> np.dtype:
    is_int8 = dtype == jnp.int8
    allowed = _FLOATS if is_int8 and has_scales else _RESULTS[dtype.name]
    default = "int32" if is_int8 and not has_scales else "bfloat16" if dtype.itemsize == 1 else dtype
    if (found := jnp.dtype(default if given is None else given)).name not in allowed:
        raise TypeError(
            f"out_dtype must be one of {', '.join(allowed)} for these operands, but got {found}; cast the "
            "result instead"
        )
    return found


def _result_shape(a: Array, b: Array, options: Options) -> Shape:
    m, n, k = options.sizes({"a": a, "b": b})
    if b.shape[-2 + options.transpose_b] != k:
        wanted = f"[..., N, {k}]" if options.transpose_b else f"[..., {k}, N]"
        raise ValueError(
            f"b must have shape {wanted} to go with a, {a.shape}, but got {b.shape}; if an operand is stored "
            "transposed, set transpose_a or transpose_b"
        )
    try:
        return *jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n
    except ValueError:
        raise ValueError(
            f"the batch dims of a and b must broadcast, but got shapes {a.shape} and {b.shape}; give a size "
            "of 1 to each dim that only the other operand has"
        ) from None


def _is_python_number(x: Any, value: int) -> bool:
    return isinstance(x, int | float | np.number) and bool(x == value)


def _number(name: str, x: Any, dtype: np.dtype) -> Array:
    if isinstance(x, int | float) and (dtype != jnp.int32 or (abs(x) < 2**31 and x == int(x))):
        return jnp.asarray(x, dtype)
    array = _array(name, float(x) if isinstance(x, int) else x)
    if array.ndim or not jnp.isdtype(array.dtype, ("integral", "real floating")):
        raise TypeError(
            f"{name} must be a number, but got {array.dtype}{list(array.shape)}; multiply by an array "
            "outside gemm, or for int8 and FP8 give alpha as a pair of scales"
        )
    if dtype == jnp.int32 and not jnp.isdtype(array.dtype, "integral"):
        raise TypeError(f"{name} must be an int32 for an int32 result, but got {x}; give a float out_dtype")
    return array.astype(dtype)


def _addend(c: Any, shape: Shape, epilogue_dtype: np.dtype) -> Array:
    if c is None:
        raise ValueError("beta must be 0 when there is no c; give c, or leave beta out")
    array = _number("c", c, epilogue_dtype) if isinstance(c, int | float) else _array("c", c)
    allowed = ("int32",) if epilogue_dtype == jnp.int32 else (*_FLOATS, "float64", "int32")
    if array.dtype.name not in allowed:
        raise TypeError(
            f"c must be one of {', '.join(allowed)} for this result, but got {array.dtype}; cast it with "
            ".astype"
        )
    if not arguments.broadcasts_to(array.shape, shape):
        raise ValueError(
            f"c must broadcast to {shape}, but got shape {array.shape}; a vector is added to each row, and "
            "c[:, None] to each column"
        )
    return array


def _scale(name: str, given: Any, shape: Shape, kept: Sequence[tuple[int, int]]) -> Array:
    """As a vector that broadcasts to `shape`. `kept` lists the (rank, axis) where `keepdims` leaves a 1."""
    x = _array(name, given)
    if not jnp.isdtype(x.dtype, ("integral", "real floating")):
        raise TypeError(f"{name} must be real, but got {x.dtype}; cast it to float32")
    axis = next((axis for rank, axis in kept if x.ndim == rank and x.shape[axis] == 1), None)
    vector = jnp.atleast_1d(x if axis is None else x.squeeze(axis))
    fits = arguments.broadcasts_to(vector.shape, shape)
    if not fits or (axis is None and x.size != 1 and vector.shape[-1] != shape[-1]):
        raise ValueError(
            f"{name} must be a number or have shape [..., {shape[-1]}], but got {x.shape}; give alpha as "
            "(the rows' scales, the columns' scales)"
        )
    return vector.astype(jnp.float32)


def _scales(alpha: Any, a: Array, b: Array, shape: Shape, options: Options) -> Named:
    if a.dtype.itemsize != 1 or len(alpha) != 2:
        raise TypeError(
            f"alpha must be a number or, for int8 and FP8, a pair, but got {len(alpha)} items for {a.dtype}; "
            "for other dtypes, scale the operands or the result"
        )
    (*batch, m, n), rank = shape, len(shape)
    of_rows = _scale("alpha[0]", alpha[0], (*batch, m), [(a.ndim, -1 - options.transpose_a), (rank, -1)])
    of_columns = _scale("alpha[1]", alpha[1], (*batch, n), [(b.ndim, -2 + options.transpose_b), (rank, -2)])
    return {"row_scales": of_rows[..., :, None], "column_scales": of_columns[..., None, :]}
