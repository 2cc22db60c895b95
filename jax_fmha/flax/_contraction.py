"""A contraction of x with a kernel of any rank, as a matmul with a weight `[*batch, in, out]`."""

import dataclasses
import math
import re
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._core.sharding import Labels, Placement, Shape
from jax_fmha._quantized.weight import QuantizedWeight

Axes = tuple[int, ...]


class Roles(NamedTuple):
    """A kernel's axes: those that x and the result both have, that only x has, and only the result."""

    batch: Axes
    inputs: Axes
    outputs: Axes


def _unused_letters(text: str) -> str:
    return "".join(x for x in string.ascii_letters if x not in text)


class Subscripts(NamedTuple):
    """An einsum with a letter for every dim."""

    x: str
    kernel: str
    y: str

    def __str__(self) -> str:
        return f"{self.x},{self.kernel}->{self.y}"

    @classmethod
    def of_einsum(cls, einsum_str: str, x_rank: int | None, kernel_rank: int) -> Self:
        """Without `x_rank`, an ellipsis in x stands for as many dims as the kernel's."""
        if not (match := re.fullmatch("([^,]*),([^,]*)->([^,]*)", einsum_str.replace(" ", ""))):
            raise ValueError(
                f"einsum_str must have two operands and a '->', but got {einsum_str!r}; write the result "
                'out, as in "ab,bc->ac"'
            )
        x, kernel, y = match.groups()
        in_kernel = max(kernel_rank - len(kernel) + 3, 0) * ("..." in kernel)
        in_x = (in_kernel if x_rank is None else max(x_rank - len(x) + 3, 0)) * ("..." in x)
        spare = _unused_letters(einsum_str)
        parts = (x, in_x), (kernel, in_kernel), (y, max(in_x, in_kernel))
        return cls(*(part.replace("...", spare[:count][::-1]) for part, count in parts))

    @classmethod
    def of_dot(cls, x_rank: int, batch: int, contracted: Sequence[int], outputs: int) -> Self:
        """Of `nnx.LinearGeneral`, which pairs x's contracted axes with the kernel's in ascending order."""
        if not all(-x_rank <= axis < x_rank for axis in contracted):
            raise ValueError(
                f"inputs must have the axes {tuple(contracted)}, but has {x_rank} dims; give inputs with the "
                "dims that the float layer takes"
            )
        x, features = string.ascii_lowercase[:x_rank], string.ascii_uppercase[:outputs]
        summed = "".join(sorted(x[axis] for axis in contracted))
        return cls(x, x[:batch] + summed + features, "".join(c for c in x if c not in summed) + features)

    def roles(self) -> Roles | None:
        """None unless it is a matmul, and not a diagonal, a plain sum or a product with a vector."""
        x, kernel, y = sets = [set(part) for part in self]
        if [*map(len, sets)] != [*map(len, self)] or not x ^ kernel <= y <= x | kernel:
            return None
        roles = Roles(
            *(tuple(i for i, c in enumerate(self.kernel) if c in part) for part in (x & y, x - y, y - x))
        )
        return roles if roles.inputs and roles.outputs else None


def _pick(items: Sequence[Any], axes: Axes) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in axes)


def _transposed(x: Array, labels: Sequence[Any], wanted: Sequence[Any]) -> Array:
    return jnp.transpose(x, [labels.index(label) for label in wanted])


def _reshaped(x: Array, shape: Shape, placement: Placement, name: str) -> Array:
    """Under Explicit axes JAX refuses to merge or split most sharded dims, unless it is told the result."""
    if not placement.mesh.explicit_axes:
        return x.reshape(shape)
    sharding = jax.NamedSharding(placement.mesh, placement.spec(name, shape))
    return jnp.reshape(x, shape, out_sharding=sharding)


def _relabelled(x: Array, labels: Labels, shape: Shape, new_labels: Labels) -> Array:
    return _reshaped(x, shape, Placement({"old": jax.typeof(x)}, {"old": labels, "new": new_labels}), "new")


