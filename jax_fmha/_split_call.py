"""Calls a handler in a form that XLA can partition over Auto axes; cpp/ffi/call.cc undoes that form.

XLA cuts a custom call only along leading dims that all its arrays have. So each label that may be sharded
is split as `[count, rest]`, and the counts go to the front, with layouts that leave the bytes where they are.
An array that lacks a label gets a copy for each of the count. Of those that reach a device, the handler uses
the first, and in a result it clears the others, so that their sum is right.

The attribute `split_axes` has a word for each array, results first, with a letter for each split: the axis
that it was taken from ("a" is the first), or "-".
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_fmha import _extension, _slice_fusion
from jax_fmha._sharding import Labels, Shape

Splits = Mapping[Hashable, int]
Labelled = tuple[Any, Labels]  # An array or a result's type, or None if it is absent.

_BATCH_AXIS = re.compile(r"data|batch|replica|dp$", re.IGNORECASE)
_MODEL_AXIS = re.compile(r"model|tensor|head|[tm]p$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class AutoAxes:
    """How many ways XLA may shard a call. It decides only after lowering, so where a needless split would
    cost copies, the axes' names rule some out."""

    devices: int = 1
    for_batch: int = 1
    for_model: int = 1

    @classmethod
    def of(cls, context: Any) -> "AutoAxes":
        program = context.module_context.axis_context
        meshes = (*(aval.sharding.mesh for aval in context.avals_in), getattr(program, "abstract_mesh", None))
        mesh = next((mesh for mesh in meshes if mesh is not None and not mesh.empty), None)
        sizes = (
            {"": getattr(program, "num_devices", 1)}
            if mesh is None
            else {str(a): mesh.shape[a] for a in mesh.auto_axes}
        )

        def all_but(names: re.Pattern[str]) -> int:
            return math.prod(size for name, size in sizes.items() if not names.search(name))

        return cls(math.prod(sizes.values()), all_but(_MODEL_AXIS), all_but(_BATCH_AXIS))


def most_shards(devices: int, suits: Callable[[int], bool]) -> int:
    return next(
        count for count in range(devices, 0, -1) if count == 1 or (devices % count == 0 and suits(count))
    )


def common_shards(devices: int, size: int) -> int:
    """Their greatest common divisor, where the size may be symbolic."""
    return most_shards(devices, lambda count: size % count == 0)


def check_batch_runs(arrays: Iterable[Any], batch: Shape) -> None:
    """Refuses now what a handler would when it runs: arrays that are broadcast in too intricate a pattern."""
    for x in arrays:
        _extension.batch_runs(x.shape[: len(batch)], batch)


