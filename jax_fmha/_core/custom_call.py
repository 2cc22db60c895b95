"""Calls a handler in a form that XLA can partition over Auto axes; cpp/host/call.cc undoes that form.

XLA cuts a custom call only along leading dims that all its arrays have. So each label that may be sharded
is split as `[count, rest]`, and the counts go to the front, with layouts that leave the bytes where they are.
An array that lacks a label gets a copy for each of the count. Of those that reach a device, the handler uses
the first, and in a result it clears the others, so that their sum is right. If the count is that of the
label's shards, which auto_axes.py tells, each device has one copy, and that is the array itself.

The attribute `split_axes` has a word for each array, results first, with a letter for each split: the axis
that it was taken from ("a" is the first), or "-".
"""

import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_fmha import _extension
from jax_fmha._core import slice_fusion
from jax_fmha._core.sharding import Labels, Shape

Splits = Mapping[Hashable, int]
Labelled = tuple[Any, Labels]  # An array or a result's type, or None if it is absent.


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
    slice_fusion.py."""
    splits = {label: count for label, count in splits.items() if count > 1}
    if len(splits) == 1:
        # A shard would have the shape of a stack's slice, and XLA would transpose the whole stack to suit it.
        splits["nothing"] = 1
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
        *slice_fusion.operands(arrays, in_place),
        target=target,
        results=tuple(zip((form.split_shape for form in forms), dtypes, strict=False)),
        layouts=tuple(form.major_to_minor[::-1] for form in forms),
        split_count=len(splits),
        attributes=(*attributes.items(), ("split_axes", " ".join(form.word for form in forms).strip())),
    )
    return [form.joined(x) for form, x in zip(forms_out, slice_fusion.results(found), strict=True)]


def _sharding_rule(context: Any, split_count: int) -> str:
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
    return f"#sdy.op_sharding_rule<({operands})->({results}) {{{listed}}}, custom>"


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
        frontend, sharding_rule = {"num_batch_dims": str(split_count)}, _sharding_rule(context, split_count)
        if all(isinstance(size, int) for aval in context.avals_out for size in aval.shape):
            partitioning["sdy.sharding_rule"] = ir.Attribute.parse(sharding_rule)
        else:
            # Until its sizes are known, the call has its results' shapes as further operands, and would not
            # fit the rule. XLA reads this form of it only when it compiles.
            frontend["xla.sdy.sharding_rule"] = sharding_rule
        partitioning["mhlo.frontend_attributes"] = mlir.ir_attribute(frontend)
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
