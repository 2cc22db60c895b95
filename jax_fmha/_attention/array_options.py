"""Checks `attention`'s optional arrays, and gives them the dtypes and ranks that operands.py describes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._attention import checks
from jax_fmha._attention.operands import BIASES
from jax_fmha._attention.xla import dropout
from jax_fmha._core.arguments import broadcasts_to, in_jax
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Shape, replicated, sharded_like

_INT32 = np.iinfo(np.int32)
_DTYPES = {
    "floats": (jnp.floating,),
    "integers": (jnp.integer,),
    "numbers": (jnp.floating, jnp.integer),
    "bools": (jnp.bool_,),
}


def _remedy_for_dtype(name: str, x: Array | np.ndarray, holding: str) -> str:
    if holding == "bools":
        remedy = f"use {name} != 0 if a nonzero entry keeps a key"
        if x.ndim == 2:
            remedy += f". One of [B, S] also needs {name}[:, None, None, :]"
        if jnp.issubdtype(x.dtype, jnp.floating):
            remedy += ". One of 0 and -inf, to be added to the scores, goes in bias"
        return remedy
    if name.startswith("bias") and x.dtype == bool:
        return "give bools as mask, in which True keeps a key"
    if name.startswith("bias"):  # A cast would turn a tokenizer's mask into a bias of 0 and 1.
        return "if it is a mask of 0 and 1, give mask=(x != 0) instead. Otherwise cast it to a float"
    if name.endswith("lengths") and x.dtype == bool:
        return "for a mask with its padding at the end, give mask.sum(-1)"
    if name == "alibi_slopes" and x.dtype == bool:
        return "give each head's slope, such as 2.0 ** (-8 * jnp.arange(1, N + 1) / N)"
    if name.startswith("segment_ids") and x.dtype == bool:
        return "if False marks padding, use jnp.where(kept, 0, -1)"
    return f"cast it with .astype(jnp.{'int32' if holding == 'integers' else 'float32'})"


def _type_error(name: str, x: Any, holding: str) -> TypeError:
    remedy = "give a JAX or NumPy one"
    if isinstance(x, list | tuple):
        remedy = "its items must be numbers, and its rows padded to one length"
    elif name in ("mask", "bias") and callable(x):
        remedy = f"a function goes in {'mask_mod' if name == 'mask' else 'score_mod'}"
    elif name == "mask" and isinstance(x, str):
        remedy = "for a causal mask, give is_causal=True"
    return TypeError(f"{name} must be an array of {holding}, but got {type(x).__name__}; {remedy}")


def _array(name: str, x: Any, holding: str) -> Array | np.ndarray:
    """What is not yet a JAX array stays in NumPy, where 64-bit integers keep their values."""
    is_jax = hasattr(x, "__jax_array__") or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
    try:
        array = in_jax(x) if is_jax else np.asarray(x)
    except (TypeError, ValueError) as error:
        raise _type_error(name, x, holding) from error
    if not any(jnp.issubdtype(array.dtype, kind) for kind in _DTYPES[holding]):
        if array.dtype.kind in "OUS":
            raise _type_error(name, x, holding)
        remedy = _remedy_for_dtype(name, array, holding)
        raise TypeError(f"{name} must be an array of {holding}, but got {array.dtype}; {remedy}")
    return array


def as_given(name: str, x: Any, holding: str) -> Array | None:
    """A bias or a mask, before `bias` or `mask` gives it its rank."""
    return None if x is None else in_jax(_array(name, x, holding))


def biases(x: Any) -> dict[str, Array | None]:
    """By their operands' names, each as `as_given` gives it."""
    if isinstance(x, list) and any(getattr(item, "ndim", 0) for item in x):
        raise TypeError("bias must be an array or a tuple of arrays to add, but got a list; use tuple(bias)")
    if not isinstance(x, tuple):
        return {"bias": as_given("bias", x, "floats")}
    if len(x) > len(BIASES):
        raise ValueError(
            f"bias takes up to {len(BIASES)} arrays, but got {len(x)}; first add some that have like shapes"
        )
    for i, item in enumerate(x):
        if not hasattr(item, "shape"):  # A tuple of numbers could also be meant as one array.
            raise TypeError(
                f"bias[{i}] must be an array of floats, but got {type(item).__name__}; convert it with "
                "jnp.asarray, or leave it out of the tuple"
            )
    return {BIASES[i]: as_given(f"bias[{i}]", item, "floats") for i, item in enumerate(x)}


def _aligned(
    name: str, x: Array, shape: Shape, meaning: str, remedy: str, whole_last_axis: bool = False
) -> Array:
    """`x` with leading dims of size 1, up to the rank of the shape that it must broadcast to."""
    if not broadcasts_to(x.shape, shape) or (whole_last_axis and x.shape[-1:] != shape[-1:]):
        last = f", with a last dim of {shape[-1]}" if whole_last_axis else ""
        raise ValueError(
            f"{name} must broadcast to {meaning}, {shape}{last}, but got shape {x.shape}; {remedy}"
        )
    return x.reshape((1,) * (len(shape) - x.ndim) + x.shape)


