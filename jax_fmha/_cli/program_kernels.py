"""Finds the kernels of a program in StableHLO, by handing its custom calls to the handlers' own planning."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.mlir import ir, refine_polymorphic_shapes
from jax.interpreters import mlir

from jax_fmha import _extension
from jax_fmha._core.sharding import Shape

_DTYPES = {
    "f16": _extension.DType.float16,
    "bf16": _extension.DType.bfloat16,
    "f32": _extension.DType.float32,
    "f64": _extension.DType.float64,
    "f8E4M3FN": _extension.DType.float8_e4m3fn,
    "f8E5M2": _extension.DType.float8_e5m2,
    "i8": _extension.DType.int8,
    "i32": _extension.DType.int32,
}


def _parsed(program: bytes) -> Any:
    """A call of an exported program gets its concrete shapes only here, as it does before JAX compiles it."""
    try:
        return ir.Module.parse(refine_polymorphic_shapes(program, enable_shardy=True), mlir.make_ir_context())
    except RuntimeError as error:
        raise ValueError(
            f"expected StableHLO with no symbolic size, as `Lowered.as_text()` gives it, but: {error}"
        ) from None


def _our_calls(operation: Any) -> Iterator[Any]:
    if operation.name == "stablehlo.custom_call" and _target(operation).startswith("jax_fmha_"):
        yield operation
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from _our_calls(inner.operation)


def _target(call: Any) -> str:
    return call.attributes["call_target_name"].value


def _attributes(call: Any) -> dict[str, Any]:
    attributes = {x.name: x.attr.value for x in call.attributes.get("mhlo.backend_config", ())}
    if "split_axes" not in attributes:
        name = _target(call).removesuffix(_extension.ONE_DEVICE_SUFFIX)
        raise ValueError(f"its call of {name} lacks attributes; lower it again with this release")
    return attributes


def _pieces(counts: Shape, devices: int) -> set[Shape]:
    """What may be left of a call's split dims on one device. XLA chooses among these only when it compiles;
    jax_fmha/_core/custom_call.py explains."""
    divisors = ([n for n in range(1, count + 1) if count % n == 0] for count in counts)
    return {
        tuple(count // n for count, n in zip(counts, shards, strict=True))
        for shards in itertools.product(*divisors)
        if devices % math.prod(shards) == 0
    }


def _array_types(values: Sequence[Any], piece: Shape) -> list[_extension.ArrayType]:
    return [
        _extension.ArrayType(
            (*piece, *x.type.shape[len(piece) :]),
            -(-x.type.element_type.width // 8),
            _DTYPES.get(str(x.type.element_type)),
        )
        for x in values
    ]


def kernels_of(program: bytes, device: _extension.Device) -> list[_extension.KernelPlan]:
    """For each call, repeats included. Raises ValueError for what the handlers would refuse on the device."""
    module, kernels = _parsed(program), []
    settings = module.operation.attributes
    devices = settings["mhlo.num_partitions"].value if "mhlo.num_partitions" in settings else 1
    for call in _our_calls(module.operation):
        attributes = _attributes(call)
        splits = len(attributes["split_axes"].partition(" ")[0])
        for piece in sorted(_pieces(call.results[0].type.shape[:splits], devices)):
            operands, results = (_array_types(values, piece) for values in (call.operands, call.results))
            kernels += _extension.dry_run(_target(call), operands, results, attributes, device).kernels
    return kernels
