"""Says which kernels a quantized matmul would run, and why."""

import dataclasses
import functools
from typing import Any

import jax

from jax_fmha import _extension
from jax_fmha._core.backends import is_concrete
from jax_fmha._core.custom_call import plans_of
from jax_fmha._core.explanation import Explanation, describe, device_for, kernels_of, traced_call
from jax_fmha._quantized.matmul.api import quantized_matmul, quantized_ragged_dot
from jax_fmha._quantized.matmul.operands import Operands, Options
from jax_fmha._quantized.matmul.primitive import lower, quantized_matmul_p
from jax_fmha._quantized.weight import QuantizedWeight, checked_weight


def _plans(operands: Operands, options: Options, gpu: _extension.Device) -> list[_extension.DryRun]:
    """Traces it as lowering would, and has the handler plan its custom call, if it has one."""
    present, on_hopper = tuple(x is not None for x in operands), gpu.compute_capability == 90
    options = dataclasses.replace(options, present=present, on_hopper=on_hopper)
    program = jax.make_jaxpr(functools.partial(lower, True, options=options))(*operands.present().values())
    return plans_of(program, gpu)


def _why_plain_jax(operands: Operands, options: Options) -> str:
    if operands.x.dtype.itemsize > 2:
        return f"no kernel takes {operands.x.dtype}"
    if options.implementation == "xla":
        return 'implementation="xla" forces plain JAX'
    if 0 in (*operands.x.shape, options.n):
        return "an array is empty"
    return "with so many rows, it is faster to decode the weight once, for XLA's matmul"


def explain_matmul(x: Any, w: QuantizedWeight, *args: Any, device: Any = None, **kwargs: Any) -> Explanation:
    """`quantized_ragged_dot` if `w` is a stack, and else `quantized_matmul`."""
    gpu = describe(device_for(x) if device is None else device)
    function = quantized_ragged_dot if len(checked_weight("w", w).shape) > 2 else quantized_matmul
    call = traced_call(quantized_matmul_p, function, x, w, *args, **kwargs)
    options: Options = call.params["options"]
    variables: list[Any] = list(call.invars)
    operands = options.named([jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in variables])
    unrounded = "; x is not rounded to 8 bits" * options.eight_bit
    if not options.uses_kernels(gpu is not None) or gpu is None:
        reason = "the device is not an NVIDIA GPU" if gpu is None else _why_plain_jax(operands, options)
        return Explanation("xla", None, reason + unrounded)
    if not is_concrete(operands):
        raise TypeError(
            "the choice of kernels depends on the sizes, but got symbolic ones; give explain numbers"
        )

    for_d_x = operands._replace(x=options.result_type(operands), bias=None)
    backward = kernels_of(_plans(for_d_x, dataclasses.replace(options.unrounded, transposed=True), gpu))
    if not (forward := _plans(operands, options, gpu)):
        return Explanation("xla", None, _why_plain_jax(operands, options) + unrounded, (), backward)
    choice = forward[0].choice
    return Explanation(choice.family, choice.instruction, choice.reason, kernels_of(forward), backward)
