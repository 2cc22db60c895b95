"""Checks of `attention`'s arguments. Each error names the argument, what came, and the remedy."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._attention.layout import Layout
from jax_fmha._attention.operands import MAX_OFFSET
from jax_fmha._core.arguments import array, in_jax, traced_error
from jax_fmha._core.dtypes import sum_dtype

DTYPES = ("float16", "bfloat16", "float32", "float64")
CACHE_DTYPES = ("float8_e4m3fn", "int8")  # Further ones for keys and values.
# No key lies further than this from a query's position, and it fits in int32.
MAX_DISTANCE = 2 * MAX_OFFSET
_SCALE_REMEDY = "; to scale each head or row differently, multiply the query"


def layout(x: Any) -> Layout:
    if not isinstance(x, str) or x not in ("BTNH", "BNTH"):
        raise ValueError(
            'layout must be "BTNH", for [..., length, heads, head_dim], or "BNTH", for '
            f"[..., heads, length, head_dim], but got {x!r}; transpose any other to one of these"
        )
    return Layout(heads_first=x == "BNTH")


def _rows(name: str, x: Any, axes: str = "length, heads", is_cache: bool = False) -> Array:
    x = array(name, x)
    if x.dtype.name not in DTYPES + CACHE_DTYPES * is_cache:
        narrow = f", or in 8 bits {' or '.join(CACHE_DTYPES)}" * is_cache
        raise TypeError(
            f"{name} must be float16, bfloat16, float32 or float64{narrow}, but got {x.dtype}; cast it, as "
            "with .astype(jnp.bfloat16)"
        )
    if x.ndim < 3:
        raise ValueError(
            f"{name} must have shape [..., {axes}, head_dim], but got {x.shape}; split the features into "
            "heads with reshape, or give a single head its own dim of size 1"
        )
    return x


def operand(name: str, x: Any, heads_first: bool = False, is_cache: bool = False) -> Array:
    x = _rows(name, x, "heads, length" if heads_first else "length, heads", is_cache)
    fixed = x.shape[-3 if heads_first else -2], x.shape[-1]
    if any(map(jax.export.is_symbolic_dim, fixed)):
        raise ValueError(
            f"{name} can have symbolic batch dims and length, but not heads or head dim, and got {x.shape}; "
            "export a program for each"
        )
    if 0 in fixed:
        raise ValueError(
            f"{name} must have at least one head, and a head dim of 1 or more, but got shape {x.shape}; "
            "check the order of its dims"
        )
    return x


def key_heads(x: Any, heads: int) -> int:
    """Of a `qkv` with so many heads."""
    if x is None:
        if heads % 3:
            raise ValueError(
                f"qkv's {heads} heads do not split into thirds for the query, key and value; for grouped "
                "heads, give key_heads, and reshape a qkv of [..., T, 3, N, H] to [..., T, 3 * N, H]"
            )
        return heads // 3
    count = integer("key_heads", x)
    fitting = [n for n in range(1, heads // 3 + 1) if heads % n == 0]
    if count not in fitting:
        remedy = f"key_heads can be {', '.join(map(str, fitting))}" if fitting else "it needs 3 or more"
        raise ValueError(
            f"qkv's {heads} heads do not split into N + 2 * key_heads, with N a multiple of key_heads, for "
            f"key_heads={count}; {remedy}"
        )
    return count


def operand_type(name: str, x: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of an operand, which may be given as no more than these."""
    if not hasattr(x, "shape") or not hasattr(x, "dtype"):
        raise TypeError(f"{name} must be an array or a ShapeDtypeStruct, but got {type(x).__name__}")
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))


def operands_agree(query: Any, key: Any, value: Any) -> None:
    heads_agree(query, key, value, "key", "value")
    for name, x in (("key", key), ("value", value)):
        if x.shape[:-3] != query.shape[:-3]:
            remedy = "to share it among examples, use jnp.broadcast_to, or jax.vmap over the query"
            if len(query.shape) < len(x.shape):
                remedy = "give the query as many dims as the key. A single token needs a length dim of 1"
            raise ValueError(
                f"{name} must have query's batch dims, {query.shape[:-3]}, but got {x.shape[:-3]}; {remedy}"
            )


