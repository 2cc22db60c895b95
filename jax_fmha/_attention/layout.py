"""How a call stores its query, key, value and output.

The primitives take and give these as the caller stores them, so that what `grad` and `scan` keep is never a
copy. A pass sees each as `[..., length, heads, dim]`, with the query, key and value apart. For the kernels
nothing is moved: the custom call swaps the axes back, which XLA cancels, and takes `qkv`, not its slices.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jax_fmha._core.sharding import Named, spec_of

QKV = "query", "key", "value"
_LAID_OUT = frozenset(d + name for d in ("", "d_") for name in (*QKV, "qkv", "output", "unscaled_output"))
_PARTS = {"qkv": QKV, "d_qkv": tuple(f"d_{name}" for name in QKV)}


@dataclasses.dataclass(frozen=True)
class Layout:
    """The fields are those of HeadLayout, in cpp/attention/host/layout.h."""

    heads_first: bool = False
    # Unless it is zero, the operand `qkv` has the query's heads, then the key's, then the value's.
    qkv_key_heads: int = 0

    def _swaps(self, name: str) -> bool:
        return self.heads_first and name in _LAID_OUT

    def swapped(self, name: str, x: Array) -> Array:
        """From the stored order of the axes to that of a pass, or back."""
        return x.swapaxes(-3, -2) if self._swaps(name) else x

    def swapped_axes(self, name: str, axes: Sequence[Any]) -> tuple[Any, ...]:
        """The same for a shape, or for anything else with an item for each axis."""
        return (*axes[:-3], axes[-2], axes[-3], axes[-1]) if self._swaps(name) else tuple(axes)

    def swapped_aval(self, name: str, aval: ShapedArray) -> ShapedArray:
        if not self._swaps(name):
            return aval
        spec = jax.P(*self.swapped_axes(name, tuple(spec_of(aval))))
        return aval.update(
            shape=self.swapped_axes(name, aval.shape), sharding=aval.sharding.update(spec=spec)
        )

    def _head_counts(self, heads: int) -> tuple[int, int, int]:
        return heads - 2 * self.qkv_key_heads, self.qkv_key_heads, self.qkv_key_heads

    def unpacked(self, stored: Named) -> Named:
        """The arrays as a pass takes them. `qkv` and its tangent stay, beside their parts."""
        arrays = {}
        for name, x in stored.items():
            arrays[name] = x = self.swapped(name, x)
            if name in _PARTS:
                arrays |= zip(
                    _PARTS[name], lax.split(x, self._head_counts(x.shape[-2]), x.ndim - 2), strict=True
                )
        return arrays

    def unpacked_avals(self, stored: Mapping[str, ShapedArray]) -> dict[str, ShapedArray]:
        avals = {}
        for name, x in stored.items():
            avals[name] = x = self.swapped_aval(name, x)
            if name in _PARTS:
                for part, heads in zip(_PARTS[name], self._head_counts(x.shape[-2]), strict=True):
                    avals[part] = x.update(shape=(*x.shape[:-2], heads, x.shape[-1]))
        return avals

    def unpacked_shapes(self, stored: Mapping[str, Any]) -> dict[str, ShapedArray]:
        """With no sharding."""
        return self.unpacked_avals({name: ShapedArray(x.shape, x.dtype) for name, x in stored.items()})


def in_parts(wanted: Iterable[str]) -> tuple[str, ...]:
    return tuple(part for name in wanted for part in _PARTS.get(name, (name,)))


def with_parts_joined(found: Named, wanted: Iterable[str]) -> Named:
    return {
        name: found[name] if name in found else jnp.concatenate([found[part] for part in _PARTS[name]], -2)
        for name in wanted
    }
