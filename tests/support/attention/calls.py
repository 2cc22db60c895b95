"""The ways to make one call: in either layout, on a fused QKV, and with a traced window."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha


def as_called(case, attention=jax_fmha.attention):
    """A function with the arguments and results of the plain call, which makes it as the case says. It must
    run under `jit`."""

    def swapped(x):
        return x.swapaxes(-3, -2) if case.layout == "BNTH" else x

    def call(query, key, value, **options):
        if case.traced_window:
            sides = zip("lr", np.broadcast_to(options["local_window_size"], 2).tolist(), strict=True)
            options["local_window_size"] = tuple(
                jax.lax.optimization_barrier(np.int32(min(size, 2**31 - 1)))
                if side in case.traced_window
                else size
                for side, size in sides
            )
        if case.layout != "BTNH":
            options["layout"] = case.layout
        if case.qkv:
            qkv = swapped(jnp.concatenate([query, key, value], -2))
            found = jax_fmha.qkv_attention(qkv, key_heads=key.shape[-2], **options)
        else:
            found = attention(query=swapped(query), key=swapped(key), value=swapped(value), **options)
        if not options.get("return_residual"):
            return swapped(found)
        return swapped(found[0]), swapped(found[1][..., None])[..., 0], *found[2:]

    return call
