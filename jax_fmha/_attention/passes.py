"""What each primitive computes, given a back end: the module `cuda` or `portable`.

Arrays go by name: the fields of `Saved` and `Extras`, and `d_NAME` for a tangent or a gradient.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_fmha._attention import portable, sinks
from jax_fmha._attention.extras import Extras
from jax_fmha._attention.options import Options
from jax_fmha._attention.saved import Saved

Named = dict[str, Array]
Names = tuple[str, ...]


def extras_of(arrays: Mapping[str, Any]) -> Extras:
    return Extras(*map(arrays.get, Extras._fields))


def saved_of(arrays: Named) -> Saved:
    query, key, value, output, residual = (arrays[x] for x in ("query", "key", "value", "output", "residual"))
    return Saved(query, key, value, extras_of(arrays), output, residual, arrays.get("remainder"))


def _is_empty(arrays: Named) -> bool:
    return not arrays["query"].size or not arrays["key"].size


def _zero_derivatives(arrays: Named, wanted: Names) -> Named:
    return {name: jnp.zeros_like(arrays[name.removeprefix("d_")]) for name in wanted}


def forward(backend: ModuleType, arrays: Named, wanted: Names, options: Options) -> Named:
    query, key, value, extras = arrays["query"], arrays["key"], arrays["value"], extras_of(arrays)
    if _is_empty(arrays):
        residual = sinks.logits(query, extras)
        results = (
            jnp.zeros((*residual.shape, value.shape[-1]), query.dtype),
            residual,
            jnp.zeros_like(residual),
        )
    else:
        results = backend.forward(query, key, value, extras, options=options)
    return dict(zip(("output", "residual", "remainder"), results, strict=True))


def tangent(backend: ModuleType, arrays: Named, wanted: Names, options: Options) -> Named:
    """No back end has a kernel for this."""
    if _is_empty(arrays):
        return _zero_derivatives(arrays, wanted)
    tangents = {name.removeprefix("d_"): x for name, x in arrays.items() if name.startswith("d_")}
    d_output, d_residual = portable.tangent(saved_of(arrays), tangents, options=options)
    return {"d_output": d_output, "d_residual": d_residual}


def kernels_give_bias_gradient(options: Options) -> bool:
    """They add to it in no fixed order."""
    return not options.reproducible


def backward(backend: ModuleType, arrays: Named, wanted: Names, options: Options) -> Named:
    """The back end gives what it can, and a walk in plain JAX gives the rest."""
    if _is_empty(arrays):
        return _zero_derivatives(arrays, wanted)
    saved = saved_of(arrays)
    d_output = arrays["d_output"] if "d_output" in arrays else jnp.zeros_like(saved.output)
    cotangents = d_output, arrays.get("d_residual")
    bias_gradient = "d_bias" in wanted and (backend is portable or kernels_give_bias_gradient(options))

    found: Named = {}
    if bias_gradient or {"d_query", "d_key", "d_value"} & set(wanted):
        gradients = backend.backward(*saved, *cotangents, options=options, bias_gradient=bias_gradient)
        found = dict(zip(("d_query", "d_key", "d_value", "d_bias"), gradients, strict=True))
    if rest := [name.removeprefix("d_") for name in wanted if found.get(name) is None]:
        found |= {
            f"d_{name}": x
            for name, x in portable.gradients(saved, *cotangents, rest, options=options).items()
        }
    return found
