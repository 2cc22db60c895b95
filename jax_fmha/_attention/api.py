"""The public attention functions."""

import dataclasses
import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_fmha._attention import array_options, checks, passes
from jax_fmha._attention.autodiff.primitives import attend
from jax_fmha._attention.cuda import calls
from jax_fmha._attention.layout import QKV, Layout
from jax_fmha._attention.mods.program import TABLES
from jax_fmha._attention.mods.trace import Mods, traced
from jax_fmha._attention.operands import BIASES, SCALES, Shaped, key_count
from jax_fmha._attention.options import Options
from jax_fmha._attention.parallel import explicit
from jax_fmha._core.backends import (
    Implementation,
    check_implementation,
    current_precision,
    implementation_for,
)
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.eager import one_program
from jax_fmha._core.option_names import suggestion
from jax_fmha._core.sharding import Named, varying_alike


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | tuple[ArrayLike, ...] | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    return_residual: bool = False,
    return_max_score: bool = False,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = False,
    score_mod: Callable[..., Array] | None = None,
    mask_mod: Callable[..., Array] | None = None,
    layout: Literal["BTNH", "BNTH"] = "BTNH",
    precision: jax.lax.PrecisionLike | Literal["8bit"] = None,
    reproducible: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """Computes `softmax(scale * query @ key.T) @ value` for each head, in memory linear in the lengths.

    It takes the arguments of `jax.nn.dot_product_attention`, and more. It runs as fused kernels on an NVIDIA
    GPU and as plain JAX elsewhere, and `explain` says which.

    `T` and `S` are the lengths of the query and the key, `N` and `K` their numbers of heads, and `H` and `Hv`
    the head dims of the key and the value. `...` is any number of batch dims. Query row `i` has the position
    `p = i + query_offset`, and `j` is a key's position.

    Any options combine, in this order: scale, softcap, ALiBi and bias, `score_mod`, masks, softmax, dropout.

    Args:
        query: `[..., T, N, H]`, in float16, bfloat16, float32 or float64. float64 has no kernels: it runs as
            plain JAX on every platform, and what is otherwise float32 is then float64.
        key: `[..., S, K, H]`. Query head `n` uses key head `n // (N / K)`, as in grouped-query attention. It
            has the query's dtype or, for a 16-bit query, float8_e4m3fn or int8, which get no gradient.
        value: `[..., S, K, Hv]`, with the same choice of dtypes as the key.
        bias: floats that broadcast to `[..., N, T, S]`, added to the scores. It is never expanded in memory.
            A tuple of up to four such arrays adds them all, and each has its own gradient.
        mask: bools that broadcast to `[..., N, T, S]`; True keeps a key. Give a padding mask of `[B, S]` as
            `mask[:, None, None, :]`, since two dims are read as `[T, S]`.
        scale: multiplies the scores; `H ** -0.5` by default. Zero and negative values work. It may be traced,
            and then has a gradient.
        is_causal: the query at position `p` sees keys `j <= p`.
        query_seq_lengths: ints `[...]`, clamped to `T`: each example's number of queries. Later rows give
            zeros.
        key_value_seq_lengths: ints `[...]`, clamped to `S`: each example's number of keys. What lies past
            either length, NaN included, reaches no result or gradient.
        local_window_size: `(left, right)`, or one int for both: keeps the keys with
            `p - left <= j <= p + right`. A large number, such as `2**30`, leaves a side open. Either side may
            be traced.
        return_residual: also return each row's log-sum-exp (LSE): `[..., T, N]`, float32, differentiable.
        return_max_score: also return each head's largest visible score, as the softmax gets it, without
            sinks: `[..., N]`, float32, `-inf` if there is none. It has no gradient.
        query_offset: the first query's position: an int or ints `[...]`, 0 by default. `S - T` aligns the
            last query with the last key, as after a KV cache.
        segment_ids: for packed sequences: ints `[..., T]`, or a pair of arrays for the queries and the keys.
            Equal ids see each other, and a negative id is padding.
        softcap: replaces each score with `softcap * tanh(score / softcap)`.
        alibi_slopes: `[N]`: adds `-slope * abs(p - j)` to each score.
        sinks: `[N]`: one more logit in each row's softmax, whose value is zero. It has a gradient.
        key_scale: a scalar or `[K]`, which may be traced: a stored key stands for itself times its scale. The
            product is never rounded to 16 bits.
        value_scale: likewise, for the values.
        dropout_rate: the share of weights to drop, from 0 to 1. The rest are divided by `1 - dropout_rate`.
        dropout_rng: a JAX key, needed if `dropout_rate` is above 0. It gives the same pattern on every back
            end.
        broadcast_dropout: share one pattern over the batch and the heads.
        score_mod: `(score, b, h, p, j) -> score`, a JAX function of scalars, compiled into the kernels. `b`
            is the index in the flattened batch, and `h` the query head. It may index arrays that it closes
            over, which get gradients.
        mask_mod: `(b, h, p, j) -> bool`, likewise; True keeps a key.
        layout: with `"BNTH"`, the query, key, value and output have their heads before their length, and the
            residual is `[..., N, T]`. Nothing is copied. The other arrays keep their shapes.
        precision: for float32 inputs, as `jnp.dot` reads it: on a GPU, TF32 unless it is `"highest"`. With
            `"8bit"`, 16-bit queries and keys are multiplied in int8 where that is faster, which moves the
            output by about 1%. A call that is differentiated stays in 16 bits.
        reproducible: make gradients equal bit for bit from run to run, as the output always is. Outside a
            derivative, an example's results then also do not depend on the rest of the batch. With the
            kernels they do depend on `T`, but not on the number of rows in a flat batch.
        implementation: `None` takes the kernels on CUDA and plain JAX elsewhere; `"cuda"` or `"xla"` forces
            one. On CUDA, a call that the kernels do not take raises rather than falls back. `"cuda:NAME"`
            also forces a family (`sm90`, `warp`) or one of the warp family's atoms (`ampere`, `tf32`,
            `turing`, `volta`, `fma`).

    Returns:
        The output, `[..., T, N, Hv]` in the query's dtype, or a tuple of it and those of the residual and the
            max score that are asked for. A row that sees no key gives zeros, zero gradients and a residual of
            `-inf`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a bad shape or value, or a size beyond the kernels' limits.

    Example:
        ```python
        query = key = value = jnp.ones((2, 1024, 8, 64), jnp.bfloat16)
        output = jax_fmha.attention(query, key, value, is_causal=True)
        ```
    """
    return _attend(SimpleNamespace(**locals()))