def _for_cells(name: str, x: Array, cells: Shape) -> Array:
    """JAX and Flax give a mask or a bias a batch dim of size 1 even where the query has none."""
    if set(x.shape[: -len(cells)]) == {1}:
        x = x.reshape(x.shape[-len(cells) :])
    return _aligned(name, x, cells, "[..., N, T, S]", _remedy_for_cells(name, x.shape, cells))


def _remedy_for_cells(name: str, shape: Shape, cells: Shape) -> str:
    *batch, _, queries, keys = cells
    if shape == (*batch, keys):
        lengths = ". For padding at the end, key_value_seq_lengths is faster" * (name == "mask")
        return f"for one entry for each key of each example, use {name}[..., None, None, :]{lengths}"
    if shape in ((*batch, queries, keys), (*batch, 1, keys)):
        return f"add a dim for the heads, with {name}[..., None, :, :]"
    if shape and shape[-1] not in (1, keys):
        return "its last dim must be the keys' length: for a KV cache, the whole cache's"
    return "order its dims as batch, heads, queries, keys, with a size of 1 where it does not vary"


def bias(name: str, x: Array, cells: Shape, widest: np.dtype) -> Array:
    is_taken = x.dtype.name in checks.DTYPES and x.dtype.itemsize <= widest.itemsize
    return _for_cells(name, jnp.asarray(x).astype(x.dtype if is_taken else widest), cells)


def mask(x: Any, cells: Shape) -> Array | None:
    if x is None:
        return None
    return _for_cells("mask", jnp.asarray(_array("mask", x, "bools")), cells)


def _saturated(name: str, x: Any) -> Array:
    """As int32, for integers that will be clamped anyway."""
    array = _array(name, min(max(x, _INT32.min), _INT32.max) if type(x) is int else x, "integers")
    if not np.can_cast(array.dtype, np.int32):
        array = array.clip(max(np.iinfo(array.dtype).min, _INT32.min), _INT32.max)
    return jnp.asarray(array, jnp.int32)


def per_example(name: str, x: Any, batch: Shape) -> Array | None:
    """A length or an offset."""
    return None if x is None else _for_examples(name, x, batch)


def _for_examples(name: str, x: Any, batch: Shape) -> Array:
    remedy = "give one int for each example, or one for all"
    return _aligned(name, _saturated(name, x), batch, "the batch dims", remedy)


def lengths(name: str, x: Any, batch: Shape, most: int) -> Array:
    return _for_examples(name, x, batch).clip(0, most)


def page_table(x: Any, batch: Shape) -> Array:
    table = _saturated("page_table", x)
    remedy = "give a row of page numbers for each example"
    if not table.ndim:
        raise ValueError(f"page_table must have shape [..., max_pages], but got a scalar; {remedy}")
    if not batch:
        remedy = (
            "the rows have no batch dim. If they are one token for each example, give x[:, None], and if "
            "they are a flat batch, query_starts"
        )
    return _aligned("page_table", table, (*batch, table.shape[-1]), "[..., max_pages]", remedy)


def query_starts(x: Any, tokens: int) -> Array:
    """Clamped, so that the examples' rows follow one another."""
    starts = _saturated("query_starts", x)
    if starts.ndim != 1 or starts.shape[0] == 0:
        raise ValueError(
            "query_starts must have shape [B + 1], with the end of the last example, but got "
            f"{starts.shape}; give 0 and then the running sum of the examples' numbers of rows"
        )
    return jax.lax.cummax(replicated(starts).clip(0, tokens))


def query_offset(x: Any, batch: Shape) -> Array | None:
    return None if isinstance(x, int | np.integer) and x == 0 else per_example("query_offset", x, batch)


def traced_window(sides: tuple[int | Array, ...], batch: Shape) -> Array | None:
    if all(isinstance(side, int) for side in sides):
        return None
    both = jnp.stack([_saturated("local_window_size", side) for side in sides])
    return jax.lax.expand_dims(both.clip(-checks.MAX_DISTANCE, checks.MAX_DISTANCE), range(len(batch)))


def per_head(name: str, x: Any, batch: Shape, heads: int, dtype: np.dtype) -> Array | None:
    if x is None:
        return None
    array = jnp.asarray(_array(name, x, "floats")).astype(dtype)
    return _aligned(
        name, array, (*batch, heads), "[..., N]", "give one value for each query head", whole_last_axis=True
    )


def per_key_head(name: str, x: Any, heads: int, dtype: np.dtype) -> Array | None:
    """A scale of stored keys or values, as [K]."""
    if x is None:
        return None
    scales = jnp.asarray(_array(name, x, "numbers")).astype(dtype)
    if scales.shape not in ((), (1,), (heads,)):
        raise ValueError(
            f"{name} must be a scalar or have shape [K], {(heads,)}, with one for each key head, but got "
            f"shape {scales.shape}"
        )
    return jnp.broadcast_to(scales, (heads,))


