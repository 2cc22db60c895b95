"""What each primitive computes on one device, with the kernels or in plain JAX."""

from collections.abc import Callable

import jax.numpy as jnp

from jax_fmha._attention import flat
from jax_fmha._attention.cuda import calls
from jax_fmha._attention.layout import QKV, in_parts, with_parts_joined
from jax_fmha._attention.lse import initial_lse
from jax_fmha._attention.operands import BIASES, Names, batch_of, primal, result_types, unshared
from jax_fmha._attention.options import Options
from jax_fmha._attention.xla import portable, tiles
from jax_fmha._core.sharding import Named

# Its first argument is whether to use the kernels. It may give more than is wanted, and in more bits.
Pass = Callable[[bool, Named, Names, Options], Named]


def is_empty(arrays: Named) -> bool:
    return any(0 in x.shape for x in arrays.values())


def zeros(arrays: Named, wanted: Names, options: Options) -> Named:
    return {name: jnp.zeros(x.shape, x.dtype) for name, x in result_types(arrays, wanted, options).items()}


def _takes_tiles(wanted: Names, options: Options) -> bool:
    """Tiles would gather a batch that Auto axes shard. The derivatives, which ask for `lse_lo`, need scores
    that are rounded as theirs are."""
    may_take = options.auto_axes.devices == 1 and "lse_lo" not in wanted
    return bool(options.page_size) or (options.reproducible and may_take)


def forward(uses_kernels: bool, arrays: Named, wanted: Names, options: Options) -> Named:
    if is_empty(arrays):
        lse = initial_lse((*batch_of(arrays), *arrays["query"].shape[-3:-1]), arrays)
        if "query_starts" in arrays:
            lse = flat.merged(lse, flat.owned_rows(arrays), -jnp.inf)
        return zeros(arrays, wanted, options) | {"lse": lse, "max_score": jnp.full_like(lse, -jnp.inf)}
    if uses_kernels:
        return calls.forward(arrays, wanted, options)
    if _takes_tiles(wanted, options):
        return tiles.forward(arrays, wanted, options)
    return portable.forward(unshared(arrays), options)


def tangent(uses_kernels: bool, arrays: Named, wanted: Names, options: Options) -> Named:
    """The kernels take only `KERNEL_TANGENTS`, and need no `d_shift`."""
    if not uses_kernels:
        return portable.tangent(unshared(arrays), options)
    primals = {name: x for name, x in arrays.items() if name == primal(name)}
    if arrays.keys() - primals.keys() != {"d_value"}:
        return calls.tangent(arrays, options)
    # The output is linear in the values.
    found = calls.forward(primals | {"value": arrays["d_value"]}, ("output", "lse", "lse_lo"), options)
    return {"d_output": found["output"], "d_lse": jnp.zeros_like(found["lse"])}


def kernel_gradients(options: Options) -> Names:
    """Those that the kernels give. They add to a bias's and a table's atomically, in no fixed order."""
    summed = () if options.reproducible else (*BIASES, *options.mods.tables_for_kernels())
    main = ("qkv",) if options.layout.qkv_key_heads else QKV
    return tuple(f"d_{name}" for name in (*main, "scale", *summed))


def backward(uses_kernels: bool, arrays: Named, wanted: Names, options: Options) -> Named:
    """The kernels give either the shift pass's sums, or some of `kernel_gradients`."""
    if uses_kernels:
        return (calls.shift_pass if "d_shift" in wanted else calls.backward)(arrays, wanted, options)
    found = portable.gradients(unshared(arrays), result_types(arrays, in_parts(wanted), options), options)
    return with_parts_joined(found, wanted)
