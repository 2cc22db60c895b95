"""What each primitive computes on one device, with the kernels or in plain JAX."""

from collections.abc import Callable

import jax.numpy as jnp

from jax_fmha._attention.autodiff import row_terms
from jax_fmha._attention.autodiff.saved import extras_of, saved_of
from jax_fmha._attention.cuda import calls
from jax_fmha._attention.operands import Names, primal, result_types, unshared
from jax_fmha._attention.options import Options
from jax_fmha._attention.xla import pages, portable
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Named

# Its first argument is whether to use the kernels. It may give more than is wanted, and in more bits.
Pass = Callable[[bool, Named, Names, Options], Named]


def is_empty(arrays: Named) -> bool:
    return any(0 in x.shape for x in arrays.values())


def zeros(arrays: Named, wanted: Names, options: Options) -> Named:
    return {name: jnp.zeros(x.shape, x.dtype) for name, x in result_types(arrays, wanted, options).items()}


def forward(uses_kernels: bool, arrays: Named, wanted: Names, options: Options) -> Named:
    if uses_kernels and not is_empty(arrays):
        return calls.forward(arrays, wanted, options)
    if options.page_size:
        arrays, options = pages.gathered(arrays, options)
    arrays = unshared(arrays)
    query, key, value, extras = arrays["query"], arrays["key"], arrays["value"], extras_of(arrays)
    if is_empty(arrays):
        return zeros(arrays, wanted, options) | {
            "residual": row_terms.logits(query.shape[:-1], sum_dtype(query.dtype), extras)
        }
    return portable.forward(query, key, value, extras, options=options)


def tangent(uses_kernels: bool, arrays: Named, wanted: Names, options: Options) -> Named:
    """It has no kernel."""
    arrays = unshared(arrays)
    tangents = {primal(name): x for name, x in arrays.items() if name != primal(name)}
    d_output, d_residual = portable.tangent(saved_of(arrays), tangents, options=options)
    return {"d_output": d_output, "d_residual": d_residual}


def kernel_gradients(options: Options) -> Names:
    """Kernels add to the gradients of the bias and the tables in no fixed order."""
    summed = () if options.reproducible else ("bias", *options.mods.tables_for_kernels())
    return tuple(f"d_{name}" for name in ("query", "key", "value", "scale", *summed))


def backward(uses_kernels: bool, arrays: Named, wanted: Names, options: Options) -> Named:
    """The kernels give either the shift pass's sums, or some of `kernel_gradients`."""
    if uses_kernels:
        return (calls.shift_pass if "d_shift" in wanted else calls.backward)(arrays, wanted, options)
    types, arrays = result_types(arrays, wanted, options), unshared(arrays)
    return portable.gradients(
        saved_of(arrays), arrays["d_output"], arrays.get("d_residual"), types, options=options
    )
