"""`ring_attention` over four CPU devices, called like `attention`."""

import jax

import jax_fmha
from tests.support.xla import programs

ROWS = jax.P(None, "sequence")


def in_a_ring(query, key, value, *, mode="manual", **options):
    mesh = programs.mesh_of(jax.devices("cpu"), mode, sequence=4)
    arrays = {name: x for name, x in options.items() if isinstance(x, jax.Array)}
    rows = jax.P(None, None, "sequence") if options.get("layout") == "BNTH" else ROWS
    specs = {name: ROWS if name == "segment_ids" else jax.P() for name in arrays}

    def local(query, key, value, own):
        return jax_fmha.ring_attention(query, key, value, axis_name="sequence", **options | own)

    results = rows
    if options.get("return_max_score"):
        results = *[rows] * (1 + options.get("return_residual", False)), jax.P()
    return jax.shard_map(local, mesh=mesh, in_specs=(rows, rows, rows, specs), out_specs=results)(
        query, key, value, arrays
    )