def heads_agree(query: Array, key: Array, value: Array, key_name: str, value_name: str) -> None:
    for name, x in ((key_name, key), (value_name, value)):
        if x.dtype.name in CACHE_DTYPES:
            if query.dtype.itemsize != 2:
                raise TypeError(
                    f"{name} of {x.dtype} needs a float16 or bfloat16 query, but got {query.dtype}; "
                    "cast the query"
                )
        elif x.dtype != query.dtype:
            raise TypeError(
                f"{name} must have query's dtype, {query.dtype}, but got {x.dtype}; cast them to one dtype, "
                f"as with {name}.astype(query.dtype). The kernels are fastest in bfloat16 or float16"
            )
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"{key_name} must have query's head dim, {query.shape[-1]}, but got {key.shape[-1]}; only the "
            "values may have a head dim of their own. Check that it is the last dim"
        )
    if value.shape[-3:-1] != key.shape[-3:-1]:
        raise ValueError(
            f"{value_name} must have {key_name}'s length and heads, {key.shape[-3:-1]}, but got "
            f"{value.shape[-3:-1]}; give one value for each key"
        )
    if query.shape[-2] % key.shape[-2]:
        raise ValueError(
            f"query's heads must be a multiple of {key_name}'s, {key.shape[-2]}, but got {query.shape[-2]}; "
            'check that the arrays are [..., length, heads, head_dim], or for layout="BNTH", '
            "[..., heads, length, head_dim]"
        )


def parts(outputs: Any, residuals: Any) -> tuple[Any, Any]:
    """Each as a list of arrays or as a stack, which an eager call would copy to take apart."""
    for name, x in (("outputs", outputs), ("residuals", residuals)):
        if not isinstance(x, tuple | list) and not getattr(x, "ndim", 0):
            raise TypeError(
                f"{name} must be a sequence of arrays or a stack of them, but got {type(x).__name__}; put "
                "the parts in a list"
            )
    return (
        [_rows(f"outputs[{i}]", x) for i, x in enumerate(outputs)]
        if isinstance(outputs, tuple | list)
        else in_jax(outputs),
        list(map(in_jax, residuals)) if isinstance(residuals, tuple | list) else in_jax(residuals),
    )


def partial_results(outputs: Any, residuals: Any) -> tuple[list[Array], list[Array]]:
    if not 0 < len(outputs) == len(residuals):
        raise ValueError(
            f"outputs and residuals must have equally many parts, 1 or more, but got {len(outputs)} and "
            f"{len(residuals)}; call attention with return_residual=True for each part, and give both its "
            "results"
        )
    outputs = [_rows(f"outputs[{i}]", x) for i, x in enumerate(outputs)]
    first = outputs[0]
    for i, (output, residual) in enumerate(zip(outputs, residuals, strict=True)):
        if (output.shape, output.dtype) != (first.shape, first.dtype):
            raise ValueError(
                f"outputs[{i}] must be like outputs[0], {first.dtype}{list(first.shape)}, but got "
                f"{output.dtype}{list(output.shape)}; compute every part with the same query"
            )
        if np.shape(residual) != first.shape[:-1]:
            raise ValueError(
                f"residuals[{i}] must have shape {first.shape[:-1]}, but got {np.shape(residual)}; give the "
                "residual as attention returns it with return_residual=True"
            )
    return outputs, [x.astype(sum_dtype(first.dtype)) for x in residuals]


def traced_scale(x: Array, dtype: np.dtype) -> Array:
    if x.ndim or not jnp.isdtype(x.dtype, ("real floating", "integral")):
        raise TypeError(f"scale must be a number, but got {x.dtype}{list(x.shape)}{_SCALE_REMEDY}")
    return x.astype(dtype)


def _concrete_scalar(name: str, x: Any, kinds: str, allowed: str) -> Any:
    if isinstance(x, jax.core.Tracer):
        raise traced_error(name, allowed)
    array = np.asarray(x)
    kind = "f" if array.dtype == jnp.bfloat16 else array.dtype.kind
    if array.ndim or kind not in kinds:
        raise TypeError(f"{name} must be {allowed}, but got {x!r}{_SCALE_REMEDY * (name == 'scale')}")
    return array.item()


def flag(name: str, x: Any) -> bool:
    return bool(_concrete_scalar(name, x, "biu", "a bool"))


def integer(name: str, x: Any) -> int:
    return int(_concrete_scalar(name, x, "iu", "an int"))


