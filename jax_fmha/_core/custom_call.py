"""A custom call to a handler, built from the handler's own table of operands; see cpp/host/call.h.

Under Auto axes, XLA partitions a custom call only along leading dims that all its arrays have. So each label
that may be sharded is reshaped to `[count, rest]`, and the counts are transposed to the front, with layouts
that leave the bytes where they are. An array that lacks a label is broadcast to the count. Of the copies that
reach a device, the handler uses the first, and in a result it clears the others, so that their sum is right.
If the count equals the label's number of shards, which auto_axes.py finds, nothing is copied.

The attribute `split_axes` lets the handler undo this. It has a word for each array, results first, with a
letter for each count: the axis that it was taken from ("a" is the first), or "-".
"""

import dataclasses
import itertools
import operator
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_fmha import _extension
from jax_fmha._core import slice_fusion
from jax_fmha._core.sharding import Labels, Shape

Splits = Mapping[Hashable, int]  # Into how many pieces each label is cut.
Labelled = tuple[Any, Labels]  # An array or a result's type, or None if it is absent.

# An exported program computes symbolic sizes in int32, so it counts its scratch memory in lines of this size.
_LINE_BYTES = 128

_SIZE_OPERATIONS: dict[str, Any] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": jax.core.min_dim,
    "max": jax.core.max_dim,
}


def attributes_from(target: str, options: Any, **given: Any) -> dict[str, Any]:
    """Each attribute that the handler lists: as given, or else the field of `options` with its name."""
    names = _extension.operation(target).attributes
    return {name: given[name] if name in given else getattr(options, name) for name in names}


def array_type(shape: Sequence[int], dtype: np.dtype) -> _extension.ArrayType:
    return _extension.ArrayType(shape, dtype.itemsize, _extension.DType.__members__.get(dtype.name))


@dataclasses.dataclass(frozen=True)
class CustomCall:
    target: str
    operands: Mapping[str, Labelled]  # By their names in the handler's table. Any others are left out.
    results: Sequence[Labelled]  # The scratch memory follows them.
    attributes: Mapping[str, Any]

    def _on_the_wire(self) -> tuple[dict[str, Labelled], dict[str, Any]]:
        """The operands in order, and the attributes with those that announce operands."""
        operands, attributes = {}, dict(self.attributes)
        for row in _extension.operation(self.target).operands:
            operand = self.operands.get(row.name, (None, ()))
            present = operand[0] is not None
            if present or not row.announced_by:
                operands[row.name] = operand
            if row.announced_by.startswith("has_"):
                attributes |= {row.announced_by: True} if present else {}
            elif row.announced_by:
                attributes[row.announced_by] = attributes.get(row.announced_by, 0) + present
        return operands, attributes

    def _dry_run(
        self, splits: Splits, devices: int = 1, pieces: int = 1
    ) -> tuple[_extension.DryRun, list[Any]]:
        """Also gives the symbolic dims. The planner knows each by the complement of its index."""
        symbols: list[Any] = []

        def dim(size: Any, label: Hashable) -> int:
            piece = 1 if size == 1 else size // splits.get(label, 1)
            if not jax.export.is_symbolic_dim(piece):
                return piece
            symbols.append(piece)
            return -len(symbols)

        def type_of(x: Any, labels: Labels) -> _extension.ArrayType:
            if x is None:
                return array_type([0], np.dtype(np.float32))
            return array_type(list(map(dim, x.shape, labels)), x.dtype)

        operands, attributes = self._on_the_wire()
        types = ([type_of(*x) for x in xs] for xs in (operands.values(), (*self.results, (None, ()))))
        found = _extension.dry_run(self.target, next(types), next(types), attributes, None, devices, pieces)
        return found, symbols

    def dry_run(self, devices: int = 1) -> _extension.DryRun:
        """Raises ValueError if no GPU would take the call. With `devices`, it has a share of the batch."""
        return self._dry_run({}, devices)[0]

    def scratch_bytes(self, splits: Splits, pieces: int = 1) -> Any:
        """For one piece. A shard is so many `pieces` or more, and needs no more memory than they would."""
        found, symbols = self._dry_run(splits, pieces=pieces)

        def evaluated(size: _extension.Size) -> Any:
            if size.operation:
                return _SIZE_OPERATIONS[size.operation](*map(evaluated, size.operands))
            return size.value if size.value >= 0 else symbols[~size.value]

        def in_lines(size: _extension.Size) -> Any:
            """Term by term, since JAX cancels a division only if every term allows it."""
            if size.operation == "+":
                return sum(map(in_lines, size.operands))
            if size.operation == "max":
                return jax.core.max_dim(*map(in_lines, size.operands))
            if size.operation == "*" and isinstance(each := evaluated(size.operands[1]), int):
                count, (lines, rest) = evaluated(size.operands[0]), divmod(each, _LINE_BYTES)
                return count * lines - (-count * rest // _LINE_BYTES)
            return -(-evaluated(size) // _LINE_BYTES)

        total = evaluated(found.scratch_bytes)
        return in_lines(found.scratch_bytes) * _LINE_BYTES if jax.export.is_symbolic_dim(total) else total

    def run(
        self, splits: Splits, scratch_bytes: int | None = None, in_place: Collection[str] = ()
    ) -> list[Array]:
        """`scratch_bytes` is for one piece. `in_place` names operands, as in slice_fusion.py."""
        operands, attributes = self._on_the_wire()
        return _partitionable_call(
            self.target,
            list(operands.values()),
            self.results,
            self.scratch_bytes(splits) if scratch_bytes is None else scratch_bytes,
            splits,
            attributes,
            [i for i, name in enumerate(operands) if name in in_place],
        )


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """With those of nested `jit`s and `checkpoint`s in their places."""
    for equation in jaxpr.eqns:
        yield from equations(equation.params["jaxpr"]) if "jaxpr" in equation.params else [equation]


def plans_of(jaxpr: Any, device: _extension.Device) -> list[_extension.DryRun]:
    """What the handlers would launch on the device for each of its custom calls."""

    def plan(call: JaxprEqn) -> _extension.DryRun:
        variables: tuple[Any, ...] = call.invars, call.outvars
        operands, results = ([array_type(x.aval.shape, x.aval.dtype) for x in xs] for xs in variables)
        return _extension.dry_run(
            call.params["target"], operands, results, dict(call.params["attributes"]), device
        )

    return [plan(equation) for equation in equations(jaxpr) if equation.primitive is _call_p]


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


def _partitionable_call(
    target: str,
    operands: Sequence[Labelled],
    results: Sequence[Labelled],
    scratch_bytes: int,
    splits: Splits,
    attributes: Mapping[str, Any],
    in_place: Collection[int],
) -> list[Array]:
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
    is_symbolic = jax.export.is_symbolic_dim(scratch_bytes)
    shape = (-(-scratch_bytes // _LINE_BYTES), _LINE_BYTES) if is_symbolic else (scratch_bytes,)
    scratch = _Form(shape, (None,) * len(shape), splits)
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


def _runs_on_one_device(module: Any) -> bool:
    """An exported program may later be called from a program for several."""
    return getattr(module.axis_context, "num_devices", 0) == 1 and not module.lowering_parameters.for_export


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
        target + _extension.ONE_DEVICE_SUFFIX * _runs_on_one_device(context.module_context),
        operand_layouts=layouts[len(results) :],
        result_layouts=layouts[: len(results)],
        extra_attributes=partitioning,
    )
    narrowed = {name: np.float32(x) if isinstance(x, float) else x for name, x in attributes}
    return rule(context, *operands, **narrowed)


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
