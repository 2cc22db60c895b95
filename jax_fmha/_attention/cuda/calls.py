"""Attention's custom calls; cpp/attention/host receives them."""

import dataclasses
import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha._attention.cuda.sharding import for_each_sharding, splits_of, with_key_heads
from jax_fmha._attention.mods.program import TABLES
from jax_fmha._attention.operands import (
    BOUNDS,
    BROADCAST,
    HEADS,
    Names,
    batch_of,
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
    found = {
        name: (x if name in BROADCAST else for_each_example(x, batch), labels[name])
        for name, x in arrays.items()
    }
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
    return CustomCall(target, _operands(arrays, options), results, attributes)


def _forward_call(arrays: Named, names: Names, wanted: Names, options: Options) -> CustomCall:
    types, labels = result_types(arrays, wanted, options), labels_of(arrays, names)
    return _call(
        runtime.ATTENTION_FORWARD, arrays, [(types.get(name), labels[name]) for name in names], options
    )


def check_supported(arrays: Named, options: Options) -> None:
    """Raises ValueError if no GPU's kernels would take the call."""

    def check(arrays: Named) -> None:
        _forward_call(arrays, ("output",), ("output",), options).dry_run()

    jax.eval_shape(check, {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()})


@for_each_sharding
def forward(arrays: Named, wanted: Names, options: Options) -> Named:
    splits = splits_of(arrays, options)
    names = "output", "lse", "lse_lo", *({"unscaled_output"} & set(wanted))
    arrays = with_key_heads(arrays, splits[HEADS])
    # A cache is never copied. Values that are some of the keys' columns are contiguous only in one row.
    in_place = ("key", "value") if math.prod(arrays["key"].shape[:-1]) != 1 else ()
    results = _forward_call(arrays, names, wanted, options).run(splits, in_place=in_place)
    return dict(zip(names, results, strict=True))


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


def _backward_results(arrays: Named, wanted: Names, dkv_splits: int, options: Options) -> dict[str, Labelled]:
    main, summed = (
        ("d_query", "d_key", "d_value"),
        [f"d_{name}" for name in ("bias", *TABLES) if name in arrays or name == "bias"],
    )
    types, labels = result_types(arrays, (*main, *wanted), options), labels_of(arrays, (*main, *summed))

    def in_copies(name: str, copies: int, dtype: jax.typing.DTypeLike) -> Labelled:
        *rows, columns = types[name].shape
        return jax.ShapeDtypeStruct((*rows, copies, columns), dtype), (*labels[name], None)

    results: dict[str, Labelled] = dict.fromkeys((*main, *summed), (None, ()))
    results["d_query"] = types["d_query"], labels["d_query"]
    for name in main[1:]:
        results[name] = in_copies(name, dkv_splits, types[name].dtype if dkv_splits == 1 else jnp.float32)
    for name in set(summed) & set(wanted):
        if name == "d_bias":
            results[name] = jax.ShapeDtypeStruct(types[name].shape, jnp.float32), labels[name]
        else:
            results[name] = in_copies(name, _table_copies(types[name].shape[-1]), jnp.float32)
    return results


def _reduce_dkv_splits(x: Array, key: Array) -> Array:
    """`x` is [..., head, split, column]. The repeats of a key head are summed too."""
    *rows, heads, splits, columns = x.shape
    terms = x.reshape(*rows, key.shape[-2], heads // key.shape[-2] * splits, columns)
    return terms.squeeze(-2) if terms.shape[-2] == 1 else terms.sum(-2, jnp.float32).astype(key.dtype)


@for_each_sharding
def backward(arrays: Named, wanted: Names, options: Options) -> Named:
    splits, key = splits_of(arrays, options), arrays["key"]
    arrays = with_key_heads(arrays, splits[HEADS])
    results = _backward_results(arrays, wanted, 1, options)
    call = _call(runtime.ATTENTION_BACKWARD, arrays, list(results.values()), options, wanted)
    dkv_splits = call.dry_run(options.auto_axes.devices).result_splits
    call = dataclasses.replace(
        call, results=list(_backward_results(arrays, wanted, dkv_splits, options).values())
    )
    found = dict(zip(results, call.run(splits), strict=True))
    found |= {name: _reduce_dkv_splits(found[name], key) for name in ("d_key", "d_value")}
    return {name: found[name].sum(-2) if primal(name) in TABLES else found[name] for name in wanted}
