"""Attention's custom calls; cpp/attention/host receives them."""

import dataclasses
import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._attention.cuda import stored, used_rows
from jax_fmha._attention.cuda.sharding import for_each_sharding, splits_of, with_key_heads
from jax_fmha._attention.layout import in_parts, with_parts_joined
from jax_fmha._attention.mods.program import TABLES
from jax_fmha._attention.operands import (
    BIAS_GRADIENTS,
    BIASES,
    BOUNDS,
    BROADCAST,
    HEADS,
    Names,
    batch_of,
    batch_rank,
    for_each_example,
    key_count,
    labels_of,
    primal,
    result_types,
)
from jax_fmha._attention.options import Options
from jax_fmha._core import runtime
from jax_fmha._core.custom_call import CustomCall, Labelled, attributes_from
from jax_fmha._core.sharding import Named

_TABLE_GRADIENT_VALUES, _MOST_TABLE_COPIES = 2**17, 128


def _operands(arrays: Named, options: Options) -> dict[str, Labelled]:
    batch, (queries, heads), labels = batch_of(arrays), arrays["query"].shape[-3:-1], labels_of(arrays, ())
    expanded = {
        name: x if name in (*BROADCAST, "qkv", "d_qkv") else for_each_example(x, batch)
        for name, x in arrays.items()
    }
    found = stored.operands(expanded, options.layout)
    if "seeds" in arrays:
        found["seeds"] = jnp.broadcast_to(arrays["seeds"], (*batch, heads, 2)), labels["seeds"]
    if arrays.keys() & BOUNDS:
        defaults = zip(BOUNDS, (queries, key_count(arrays, options.page_size), 0), strict=True)
        bounds = [
            jnp.broadcast_to(jnp.asarray(arrays.get(name, x), jnp.int32), batch) for name, x in defaults
        ]
        found["bounds"] = jnp.stack(bounds, -1), (*range(len(batch)), None)
    return found


def _call(
    target: str, arrays: Named, results: Sequence[Labelled], options: Options, gradients: Collection[str] = ()
) -> CustomCall:
    attributes = attributes_from(
        target,
        options,
        score_mod=options.mods.code("score"),
        score_slope=options.mods.code("slope") if gradients else "",
        table_gradients=options.mods.gradient_code([primal(name) for name in gradients]),
        mask_mod=options.mods.code("mask"),
    )
    return CustomCall(
        target, _operands(arrays, options), results, attributes | stored.attributes(arrays, options.layout)
    )


def _forward_call(arrays: Named, names: Names, wanted: Names, options: Options) -> CustomCall:
    types = result_types(arrays, wanted, options)
    results = [stored.result(name, types, arrays, options.layout) for name in names]
    call = _call(runtime.ATTENTION_FORWARD, arrays, results, options)
    announced: dict[str, int] = {"has_max_score": True} if "max_score" in names else {}
    announced |= {"value_dim": options.value_dim} if options.value_dim else {}
    announced |= {"eight_bit": True} if options.eight_bit else {}
    return dataclasses.replace(call, attributes={**call.attributes, **announced})


def check_supported(arrays: Named, options: Options) -> None:
    """Raises ValueError if no GPU's kernels would take the call. The arrays are as stored."""

    def check(arrays: Named) -> None:
        _forward_call(options.layout.unpacked(arrays), ("output",), ("output",), options).dry_run()

    jax.eval_shape(check, {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()})