def finite_number(name: str, x: Any) -> float:
    number = float(_concrete_scalar(name, x, "fiu", "a number"))
    if not math.isfinite(number) or abs(number) > float(np.finfo(np.float32).max):
        raise ValueError(f"{name} must be finite in float32, but got {number}")
    return number


def _how_to_open(sides: tuple[Any, ...]) -> str:
    """Other libraries mark an open side with None, -1 or infinity."""

    def shown(side: Any, name: str) -> str:
        if not isinstance(side, int | float | np.number | None):
            return name
        return "2**30" if side is None or not 0 <= side < math.inf else str(int(side))

    return f"a large number leaves a side open, as in ({', '.join(map(shown, sides, ('left', 'right')))})"


def window_sides(x: Any) -> tuple[int | Array, ...]:
    """None, or two: each an int, or a traced scalar."""
    if x is None:
        return ()
    allowed = "an int or a pair of ints"
    sides = tuple(x) if isinstance(x, tuple | list) or getattr(x, "shape", None) == (2,) else (x, x)
    if len(sides) != 2:
        raise TypeError(f"local_window_size must be {allowed}, but got {x!r}; give (left, right)")

    def checked(side: Any) -> int | Array:
        if side is None or (isinstance(side, float) and math.isinf(side)):
            raise TypeError(f"local_window_size must be {allowed}, but got {x!r}; {_how_to_open(sides)}")
        if isinstance(side, jax.core.Tracer):
            if side.ndim or not jnp.issubdtype(side.dtype, jnp.integer):
                raise TypeError(
                    f"local_window_size must be {allowed}, but got a side of {side.dtype}{list(side.shape)}; "
                    "cast it to an int, and for a window in each example, use jax.vmap"
                )
            return side
        size = _concrete_scalar("local_window_size", side, "iu", allowed)
        if size < 0:
            raise ValueError(f"local_window_size must be 0 or more, but got {x!r}; {_how_to_open(sides)}")
        return min(size, MAX_DISTANCE)

    return tuple(map(checked, sides))


def static_window(sides: tuple[int | Array, ...]) -> tuple[int, int] | None:
    """As `Options` has it."""
    if not sides:
        return None
    left, right = (side if isinstance(side, int) else MAX_DISTANCE for side in sides)
    return left, right


def cap(name: str, x: Any) -> float:
    """Zero for None."""
    if x is None:
        return 0.0
    number = finite_number(name, x)
    if number < float(np.finfo(np.float32).tiny):
        raise ValueError(f"{name} must be positive in float32, or None for no cap, but got {number}")
    return number


def dropout_rate(x: Any) -> float:
    rate = finite_number("dropout_rate", x)
    if not 0 <= rate <= 1:
        raise ValueError(
            f"dropout_rate must be from 0 to 1, but got {rate}; give the share of weights to drop, such as "
            "0.1"
        )
    return rate


def no_cache(function: str, **given: Any) -> None:
    """For the functions that take neither 8-bit keys and values nor their scales."""
    for name, x in given.items():
        is_scale = name.endswith("_scale")
        if x is not None and (is_scale or str(getattr(x, "dtype", "")) in CACHE_DTYPES):
            raise TypeError(
                f"{function} takes no 8-bit keys or values and no scales for them, but got "
                f"{name if is_scale else f'a {name} of {x.dtype}'}; widen and scale them first, or use "
                "attention"
            )


def ring(axis_name: Any, **given: bool) -> None:
    if names := [name for name, is_given in given.items() if is_given]:
        raise ValueError(
            f"ring_attention takes no bias, mask or dropout, but got {' and '.join(names)}; "
            "segment_ids, a window, lengths and alibi_slopes work"
        )
    mesh, axes = jax.sharding.get_abstract_mesh(), axis_name if isinstance(axis_name, tuple) else (axis_name,)
    # In any other order, `axis_index` and `ppermute` number the devices differently.
    if not axes or axes != tuple(
        name for name in mesh.axis_names if name in axes and name in mesh.manual_axes
    ):
        raise ValueError(
            f"axis_name must be among the axes of an enclosing jax.shard_map, {mesh.manual_axes}, in the "
            f"mesh's order, but got {axis_name!r}; call ring_attention inside a jax.shard_map that shards "
            "the length over that axis"
        )
