"""The call to the dense product's kernels; cpp/gemm/host/dense_call.cc receives it."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any

from jax import Array

from jax_fmha import _extension
from jax_fmha._core import custom_call, runtime
from jax_fmha._core.auto_axes import AutoAxes, by_shards, common_shards
from jax_fmha._core.backends import is_concrete
from jax_fmha._core.custom_call import Splits
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Named
from jax_fmha._core.slice_fusion import likely_bytes
from jax_fmha._gemm import portable
from jax_fmha._gemm.operands import DEPTH, NAMES, Options


def _attributes(options: Options) -> dict[str, Any]:
    return {
        name: getattr(options, name) for name in ("transpose_a", "transpose_b", "full_precision", "forced")
    }


def check_supported(arrays: Mapping[str, Any], options: Options) -> None:
    if is_concrete(arrays):
        dtypes = (_extension.DType[x.name] for x in (arrays["a"].dtype, options.out_dtype))
        batch = options.result_type(arrays).shape[:-2]
        _extension.DenseProblem(
            *dtypes, math.prod(batch), *options.sizes(arrays), **_attributes(options)
        ).check_supported()
        custom_call.check_batch_runs(arrays.values(), batch)


def _costly_labels(arrays: Named, options: Options) -> list[Hashable]:
    """Those that a, b or the result lacks, so that a needless split would copy it; the largest first."""
    sized: dict[str, Any] = {"a": arrays["a"], "b": arrays["b"], "result": options.result_type(arrays)}
    labels = options.labels(arrays)
    having = {
        name: [label for label, size in zip(labels[name], x.shape, strict=True) if size != 1]
        for name, x in sized.items()
    }
    every = dict.fromkeys((*having["result"], *having["a"]))
    largest_first = sorted(sized, key=lambda name: -likely_bytes(sized[name]))
    return list(
        dict.fromkeys(label for name in largest_first for label in every if label not in having[name])
    )


def _splits(arrays: Named, options: Options) -> Splits:
    """As finely as XLA might shard; the costly labels, as it does."""
    axes, costly = options.auto_axes, _costly_labels(arrays, options)
    sizes = zip(options.labels(arrays)["result"], options.result_type(arrays).shape, strict=True)
    return {
        label: common_shards(axes.shards(label) if label in costly else axes.devices, size)
        for label, size in (*sizes, (DEPTH, options.sizes(arrays)[2]))
    }


def _call(arrays: Named, options: Options, splits: Splits) -> Array:
    labels = options.labels(arrays)
    operands = [(arrays.get(name), labels[name]) for name in NAMES]
    results = [(options.result_type(arrays), labels["result"])]
    return custom_call.call(runtime.DENSE_PRODUCT, operands, results, 0, splits, _attributes(options))[0]


def product(arrays: Named, options: Options) -> Array:
    check_supported(arrays, options)

    def plan(axes: AutoAxes) -> Splits:
        return _splits(arrays, options.told(axes))

    def run(axes: AutoAxes) -> Array:
        if (splits := plan(axes))[DEPTH] == 1:
            return _call(arrays, options, splits)
        # The shards' sums are added before anything is rounded, and c only once.
        unrounded = dataclasses.replace(options, out_dtype=sum_dtype(arrays["a"].dtype))
        factors = {name: arrays[name] for name in ("a", "b")}
        sums = _call(factors, unrounded, _splits(factors, unrounded.told(axes)))
        return portable.finished(sums, arrays, options)

    labels = options.labels(arrays)
    labelled = [(x, labels[name]) for name, x in arrays.items()]
    return by_shards(options.auto_axes, _costly_labels(arrays, options), labelled, plan, run)