def cache_scale(name: str, x: Any, query: Any, key_heads: int) -> Array | None:
    """With one for each query head."""
    if (scales := per_key_head(name, x, key_heads, sum_dtype(query.dtype))) is None:
        return None
    repeated = jnp.broadcast_to(scales[:, None], (key_heads, query.shape[-2] // key_heads)).reshape(-1)
    return jax.lax.expand_dims(repeated, range(query.ndim - 3))


def ids_array(name: str, x: Any) -> Array:
    array = _array(name, x, "integers")
    if isinstance(array, np.ndarray) and (lost := array[array != array.astype(np.int32)]).size:
        raise ValueError(f"{name} must fit in int32, but got {lost[0]}; number the segments from 0")
    return jnp.asarray(array, jnp.int32) if isinstance(array, np.ndarray) else array


def _segment_ids(name: str, x: Any, shape: Shape, meaning: str) -> Array:
    return _aligned(
        name, ids_array(name, x), shape, meaning, "give one id for each token", whole_last_axis=True
    )


def segments(
    x: Any, batch: Shape, queries: int, keys: int, in_ring: bool, is_flat: bool
) -> tuple[Array | None, ...]:
    """The int32 ids of the queries and of the keys. Wider ones are replaced by their ranks."""
    if x is None:
        return None, None
    pair = _segment_pair(x, batch, queries, keys, is_flat)
    if all(np.can_cast(ids.dtype, np.int32) for ids in pair):
        return tuple(ids.astype(jnp.int32) for ids in pair)
    if in_ring or pair[0].dtype != pair[1].dtype:
        allowed = "int32 or narrower" + (" in ring_attention" if in_ring else ", or of one dtype")
        raise TypeError(
            f"segment_ids must be {allowed}, but got {pair[0].dtype} and {pair[1].dtype}; cast them with "
            ".astype(jnp.int32)"
        )
    return sharded_like(pair[0], _ranks, *pair)


def _ranks(*pair: Array) -> tuple[Array, ...]:
    every = jnp.sort(jnp.concatenate(pair, None))
    return tuple(jnp.where(ids < 0, -1, jnp.searchsorted(every, ids).astype(jnp.int32)) for ids in pair)


def _segment_pair(x: Any, batch: Shape, queries: int, keys: int, is_flat: bool) -> tuple[Array, Array]:
    if isinstance(x, tuple | list):
        # A nested list could be either a pair or a batch of two.
        if len(x) != 2 or not all(hasattr(ids, "shape") for ids in x):
            raise TypeError(
                f"segment_ids must be an array or a pair of arrays, but got a {type(x).__name__} of "
                f"{len(x)} items: {', '.join(sorted({type(item).__name__ for item in x}))}; convert a "
                "list of ids with jnp.asarray"
            )
        rows = ((1, queries), "[tokens]") if is_flat else ((*batch, queries), "[..., T]")
        return (
            _segment_ids("segment_ids[0]", x[0], *rows),
            _segment_ids("segment_ids[1]", x[1], (*batch, keys), "[..., S]"),
        )
    if is_flat or queries != keys:
        raise ValueError(
            f"segment_ids must be a pair, for {queries} queries and for {keys} keys, but got one array; give "
            "(query_ids, key_ids)"
        )
    ids = _segment_ids("segment_ids", x, (*batch, queries), "[..., T]")
    return ids, ids


def origins(batch: Shape, heads: int) -> Array:
    """A shard does not know where it lies, so the indices are an operand."""
    examples = jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(*batch, 1)
    columns = examples, jnp.arange(heads, dtype=jnp.int32), jnp.int32(0)
    return jnp.stack([jnp.broadcast_to(x, (*batch, heads)) for x in columns], -1)


def dropout_seeds(rng: Any, batch: Shape, heads: int, shared: bool) -> Array:
    if rng is None:
        raise ValueError(
            "dropout_rng must be a JAX key when dropout_rate is above 0, but got None; give a new key in "
            "each step, or dropout_rate=0 outside training"
        )
    is_array = isinstance(rng, jax.Array | np.ndarray)
    complaint = "dropout_rng must be one key, as from jax.random.key or jax.random.PRNGKey, but got " + (
        f"{rng.dtype}{list(rng.shape)}" if is_array else type(rng).__name__
    )
    complaint += "; make one with jax.random.key(seed), or take one of several by its index"
    if not is_array:
        raise TypeError(complaint)
    try:
        key = rng if jnp.issubdtype(rng.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(rng)
    except TypeError as error:
        raise TypeError(complaint) from error
    if key.ndim:
        raise TypeError(complaint)
    return dropout.seeds(key, (1,) * len(batch), 1) if shared else dropout.seeds(key, batch, heads)