def qkv_attention(qkv: ArrayLike, *, key_heads: int | None = None, **options: Any) -> Any:
    """Self-attention on the result of a fused QKV projection.

    The kernels read the three parts in place, and write their gradient as one array.

    Args:
        qkv: `[..., T, N + 2K, H]`, or `[..., N + 2K, T, H]` with `layout="BNTH"`: the query's heads, then the
            key's, then the value's.
        key_heads: `K`; a third of the heads by default.
        **options: those of `attention`, except `key_scale` and `value_scale`.

    Returns:
        What `attention` would return for the three parts.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a bad shape or value.
    """
    if parts := [name for name in QKV if name in options]:
        raise TypeError(f"qkv_attention takes {parts[0]} from qkv; for separate arrays, use attention")
    given = with_defaults(None, None, None, **options)
    checks.no_cache("qkv_attention", key_scale=given.key_scale, value_scale=given.value_scale)
    layout = checks.layout(given.layout)
    qkv = checks.operand("qkv", qkv, layout.heads_first)
    count = checks.key_heads(key_heads, layout.swapped_axes("qkv", qkv.shape)[-2])
    return attend_to({"qkv": qkv}, dataclasses.replace(layout, qkv_key_heads=count), given)


def ring_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, *, axis_name: Hashable, **options: Any
) -> Any:
    """`attention` over a sequence that is sharded, in order, over an axis of `jax.shard_map`.

    Keys and values go round the devices while these compute, so each needs memory for its own rows only.

    Args:
        query: this device's rows, `[..., T, N, H]`.
        key: this device's rows, `[..., S, K, H]`, in the query's dtype.
        value: this device's rows, `[..., S, K, Hv]`, in the query's dtype.
        axis_name: the mesh axis, or a tuple of them in the mesh's order.
        **options: those of `attention`, except `bias`, `mask`, dropout, `key_scale` and `value_scale`.
            Lengths, the window and the offset count in the whole sequence, and `segment_ids` are this
            device's own.

    Returns:
        This device's rows of what `attention` would return for the whole sequence. The max score is the whole
            sequence's, on every device.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a bad shape or value, or outside a `jax.shard_map` over `axis_name`.
    """
    given = with_defaults(query, key, value, **options)
    checks.no_cache(
        "ring_attention", key=key, value=value, key_scale=given.key_scale, value_scale=given.value_scale
    )
    checks.ring(
        axis_name,
        bias=given.bias is not None,
        mask=given.mask is not None,
        dropout_rate=checks.dropout_rate(given.dropout_rate) > 0,
    )
    return _attend(given, axis_name)


