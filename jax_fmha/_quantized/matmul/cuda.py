"""The quantized matmuls on CUDA; cpp/gemm/host/quantized.cc handles the call. x is `[*batch, M, K]`."""

import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha import _extension
from jax_fmha._core import runtime
from jax_fmha._core.auto_axes import AutoAxes, by_shards, common_shards, most_shards
from jax_fmha._core.backends import is_concrete
from jax_fmha._core.custom_call import CustomCall, attributes_from, plans_of
from jax_fmha._core.sharding import Labels
from jax_fmha._quantized.formats.named import format_of
from jax_fmha._quantized.matmul import groups, portable
from jax_fmha._quantized.matmul.operands import INPUTS, OUTPUTS, M, Operands, Options
from jax_fmha._quantized.weight import ARRAY_FIELDS, MATRIX_FIELDS

# Beyond this M, to decode the weight once for XLA's matmul is faster than to decode it for each tile of M.
MAX_FUSED_M = 1536
ROUNDING_KERNEL = "quantized_matmul_rounding"


def _padded(x: Array, multiple: int) -> Array:
    padding = -x.shape[-1] % multiple
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, padding)]) if padding else x


def _costly_labels(operands: Operands) -> list[Hashable]:
    """Labels that the weight, y or x lacks, so a needless split would copy it."""
    shared = (axis for axis, size in enumerate(operands.batch) if operands.codes.shape[axis] != size)
    return [*shared, len(operands.batch) - 1 if operands.is_ragged else (M, 0), INPUTS, OUTPUTS]


def _splits(operands: Operands, options: Options) -> dict[Hashable, int]:
    """A split of the weight must be whole blocks, and need no padding."""
    axes, layout = options.auto_axes, options.layout
    return axes.splits(enumerate(operands.batch), _costly_labels(operands)) | {
        (M, 0): 1 if operands.is_ragged else common_shards(axes.shards((M, 0)), operands.m),
        OUTPUTS: most_shards(
            axes.shards(OUTPUTS), lambda n: layout.outputs % (16 * n) == 0 and bool(layout.shard(1, n))
        ),
        INPUTS: most_shards(
            axes.shards(INPUTS), lambda n: layout.inputs % (16 * n) == 0 and bool(layout.shard(n, 1))
        ),
    }


def custom_call(operands: Operands, options: Options) -> CustomCall:
    labels, layout = options.labels(operands), options.layout

    def as_matrix(name: str, x: Array) -> tuple[Array, Labels]:
        if name == "x" or name in MATRIX_FIELDS:  # The kernels copy 16 bytes at a time.
            return _padded(x, 8 if name == "x" else 16), labels[name]
        if name in ("table", "input_order", "bias"):
            return x[..., None, :], (*labels[name][:-1], None, labels[name][-1])
        return x[..., None, None], (*labels[name], None, None)

    y = options.result_type(operands)
    results = [(y, labels["y"])]
    if operands.input_order is not None:  # x or y, in the stored order.
        stored = jax.ShapeDtypeStruct((*y.shape[:-1], layout.inputs), y.dtype)
        results.append((stored, (*labels["y"][:-1], None)))
    attributes = attributes_from(
        runtime.QUANTIZED_MATMUL,
        options,
        bits=layout.bits,
        block_size=layout.block_size if layout.blocks > 1 or layout.skew else 0,
        skew=layout.skew,
        float_codes=format_of(options.format, layout.bits).floats is not None,
    )
    if not options.eight_bit:  # So that the call is the one that earlier releases make.
        del attributes["eight_bit"]
    return CustomCall(
        runtime.QUANTIZED_MATMUL,
        {name: as_matrix(name, x) for name, x in operands.present().items()},
        results,
        attributes,
    )


def _is_empty(operands: Operands, options: Options) -> bool:
    return 0 in (*operands.x.shape, *operands.batch, options.n)