@dataclasses.dataclass(frozen=True)
class Folding:
    """How a kernel is stored: its batch dims, then its inputs as one dim, then its outputs as one.

    Attributes:
        shape: the kernel's, without the dims of a stack of layers.
        sharded: for each dim of the weight, the kernel's axis whose sharding it takes.
    """

    shape: Shape
    roles: Roles
    sharded: Axes

    @classmethod
    def of(cls, shape: Shape, roles: Roles, spec: Sequence[Any]) -> Self:
        """Merged dims take the sharding of the first that has one in `spec`."""
        merged = (next((i for i in axes if spec[i]), axes[0]) for axes in roles[1:])
        return cls(shape, roles, (*roles.batch, *merged))

    @property
    def order(self) -> Axes:
        return sum(self.roles, ())

    @property
    def weight_shape(self) -> Shape:
        batch, inputs, outputs = (_pick(self.shape, axes) for axes in self.roles)
        return (*batch, math.prod(inputs), math.prod(outputs))

    def fold(self, kernel: Array) -> Array:
        count = kernel.ndim - len(self.shape)
        stack, labels = tuple(range(-count, 0)), tuple(range(-count, len(self.shape)))
        ordered = _transposed(kernel, labels, stack + self.order)
        shape = kernel.shape[:count] + self.weight_shape
        return _relabelled(ordered, stack + self.order, shape, stack + self.sharded)

    def unfold(self, matrices: Array) -> Array:
        ordered = _relabelled(matrices, self.sharded, _pick(self.shape, self.order), self.order)
        return _transposed(ordered, self.order, range(len(self.shape)))

    def of_shard(self, shape: Shape) -> Self:
        """The folding of a weight of this shape, which under `shard_map` may be a shard."""
        whole = self.weight_shape
        if shape == whole:
            return self
        if len(shape) != len(whole) or not jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError(
                f"kernel must have shape {whole}, but got {shape}; use nnx.vmap or nnx.scan over a stack"
            )
        sizes = dict(enumerate(self.shape)) | dict(zip(self.roles.batch, shape, strict=False))
        for axes, sharded, own, size in zip(
            self.roles[1:], self.sharded[-2:], shape[-2:], whole[-2:], strict=True
        ):
            sizes[sharded], rest = divmod(self.shape[sharded] * own, size)
            if rest or (own != size and sharded != axes[0]):
                raise ValueError(
                    f"in shard_map a kernel's merged dims {_pick(self.shape, axes)} must be sharded along "
                    f"the first, into equal pieces, but got {own} of {size}; use Explicit or Auto axes"
                )
        return dataclasses.replace(self, shape=tuple(sizes.values()))


@dataclasses.dataclass(frozen=True)
class Contraction:
    """One call's einsum, with a kernel that is stored folded."""

    subscripts: Subscripts
    folding: Folding

    def is_matmul(self, x: Array) -> bool:
        """Whether `matmul` computes it: the kernel's dims keep their roles, and nothing is broadcast."""
        own, kernel, _ = self.subscripts
        sizes = dict(zip(kernel, self.folding.shape, strict=False))
        return (
            (len(own), len(kernel)) == (x.ndim, len(self.folding.shape))
            and self.subscripts.roles() == self.folding.roles
            and all(sizes.get(c, size) == size for c, size in zip(own, x.shape, strict=True))
        )

    def matmul(
        self, multiply: Callable[..., Array], x: Array, weight: QuantizedWeight, bias: Array | None
    ) -> Array:
        """`multiply(x, weight, bias)` takes one weight `[in, out]`."""
        own, kernel, result = self.subscripts
        batch, inputs, outputs = (_pick(kernel, axes) for axes in self.folding.roles)
        *_, k, n = _pick(kernel, self.folding.sharded)
        free = tuple(c for c in own if c not in kernel)
        sizes = dict(zip(own + kernel, x.shape + self.folding.shape, strict=True))

        def shape(labels: Sequence[str]) -> Shape:
            return tuple(sizes[c] for c in labels)

        # `vmap` needs the batch dims sharded alike, so the weight decides those. Next come x's rows.
        codes = jax.typeof(weight.codes)
        labels: dict[str, Labels] = {
            "batch": batch,
            "free": tuple(c if c in free else None for c in own),
            "weight": (*batch, k, n),
            "x": (*batch, *free, k),
            "bias": (*batch, n),
            "y": (*batch, *free, *outputs),
        }
        placement = Placement({"batch": codes, "free": jax.typeof(x), "weight": codes}, labels)
        x = _transposed(x, own, batch + free + inputs)
        x = _reshaped(x, (*shape(batch + free), weight.shape[-2]), placement, "x")
        if bias is not None:  # Flax reads it in the order of the result's dims.
            kept = [c for c in result if c in kernel]
            bias = _transposed(bias.reshape(shape(kept)), kept, batch + outputs)
            bias = _reshaped(bias, (*shape(batch), weight.shape[-1]), placement, "bias")
        for _ in batch:
            multiply = jax.vmap(multiply)
        y = _reshaped(multiply(x, weight, bias), shape(batch + free + outputs), placement, "y")
        return _transposed(y, batch + free + outputs, result)

    def low_rank(self, x: Array, a: Array, b: Array, precision: lax.PrecisionLike) -> Array:
        """The einsum with the kernel that `a @ b` is the folded form of. It need not be a matmul."""
        own, kernel, result = self.subscripts
        batch, inputs, outputs = ("".join(_pick(kernel, axes)) for axes in self.folding.roles)
        sizes = [_pick(self.folding.shape, axes) for axes in self.folding.roles]
        a, b = a.reshape(*sizes[0], *sizes[1], -1), b.reshape(*sizes[0], -1, *sizes[2])
        r = _unused_letters(own + kernel)[0]
        equation = f"{own},{batch}{inputs}{r},{batch}{r}{outputs}->{result}"
        return jnp.einsum(equation, x, a, b, precision=precision, optimize=[(0, 1), (0, 1)])