def with_defaults(*args: Any, **kwargs: Any) -> SimpleNamespace:
    signature = inspect.signature(attention)
    if unknown := kwargs.keys() - signature.parameters.keys():
        raise TypeError(
            f"the options are those of `attention`, but got an unexpected keyword argument {min(unknown)!r}; "
            f"{suggestion(min(unknown), signature.parameters.keys() - set(QKV))}"
        )
    arguments = signature.bind(*args, **kwargs)
    arguments.apply_defaults()
    return SimpleNamespace(**arguments.arguments)


def _optional_arrays(given: SimpleNamespace, shapes: Shaped, keys: int, drops: bool, in_ring: bool) -> Named:
    query, key_heads, is_flat = shapes["query"], shapes["key"].shape[-2], "query_starts" in shapes
    batch, (queries, heads), wide = query.shape[:-3], query.shape[-3:-1], sum_dtype(query.dtype)
    query_segments, key_segments = array_options.segments(
        given.segment_ids, batch, queries, keys, in_ring, is_flat
    )
    shared = checks.flag("broadcast_dropout", given.broadcast_dropout)
    arrays = {
        **array_options.biases(given.bias),
        "mask": array_options.as_given("mask", given.mask, "bools"),
        "query_lengths": array_options.per_example("query_seq_lengths", given.query_seq_lengths, batch),
        "key_lengths": array_options.per_example("key_value_seq_lengths", given.key_value_seq_lengths, batch),
        "query_offset": array_options.query_offset(given.query_offset, batch),
        "query_segments": query_segments,
        "key_segments": key_segments,
        "slopes": array_options.per_head("alibi_slopes", given.alibi_slopes, batch, heads, wide),
        "sinks": array_options.per_head("sinks", given.sinks, batch, heads, wide),
        **{
            name: array_options.cache_scale(name, getattr(given, name), query, key_heads)
            for name in SCALES.values()
        },
        "seeds": array_options.dropout_seeds(given.dropout_rng, batch, heads, shared) if drops else None,
    }
    return {name: x for name, x in arrays.items() if x is not None}


def _attend(given: SimpleNamespace, ring_axis: Hashable | None = None) -> Any:
    """`given` has the arguments of `attention`."""
    layout = checks.layout(given.layout)
    operands = {
        name: checks.operand(name, getattr(given, name), layout.heads_first, name != "query") for name in QKV
    }
    checks.operands_agree(*layout.unpacked_shapes(operands).values())
    return attend_to(operands, layout, given, ring_axis)