class _Form:
    """One array's split form. Its bytes are in the order of `stored`, and its dims in that of `order`."""

    def __init__(self, shape: Shape, labels: Labels, splits: Splits) -> None:
        own = {label: axis for axis, label in enumerate(labels) if label in splits and shape[axis] != 1}
        self.shape, self.copied = shape, [label for label in splits if label not in own]
        self.word = "".join(chr(ord("a") + own[label]) if label in own else "-" for label in splits)
        dims: list[tuple[Hashable, int]] = [(label, splits[label]) for label in self.copied]
        for label, size in zip(labels, shape, strict=True):
            dims += (
                [(label, splits[label]), (None, size // splits[label])] if label in own else [(None, size)]
            )
        self.stored = tuple(size for _, size in dims)
        self.order = [i for label in (*splits, None) for i, (other, _) in enumerate(dims) if other == label]
        self.major_to_minor = tuple(np.argsort(self.order).tolist())

    @property
    def split_shape(self) -> Shape:
        return tuple(self.stored[i] for i in self.order)

    def split(self, x: Array) -> Array:
        return jnp.broadcast_to(x.reshape(self.stored[len(self.copied) :]), self.stored).transpose(self.order)

    def joined(self, x: Array) -> Array:
        stored = x.transpose(self.major_to_minor)
        if self.copied:
            stored = jax.lax.reduce_sum(stored, range(len(self.copied)))
        return stored.reshape(self.shape)


def call(
    target: str,
    operands: Sequence[Labelled],
    results: Sequence[Labelled],
    scratch_bytes: int,
    splits: Splits,
    attributes: Mapping[str, Any],
    in_place: Collection[int] = (),
) -> list[Array]:
    """`scratch_bytes` is for one piece of the call, cut by all its splits. `in_place` is as in
    _slice_fusion.py."""
    splits = {label: count for label, count in splits.items() if count > 1}
    # As an empty constant of a shard_map, it would crash the compiler of jax 0.11.2.
    absent = jnp.zeros(0, jnp.float32), (None,)
    operands, results = (
        [absent if x is None else (x, labels) for x, labels in xs] for xs in (operands, results)
    )
    forms_in, forms_out = ([_Form(x.shape, labels, splits) for x, labels in xs] for xs in (operands, results))
    scratch = _Form((scratch_bytes,), (None,), splits)
    scratch.word = "a" * len(splits)  # Its copies are one buffer to the handler.
    dtypes = *(x.dtype for x, _ in results), np.dtype(np.uint8)
    forms = *forms_out, scratch, *forms_in
    arrays = [form.split(x) for form, (x, _) in zip(forms_in, operands, strict=True)]
    *found, _ = _call_p.bind(
        *_slice_fusion.operands(arrays, in_place),
        target=target,
        results=tuple(zip((form.split_shape for form in forms), dtypes, strict=False)),
        layouts=tuple(form.major_to_minor[::-1] for form in forms),
        split_count=len(splits),
        attributes=(*attributes.items(), ("split_axes", " ".join(form.word for form in forms).strip())),
    )
    return [form.joined(x) for form, x in zip(forms_out, _slice_fusion.results(found), strict=True)]


def _sharding_rule(context: Any, split_count: int) -> ir.Attribute:
    """Tells Shardy that the leading dims are alike in all arrays, and that no other dims are."""
    names = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{i}" for i in itertools.count(1)))
    sizes: dict[str, int] = {}

    def factors(shape: Shape) -> list[str]:
        # Shardy ignores the size of a factor that only one array has.
        sizes.update(new := {next(names): size if isinstance(size, int) else 1 for size in shape})
        return list(new)

    leading = factors(context.avals_in[0].shape[:split_count])
    operands, results = (
        ", ".join(f"[{', '.join(leading + factors(aval.shape[split_count:]))}]" for aval in avals)
        for avals in (context.avals_in, context.avals_out)
    )
    listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return ir.Attribute.parse(f"#sdy.op_sharding_rule<({operands})->({results}) {{{listed}}}, custom>")


def _lower(
    context: mlir.LoweringRuleContext,
    *operands: ir.Value,
    target: str,
    results: Sequence[Any],
    layouts: Sequence[Shape],
    split_count: int,
    attributes: Sequence[tuple[str, Any]],
) -> Any:
    partitioning = {}
    if split_count:
        partitioning["mhlo.frontend_attributes"] = mlir.ir_attribute({"num_batch_dims": str(split_count)})
        partitioning["sdy.sharding_rule"] = _sharding_rule(context, split_count)
    rule = jax.ffi.ffi_lowering(
        target,
        operand_layouts=layouts[len(results) :],
        result_layouts=layouts[: len(results)],
        extra_attributes=partitioning,
    )
    return rule(context, *operands, **dict(attributes))


def _result_avals(
    first: ShapedArray, *_: ShapedArray, results: Sequence[Any], **__: Any
) -> list[ShapedArray]:
    whole = first.sharding.update(spec=jax.P())
    return [
        first.update(shape=shape, dtype=dtype, sharding=whole, weak_type=False) for shape, dtype in results
    ]


_call_p = Primitive("jax_fmha_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(_result_avals)
mlir.register_lowering(_call_p, _lower)
