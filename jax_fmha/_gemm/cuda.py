"""`gemm` on CUDA; cpp/gemm/host/dense.cc handles the call."""

from collections.abc import Hashable, Mapping
from typing import Any

from jax import Array

from jax_fmha._core import runtime
from jax_fmha._core.auto_axes import AutoAxes, by_shards
from jax_fmha._core.custom_call import CustomCall, Splits, attributes_from
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Named
from jax_fmha._core.slice_fusion import likely_bytes
from jax_fmha._gemm import portable
from jax_fmha._gemm.operands import K, Options, without_epilogue


def custom_call(arrays: Mapping[str, Any], options: Options) -> CustomCall:
    labels = options.labels(arrays)
    return CustomCall(
        runtime.DENSE_GEMM,
        {name: (x, labels[name]) for name, x in arrays.items()},
        [(options.result_type(arrays), labels["result"])],
        attributes_from(runtime.DENSE_GEMM, options),
    )


def _costly_labels(arrays: Named, options: Options) -> list[Hashable]:
    """Labels that a, b or the result lacks, so a needless split would copy it; the largest array's first."""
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
    sizes = zip(options.labels(arrays)["result"], options.result_type(arrays).shape, strict=True)
    return options.auto_axes.splits((*sizes, (K, options.sizes(arrays)[2])), _costly_labels(arrays, options))


def matmul(arrays: Named, options: Options) -> Array:
    custom_call(arrays, options).dry_run()

    def plan(axes: AutoAxes) -> Splits:
        return _splits(arrays, options.with_axes(axes))

    def run(axes: AutoAxes) -> Array:
        if (splits := plan(axes))[K] == 1:
            return custom_call(arrays, options).run(splits, 0)[0]
        factors, unrounded = without_epilogue(arrays, options, sum_dtype(arrays["a"].dtype))
        acc = custom_call(factors, unrounded).run(_splits(factors, unrounded.with_axes(axes)), 0)[0]
        return portable.epilogue(acc, arrays, options)

    labels = options.labels(arrays)
    labelled = [(x, labels[name]) for name, x in arrays.items()]
    return by_shards(options.auto_axes, _costly_labels(arrays, options), labelled, plan, run)