@for_each_sharding
def forward(arrays: Named, wanted: Names, options: Options) -> Named:
    splits = splits_of(arrays, options)
    names = "output", "lse", "lse_lo", *(x for x in ("unscaled_output", "max_score") if x in wanted)
    arrays = with_key_heads(arrays, splits[HEADS])
    # A cache is never copied. Values that are some of the keys' columns are contiguous only in one row.
    in_place = ("key", "value") if math.prod(arrays["key"].shape[:-1]) != 1 else ()
    call = _forward_call(arrays, names, wanted, options)
    if options.eight_bit:
        usual = _forward_call(arrays, names, wanted, dataclasses.replace(options, eight_bit=False))
        if call.scratch_bytes(splits) != usual.scratch_bytes(splits):  # Otherwise no GPU will round.
            call = _forward_call(arrays | used_rows.counts(arrays, options), names, wanted, options)
    pieces = -(-math.prod(splits.values()) // options.auto_axes.devices)
    results = call.run(splits, call.scratch_bytes(splits, pieces), in_place)
    return {name: stored.restored(name, x, options.layout) for name, x in zip(names, results, strict=True)}


@for_each_sharding
def tangent(arrays: Named, options: Options) -> Named:
    """Some tangent must move the scores. The kernel recomputes the output and the LSE."""
    splits, names = splits_of(arrays, options), ("d_output", "d_lse")
    arrays = with_key_heads(arrays, splits[HEADS])
    types = result_types(arrays, names, options)
    results = [stored.result(name, types, arrays, options.layout) for name in names]
    found = _call(runtime.ATTENTION_TANGENT, arrays, results, options, ["d_query"]).run(splits)
    return {name: stored.restored(name, x, options.layout) for name, x in zip(names, found, strict=True)}


@for_each_sharding
def shift_pass(arrays: Named, wanted: Names, options: Options) -> Named:
    """`wanted` is the first of the sums in cpp/attention/softmax/row_sums.h, or all three."""
    splits = splits_of(arrays, options)
    arrays = with_key_heads(arrays, splits[HEADS])
    rows, labels = result_types(arrays, ["shift"], options)["shift"], labels_of(arrays, ["shift"])["shift"]
    result = jax.ShapeDtypeStruct((*rows.shape, len(wanted)), rows.dtype), (*labels, None)
    (sums,) = _call(runtime.ATTENTION_SHIFT_GRADIENT, arrays, [result], options, wanted[1:]).run(splits)
    return {name: sums[..., i] for i, name in enumerate(wanted)}


def _table_copies(size: int) -> int:
    """Blocks add to different copies of a table's gradient, to spread the atomics. It is a power of two."""
    if jax.export.is_symbolic_dim(size):
        return 1
    return min(2 ** (_TABLE_GRADIENT_VALUES // size).bit_length(), _MOST_TABLE_COPIES)


def _head_axis(arrays: Named, options: Options) -> int:
    """As stored."""
    return batch_rank(arrays) + (not options.layout.heads_first)


def _backward_results(arrays: Named, wanted: Names, dkv_splits: int, options: Options) -> dict[str, Labelled]:
    """dK and dV go into `d_qkv` if there is one, unless they come in splits."""
    main, summed = (
        ("d_qkv" if "qkv" in arrays else "d_query", "d_key", "d_value"),
        [f"d_{name}" for name in (*BIASES, *TABLES) if name in arrays or name == "bias"],
    )
    types = result_types(arrays, (*main, *wanted), options)

    def in_copies(name: str, axis: int, copies: int, dtype: jax.typing.DTypeLike) -> Labelled:
        one, labels = stored.result(name, types, arrays, options.layout)
        shape = *one.shape[:axis], copies, *one.shape[axis:]
        return jax.ShapeDtypeStruct(shape, dtype), (*labels[:axis], None, *labels[axis:])

    results: dict[str, Labelled] = dict.fromkeys((*main, *summed), (None, ()))
    results[main[0]] = stored.result(main[0], types, arrays, options.layout)
    for name in main[1:] if "qkv" not in arrays or dkv_splits > 1 else ():
        dtype = types[name].dtype if dkv_splits == 1 else jnp.float32
        results[name] = in_copies(name, _head_axis(arrays, options) + 1, dkv_splits, dtype)
    for name in set(summed) & set(wanted):
        if name in BIAS_GRADIENTS:
            results[name] = (
                jax.ShapeDtypeStruct(types[name].shape, jnp.float32),
                labels_of(arrays, ())[primal(name)],
            )
        else:
            results[name] = in_copies(name, -1, _table_copies(types[name].shape[-1]), jnp.float32)
    return results


def _reduce_dkv_splits(x: Array, axis: int, key: Array) -> Array:
    """`x` has its heads on `axis`, and its splits on the next. The repeats of a key head are summed too."""
    count = x.shape[axis] // key.shape[-2] * x.shape[axis + 1]
    terms = x.reshape(*x.shape[:axis], key.shape[-2], count, *x.shape[axis + 2 :])
    return terms.squeeze(axis + 1) if count == 1 else terms.sum(axis + 1, jnp.float32).astype(key.dtype)


@for_each_sharding
def backward(arrays: Named, wanted: Names, options: Options) -> Named:
    splits, key, axis = splits_of(arrays, options), arrays["key"], _head_axis(arrays, options)
    arrays = with_key_heads(arrays, splits[HEADS])
    asked = wanted if "qkv" in arrays else in_parts(wanted)
    results = _backward_results(arrays, asked, 1, options)
    call = _call(runtime.ATTENTION_BACKWARD, arrays, list(results.values()), options, asked)
    dkv_splits = call.dry_run(options.auto_axes.devices).result_splits
    results = _backward_results(arrays, asked, dkv_splits, options)
    found = dict(
        zip(results, dataclasses.replace(call, results=list(results.values())).run(splits), strict=True)
    )
    apart = {
        name: _reduce_dkv_splits(found[name], axis, key)
        for name in ("d_key", "d_value")
        if results[name][0] is not None
    }
    if "qkv" in arrays and apart:
        both = jnp.concatenate(list(apart.values()), axis)
        found["d_qkv"] = lax.dynamic_update_slice_in_dim(
            found["d_qkv"], both, arrays["query"].shape[-2], axis
        )
    found |= apart | {name: found[name].sum(-2) for name in asked if primal(name) in TABLES}
    return with_parts_joined(
        {name: stored.restored(name, found[name], options.layout) for name in asked}, wanted
    )