def attend_to(
    operands: Named,
    layout: Layout,
    given: SimpleNamespace,
    ring_axis: Hashable | None = None,
    page_size: int = 0,
    value_dim: int = 0,
) -> Any:
    """`operands` are checked, and take the place of those in `given`."""
    check_implementation(given.implementation)
    shapes, window = layout.unpacked_shapes(operands), checks.window_sides(given.local_window_size)
    if "query_starts" in shapes:  # The options are checked as if each example had all the rows.
        shapes["query"] = shapes["query"].update(shape=shapes["query_starts"].shape + shapes["query"].shape)
    query, rate, scale = shapes["query"], checks.dropout_rate(given.dropout_rate), given.scale
    keys = key_count(shapes, page_size)
    extras = _optional_arrays(given, shapes, keys, rate > 0, ring_axis is not None)
    if (sides := array_options.traced_window(window, query.shape[:-3])) is not None:
        extras["window"] = sides
    mods = Mods()
    if given.score_mod is not None or given.mask_mod is not None:
        mods, tables = traced(given.score_mod, given.mask_mod, sum_dtype(query.dtype))
        extras = {**tables, **extras, "origins": array_options.origins(query.shape[:-3], query.shape[-2])}
    device = None if ring_axis is None else jax.lax.axis_index(ring_axis)
    if device is not None and "query_lengths" in extras:
        extras["query_lengths"] = extras["query_lengths"].clip(0) - device * query.shape[-3]
    if isinstance(scale, jax.core.Tracer):
        scale = checks.traced_scale(scale, sum_dtype(query.dtype))
        extras["scale"], scale = jax.lax.expand_dims(scale, range(query.ndim - 3)), 1.0
    options = Options(
        scale=query.shape[-1] ** -0.5 if scale is None else checks.finite_number("scale", scale),
        causal=checks.flag("is_causal", given.is_causal),
        window=checks.static_window(window),
        softcap=checks.cap("softcap", given.softcap),
        dropout_rate=rate,
        eight_bit=given.precision == "8bit",
        precision=current_precision(None if given.precision == "8bit" else given.precision),
        reproducible=checks.flag("reproducible", given.reproducible),
        implementation=implementation_for("the operands", query.dtype, given.implementation),
        ring_axis=ring_axis,
        mods=mods,
        layout=layout,
        page_size=page_size,
        value_dim=value_dim,
    )
    asked = {
        "lse": checks.flag("return_residual", given.return_residual),
        "max_score": checks.flag("return_max_score", given.return_max_score),
    }
    returned = "output", *(name for name in asked if asked[name])
    # Kept for the backward pass, an LSE of -inf would be a program's result, which debug_infs refuses.
    return _run(OrderedDict(operands | extras), device, options, returned, recomputes=jax.debug_infs.value)


def _with_batch_dims(operands: Named, options: Options) -> Named:
    """The arrays that may be large get the primitive's ranks only here, where a reshape is no copy."""
    shapes, page_size = options.layout.unpacked_shapes(operands), options.page_size
    *batch, queries, heads, _ = shapes["query"].shape
    cells = *batch, heads, queries, key_count(shapes, page_size)

    def reshaped(name: str, x: Array) -> Any:
        if name in BIASES:
            label = f"bias[{BIASES.index(name)}]" if BIASES[1] in operands else "bias"
            return array_options.bias(label, x, cells, sum_dtype(shapes["query"].dtype))
        if name == "mask":
            return array_options.mask(x, cells)
        if name in ("key", "value") and page_size:
            return jax.lax.expand_dims(jax.lax.collapse(x, 0, 2), range(len(batch)))
        return x.reshape(*(1,) * len(batch), x.size) if name in TABLES else x

    arrays = {name: reshaped(name, x) for name, x in operands.items()}
    if "query_starts" in arrays:
        shared = arrays.keys() & {*QKV, *BIASES, "mask", *TABLES}
        arrays |= {name: jax.lax.expand_dims(arrays[name], [0]) for name in sorted(shared)}
    return arrays


def _max_over_rows(scores: Array, options: Options) -> Array:
    top = jax.lax.stop_gradient(scores).max(-2, initial=-jnp.inf)
    return top if options.ring_axis is None else jax.lax.pmax(top, options.ring_axis)


@one_program("options", "returned", "recomputes")
def _run(
    operands: OrderedDict[str, Array],
    device: Array | None,
    options: Options,
    returned: tuple[str, ...],
    recomputes: bool,
) -> Any:
    """The operands keep their order, because the first that is sharded decides for the others."""

    def run() -> Any:
        arrays = _with_batch_dims(operands, options)
        arrays = {name: varying_alike(x, (arrays, device)) for name, x in arrays.items()}
        if options.needs_cuda and not passes.is_empty(arrays):
            calls.check_supported(arrays, options)  # Refuses now what lowering would refuse later.
        found = attend(*explicit.with_sharded_qkv_split(arrays, options), "max_score" in returned)
        if "lse" in returned and options.layout.heads_first:
            found["lse"] = found["lse"].mT
        if "max_score" in returned:
            found["max_score"] = _max_over_rows(found["max_score"], options)
        if "query_starts" in arrays:
            found = {name: x.squeeze(0) for name, x in found.items()}
        return tuple(found[name] for name in returned) if returned[1:] else found["output"]

    return (jax.jit(jax.checkpoint(run, prevent_cse=False)) if recomputes else run)()
