"""A pass's arrays as the handlers take them: as the caller stores them. See layout.py."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jax_fmha._attention.layout import Layout, in_parts
from jax_fmha._attention.operands import Shaped, labels_of
from jax_fmha._core.custom_call import Labelled
from jax_fmha._core.sharding import Named


def operands(arrays: Named, layout: Layout) -> dict[str, Labelled]:
    labels = labels_of(arrays, ())
    found = {
        name: (layout.swapped(name, x), layout.swapped_axes(name, labels[name])) for name, x in arrays.items()
    }
    return found | {part: x for name, x in found.items() for part in in_parts([name]) if part != name}


def _result_axes(name: str, axes: Sequence[Any], layout: Layout) -> tuple[Any, ...]:
    """`max_score` has its rows last, since XLA reduces that axis many times faster than the one before."""
    return (*axes[:-2], axes[-1], axes[-2]) if name == "max_score" else layout.swapped_axes(name, axes)


def restored(name: str, x: Array, layout: Layout) -> Array:
    """A result, with its axes as a pass gives them."""
    return x.transpose(_result_axes(name, range(x.ndim), layout))


def result(name: str, types: Shaped, arrays: Shaped, layout: Layout) -> Labelled:
    """It is absent unless it is among `types`."""
    labels = _result_axes(name, labels_of(arrays, [name])[name], layout)
    if name not in types:
        return None, labels
    return jax.ShapeDtypeStruct(_result_axes(name, types[name].shape, layout), types[name].dtype), labels


def attributes(arrays: Shaped, layout: Layout) -> dict[str, Any]:
    found = {"heads_first": layout.heads_first, "qkv_key_heads": layout.qkv_key_heads * ("qkv" in arrays)}
    return {name: x for name, x in found.items() if x}
