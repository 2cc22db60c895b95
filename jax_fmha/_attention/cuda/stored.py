"""A pass's arrays as the handlers take them: as the caller stores them. See layout.py."""

from typing import Any

import jax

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


def result(name: str, types: Shaped, arrays: Shaped, layout: Layout) -> Labelled:
    """It is absent unless it is among `types`."""
    labels = layout.swapped_axes(name, labels_of(arrays, [name])[name])
    if name not in types:
        return None, labels
    return jax.ShapeDtypeStruct(layout.swapped_axes(name, types[name].shape), types[name].dtype), labels


def attributes(arrays: Shaped, layout: Layout) -> dict[str, Any]:
    found = {"heads_first": layout.heads_first, "qkv_key_heads": layout.qkv_key_heads * ("qkv" in arrays)}
    return {name: x for name, x in found.items() if x}