def _as_matrices(operands: Operands) -> Operands:
    """The operands' types, with M as one dim and no input order."""
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    shape = *operands.x.shape[: len(operands.batch)], operands.m, operands.x.shape[-1]
    return types._replace(x=jax.ShapeDtypeStruct(shape, operands.x.dtype), input_order=None)


def check_supported(operands: Operands, options: Options) -> None:
    """Raises ValueError if no GPU's kernels would take the call."""

    def check(operands: Operands) -> None:
        custom_call(operands, options).dry_run()

    if not _is_empty(operands, options):
        jax.eval_shape(check, _as_matrices(operands))


def fused(operands: Operands, options: Options) -> Array:
    splits = _splits(operands, options)
    if operands.is_ragged and splits[len(operands.batch) - 1] > 1:
        operands = groups.with_starts(operands)
    adds_bias = splits[options.k_label] == 1  # Or each shard would add it.
    call = custom_call(operands if adds_bias else operands._replace(bias=None), options)
    # Split-K can do with any amount of scratch memory, but each piece needs all of it for a rounded x.
    pieces = math.prod(splits.values())
    scratch_bytes = call.scratch_bytes(splits) if options.eight_bit else call.scratch_bytes({}) // pieces
    y, *_ = call.run(splits, scratch_bytes, in_place=ARRAY_FIELDS)
    return y if adds_bias else portable.with_bias(y, operands)


def _max_fused_m_on_hopper(operands: Operands, options: Options) -> int:
    """Its kernel hides most of the decoding. At 8 bits it hides less for a table, and for the transpose."""
    has_table = operands.table is not None
    if options.layout.bits == 4 or not (has_table or options.transposed):
        return 8192
    return MAX_FUSED_M if has_table and options.transposed else 2560


def _rounds_on_hopper(operands: Operands, options: Options) -> bool:
    if not options.eight_bit or options.on_hopper is False or operands.x.dtype == jnp.float32:
        return False
    program = jax.make_jaxpr(lambda x: custom_call(x, options).run({}))(_as_matrices(operands))
    (plan,) = plans_of(program, _extension.described_devices()["sm_90"])
    return any(kernel.name == ROUNDING_KERNEL for kernel in plan.kernels)


def _takes_kernels(operands: Operands, options: Options) -> bool:
    most = _max_fused_m_on_hopper(operands, options) if options.on_hopper else MAX_FUSED_M
    most *= options.auto_axes.shards((M, 0))
    is_large = not operands.is_ragged and is_concrete(operands.x) and operands.m > most
    if options.needs_cuda or not (operands.x.dtype == jnp.float32 or is_large):
        return True
    return not _is_empty(operands, options) and _rounds_on_hopper(operands, options)


def takes_order(operands: Operands, options: Options) -> bool:
    """Whether the call can apply an input order itself, which is faster than XLA's gather."""
    inputs = options.layout.inputs
    fits = inputs % 8 == 0 and inputs <= _extension.MOST_REORDERED_INPUTS and not operands.is_ragged
    return (
        fits
        and options.auto_axes.devices == 1
        and _takes_kernels(operands, options)
        and not _is_empty(operands, options)
    )


def matmul(operands: Operands, options: Options) -> Array:
    if _is_empty(operands, options):
        return portable.matmul(operands, options)

    def plan(axes: AutoAxes) -> dict[Hashable, int] | None:
        return (
            _splits(operands, options.with_axes(axes))
            if _takes_kernels(operands, options.with_axes(axes))
            else None
        )

    def run(axes: AutoAxes) -> Array:
        return (portable.matmul if plan(axes) is None else fused)(operands, options.with_axes(axes))

    # As for Explicit axes, only the weight's own sharding decides how K and N are split.
    labels = options.labels(operands)
    labels |= {name: (*labels[name][:-1], None) for name in ("x", "bias")}
    arrays = [(x, labels[name]) for name, x in operands.present().items()]
    return by_shards(options.auto_axes, _costly_labels(operands), arrays, plan, run)
