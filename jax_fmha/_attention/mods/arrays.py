"""Lowers JAX's array primitives to scalar code. Arrays are lazy: functions from coordinates to an element."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_fmha._attention.mods import operations
from jax_fmha._attention.mods.code import BOOL, INT32, MAX_LINES, Code, Scalar, too_long

Index = int | Scalar  # Always in bounds.
Coords = tuple[Index, ...]
ElementFn = Callable[[Coords], Scalar]


class Lazy(NamedTuple):
    shape: tuple[Any, ...]
    at: ElementFn


class Arrays:
    """A method named after a primitive takes the result's aval, the operands and the params, and returns an
    `ElementFn` for each result. `symbolic_size` emits a read of a symbolic dimension of `jax.export`."""

    def __init__(self, code: Code, symbolic_size: Callable[[Any], Scalar]) -> None:
        self._code, self._symbolic_size = code, symbolic_size

    def _size(self, size: Any) -> Index:
        return self._symbolic_size(size) if jax.export.is_symbolic_dim(size) else int(size)

    def _scalar(self, x: Index) -> Scalar:
        return self._code.constant(x, INT32) if isinstance(x, int) else x

    def _plus(self, a: Index, b: Index, factor: Index = 1) -> Index:
        """a + b * factor."""
        if isinstance(b, int) and isinstance(factor, int):
            if isinstance(a, int) or b * factor == 0:
                return a + b * factor if isinstance(a, int) else a
            b, factor = b * factor, 1
        product = operations.mul(self._code, self._scalar(b), self._scalar(factor))
        return product if a == 0 else operations.add(self._code, self._scalar(a), product)

    def _clamped(self, x: Index, size: Any, taken: Any = 1) -> Index:
        """Clamps a start index so that a slice of `taken` elements fits in `size`."""
        if size == taken:
            return 0
        code, last = self._code, self._plus(self._size(size), self._size(taken), -1)
        x = self._scalar(x)
        x = operations.convert(code, x, INT32) if x.dtype.itemsize < 4 else x
        low, high = (operations.convert(code, self._scalar(end), x.dtype) for end in (0, last))
        return operations.convert(
            code, operations.minimum(code, operations.maximum(code, x, low), high), INT32
        )

    def _offset(self, shape: Sequence[Any], coords: Coords) -> Index:
        offset: Index = 0
        for size, index in zip(shape, coords, strict=True):
            offset = self._plus(index, offset, self._size(size))
        return offset

    def _reduced_coords(self, x: Lazy, axes: Sequence[int]) -> Iterator[Coords]:
        """The coordinates along a reduction's axes. Raises up front if there are too many to unroll."""
        ranges = [range(x.shape[axis]) for axis in axes]
        if math.prod(map(len, ranges)) > MAX_LINES:
            raise too_long(self._code.role)
        return itertools.product(*ranges)

    def stored(self, shape: Sequence[Any], read: Callable[[Scalar], Scalar]) -> Lazy:
        return Lazy(tuple(shape), lambda coords: read(self._scalar(self._offset(shape, coords))))

    def iota(self, result: Any, *, dimension: int, **_: Any) -> ElementFn:
        return lambda coords: operations.convert(self._code, self._scalar(coords[dimension]), result.dtype)

    def broadcast_in_dim(
        self, _: Any, x: Lazy, *, broadcast_dimensions: Sequence[int], **__: Any
    ) -> ElementFn:
        axes = list(zip(x.shape, broadcast_dimensions, strict=True))
        return lambda coords: x.at(tuple(0 if size == 1 else coords[axis] for size, axis in axes))

    def squeeze(self, _: Any, x: Lazy, *, dimensions: Sequence[int]) -> ElementFn:
        return lambda coords: x.at(_merge(len(x.shape), coords, dict.fromkeys(dimensions, 0)))

    def transpose(self, _: Any, x: Lazy, *, permutation: Sequence[int]) -> ElementFn:
        return lambda coords: x.at(_merge(len(coords), (), dict(zip(permutation, coords, strict=True))))

    def reshape(self, result: Any, x: Lazy, *, dimensions: Sequence[int] | None, **_: Any) -> ElementFn:
        order = range(len(x.shape)) if dimensions is None else dimensions

        def at(coords: Coords) -> Scalar:
            rest, found = self._offset(result.shape, coords), dict[int, Index]()
            for axis in reversed(order):
                size = self._size(x.shape[axis])
                if isinstance(rest, int) and isinstance(size, int):
                    rest, found[axis] = divmod(rest, size)
                else:
                    rest, found[axis] = (
                        self._code(INT32, name, self._scalar(rest), self._scalar(size))
                        for name in ("div", "rem")
                    )
            return x.at(_merge(len(x.shape), (), found))

        return at

    def slice(
        self, _: Any, x: Lazy, *, start_indices: Sequence[Any], strides: Sequence[int] | None, **__: Any
    ) -> ElementFn:
        starts = list(map(self._size, start_indices))
        steps = list(map(self._size, strides or [1] * len(starts)))
        return lambda coords: x.at(tuple(map(self._plus, starts, coords, steps)))

    def dynamic_slice(self, result: Any, x: Lazy, *starts: Lazy, **_: Any) -> ElementFn:
        first = list(map(self._clamped, (start.at(()) for start in starts), x.shape, result.shape))
        return lambda coords: x.at(tuple(map(self._plus, first, coords)))

    def gather(
        self,
        result: Any,
        x: Lazy,
        indices: Lazy,
        *,
        dimension_numbers: Any,
        slice_sizes: Sequence[Any],
        mode: Any,
        fill_value: Any,
        **_: Any,
    ) -> ElementFn:
        code, numbers = self._code, dimension_numbers
        constant, convert = code.constant, functools.partial(operations.convert, code)

        def at(coords: Coords) -> Scalar:
            which = tuple(index for axis, index in enumerate(coords) if axis not in numbers.offset_dims)
            paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
            fixed = dict.fromkeys(numbers.collapsed_slice_dims, 0) | {
                own: which[other] for own, other in paired
            }
            found = list(_merge(len(x.shape), tuple(coords[axis] for axis in numbers.offset_dims), fixed))
            inside = constant(True, BOOL)
            for i, axis in enumerate(numbers.start_index_map):
                start = indices.at((*which, i))
                first = self._clamped(start, x.shape[axis], slice_sizes[axis])
                found[axis] = self._plus(found[axis], first)
                in_range = operations.equal(code, convert(self._scalar(first), start.dtype), start)
                inside = operations.bit_and(code, inside, in_range)
            if mode != lax.GatherScatterMode.FILL_OR_DROP:
                return x.at(tuple(found))
            return operations.select(code, inside, constant(fill_value, result.dtype), x.at(tuple(found)))

        return at

    def concatenate(self, _: Any, *parts: Lazy, dimension: int) -> ElementFn:
        starts = list(itertools.accumulate((part.shape[dimension] for part in parts), initial=0))

        def at(coords: Coords) -> Scalar:
            index = coords[dimension]

            def of(i: int) -> Scalar:
                own = self._plus(index, starts[i], -1)
                own = own if isinstance(own, int) else self._clamped(own, parts[i].shape[dimension])
                return parts[i].at((*coords[:dimension], own, *coords[dimension + 1 :]))

            if isinstance(index, int):
                return of(sum(start <= index for start in starts) - 1)
            found = of(0)
            for i in range(1, len(parts)):
                found = operations.select(
                    self._code, operations.less(self._code, index, self._scalar(starts[i])), of(i), found
                )
            return found

        return at

    def pad(
        self, _: Any, x: Lazy, filler: Lazy, *, padding_config: Sequence[tuple[int, int, int]]
    ) -> ElementFn:
        code = self._code

        def at(coords: Coords) -> Scalar:
            inner, inside = [], code.constant(True, BOOL)
            for index, size, (before, _, gap) in zip(coords, x.shape, padding_config, strict=True):
                moved, stride = self._scalar(self._plus(index, self._size(before), -1)), self._size(gap + 1)
                inner.append(self._clamped(code(INT32, "div", moved, self._scalar(stride)), size))
                is_element = operations.equal(code, self._scalar(self._plus(0, inner[-1], stride)), moved)
                inside = operations.bit_and(code, inside, is_element)
            return operations.select(code, inside, filler.at(()), x.at(tuple(inner)))

        return at

    def rev(self, _: Any, x: Lazy, *, dimensions: Sequence[int]) -> ElementFn:
        last = {axis: self._plus(self._size(x.shape[axis]), -1) for axis in dimensions}
        return lambda coords: x.at(
            tuple(self._plus(last[axis], i, -1) if axis in last else i for axis, i in enumerate(coords))
        )

    def stack(self, result: Any, *parts: Lazy, axis: int) -> ElementFn:
        def expanded(part: Lazy) -> Lazy:
            return Lazy(
                (*part.shape[:axis], 1, *part.shape[axis:]),
                lambda coords: part.at(coords[:axis] + coords[axis + 1 :]),
            )

        return self.concatenate(result, *map(expanded, parts), dimension=axis)

    def unstack(self, _: Any, x: Lazy, *, axis: int) -> list[ElementFn]:
        def part(i: int) -> ElementFn:
            return lambda coords: x.at((*coords[:axis], i, *coords[axis:]))

        return list(map(part, range(x.shape[axis])))

    def split(self, result: Any, x: Lazy, *, sizes: Sequence[int], axis: int) -> list[ElementFn]:
        corners = (
            [int(start) * (i == axis) for i in range(len(x.shape))]
            for start in itertools.accumulate(sizes[:-1], initial=0)
        )
        return [self.slice(result, x, start_indices=corner, strides=None) for corner in corners]

    def _reduce(self, name: str, _: Any, x: Lazy, *, axes: Sequence[int], **__: Any) -> ElementFn:
        def at(coords: Coords) -> Scalar:
            inner = self._reduced_coords(x, axes)
            terms = (x.at(_merge(len(x.shape), coords, dict(zip(axes, own, strict=True)))) for own in inner)
            return functools.reduce(functools.partial(operations.ELEMENTWISE[name], self._code), terms)

        return at

    def dot_general(self, result: Any, a: Lazy, b: Lazy, *, dimension_numbers: Any, **_: Any) -> ElementFn:
        (contracted, paired), code = dimension_numbers, self._code

        def at(coords: Coords) -> Scalar:
            shared, free = coords[: len(paired[0])], coords[len(paired[0]) :]
            cut = len(a.shape) - len(contracted[0]) - len(paired[0])
            total = code.constant(0, result.dtype)
            for inner in self._reduced_coords(a, contracted[0]):
                sides = zip((a, b), (free[:cut], free[cut:]), contracted, paired, strict=True)
                factors = (
                    x.at(
                        _merge(len(x.shape), own, dict(zip((*over, *along), (*inner, *shared), strict=True)))
                    )
                    for x, own, over, along in sides
                )
                term = operations.mul(code, *(operations.convert(code, x, result.dtype) for x in factors))
                total = operations.add(code, total, term)
            return total

        return at

    def _arg_reduce(self, name: str, result: Any, x: Lazy, *, axes: Sequence[int], **_: Any) -> ElementFn:
        """argmax or argmin: the first index of the extreme value, or of the first NaN."""
        code, (axis,), extreme = self._code, axes, self._reduce(name, result, x, axes=axes)

        def at(coords: Coords) -> Scalar:
            found = code.constant(0, result.dtype)
            for i in reversed(range(x.shape[axis])):
                own = x.at(_merge(len(x.shape), coords, {axis: i}))
                is_extreme = operations.bit_or(
                    code,
                    operations.equal(code, own, extreme(coords)),
                    operations.ELEMENTWISE["ne"](code, own, own),
                )
                found = operations.select(code, is_extreme, found, code.constant(i, result.dtype))
            return found

        return at

    argmax, argmin = functools.partialmethod(_arg_reduce, "max"), functools.partialmethod(_arg_reduce, "min")
    reduce_sum, reduce_prod = functools.partialmethod(_reduce, "add"), functools.partialmethod(_reduce, "mul")
    reduce_max, reduce_min = functools.partialmethod(_reduce, "max"), functools.partialmethod(_reduce, "min")
    reduce_and, reduce_or = functools.partialmethod(_reduce, "and"), functools.partialmethod(_reduce, "or")


ON_ARRAYS = {name for name in vars(Arrays) if not name.startswith("_")} - {"stored"}


def _merge(rank: int, free: Coords, fixed: dict[int, Any]) -> Coords:
    """Coordinates with the `fixed` indices on their axes, and the `free` ones, in order, on the others."""
    rest = iter(free)
    return tuple(fixed[axis] if axis in fixed else next(rest) for axis in range(rank))
