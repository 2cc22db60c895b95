"""Says which kernels a call to `attention` would run, and why."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_fmha import _extension
from jax_fmha._attention import checks, passes
from jax_fmha._attention.api import attention, qkv_attention
from jax_fmha._attention.autodiff import cancellation, plain_call
from jax_fmha._attention.autodiff.primitives import forward_p
from jax_fmha._attention.layout import QKV
from jax_fmha._attention.operands import Names, Shaped, primal, result_types, summing_like
from jax_fmha._attention.options import Options
from jax_fmha._attention.paged import paged_attention
from jax_fmha._core.backends import is_concrete
from jax_fmha._core.custom_call import plans_of
from jax_fmha._core.explanation import Explanation, describe, device_for, kernels_of, traced_call


def _trace(
    function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[dict[str, jax.ShapeDtypeStruct], Options]:
    """The forward primitive's operands, by name and unpacked, and its options."""
    forward = traced_call(forward_p, function, *args, **kwargs)
    named, options = zip(forward.params["given"], forward.invars, strict=True), forward.params["options"]
    shapes = options.layout.unpacked_shapes({name: x.aval for name, x in named})
    return {name: checks.operand_type(name, x) for name, x in shapes.items()}, options


def _plans(
    compute: passes.Pass, arrays: Shaped, wanted: Names, options: Options, gpu: _extension.Device
) -> list[_extension.DryRun]:
    """Traces a pass as lowering would, and has the handlers plan its custom calls."""
    return plans_of(jax.make_jaxpr(lambda arrays: compute(True, arrays, wanted, options))(arrays), gpu)


def _backward_plans(arrays: Shaped, options: Options, gpu: _extension.Device) -> list[_extension.DryRun]:
    gradients = {
        name: arrays[primal(name)] for name in passes.kernel_gradients(options) if primal(name) in arrays
    }
    saved = result_types(arrays, ("output", "lse", "lse_lo", "d_output"), options)
    return _plans(
        cancellation.backward, {**arrays, **saved}, tuple(gradients), summing_like(options, gradients), gpu
    )


def explain(
    query: Any, key: Any = None, value: Any = None, *args: Any, device: Any = None, **kwargs: Any
) -> Explanation:
    """The public `explain`, for the arguments of `attention`, `qkv_attention` or `paged_attention`."""
    gpu = describe(device_for(query) if device is None else device)
    if key is None and value is None:
        arrays, options = _trace(qkv_attention, checks.operand_type("qkv", query), *args, **kwargs)
    else:
        operands = [
            None if x is None and "page_table" in kwargs else checks.operand_type(name, x)
            for name, x in zip(QKV, (query, key, value), strict=True)
        ]
        arrays, options = _trace(
            paged_attention if "page_table" in kwargs else attention, *operands, *args, **kwargs
        )

    if not options.uses_kernels(gpu is not None) or gpu is None:
        is_wide = arrays["query"].dtype == jnp.float64
        reason = "no kernel takes float64" if is_wide else 'implementation="xla" forces plain JAX'
        return Explanation("xla", None, "the device is not an NVIDIA GPU" if gpu is None else reason)
    if not is_concrete(arrays):
        raise TypeError(
            "the choice of kernels depends on the sizes, but got symbolic ones; give explain numbers"
        )
    if not all(x.size for x in arrays.values()):
        return Explanation("xla", None, "an array is empty, so the results are constants")
    wanted = "output", "lse", *["max_score"] * bool(kwargs.get("return_max_score"))
    (forward,) = _plans(passes.forward, arrays, wanted, options, gpu)
    backward = _backward_plans(arrays, options, gpu) if plain_call.is_plain(arrays, options) else []
    choice = forward.choice
    return Explanation(
        choice.family, choice.instruction, choice.reason, kernels_of([forward]), kernels_of(backward)
    )
