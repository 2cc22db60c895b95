"""Two processes, joined by `jax.distributed` on loopback, give the results of one device."""

import functools
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.paths import ROOT
from tests.support.xla import programs


def training_step(attend, weights, x):
    def loss(weights):
        query, key, value = (jnp.einsum("btd,dnh->btnh", x, weight) for weight in weights)
        return jnp.square(attend(query, key, value, is_causal=True)).mean()

    value, gradients = jax.value_and_grad(loss)(weights)
    return value, [weight - 10 * gradient for weight, gradient in zip(weights, gradients, strict=True)]


def in_a_ring(mesh, *operands, **options):
    local = functools.partial(jax_fmha.ring_attention, axis_name="sequence", **options)
    return jax.shard_map(
        local, mesh=mesh, in_specs=jax.P(None, "sequence"), out_specs=jax.P(None, "sequence")
    )(*operands)


def work(address, process):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal((8, heads, 4), np.float32) for heads in (4, 2, 2)]
    x = rng.standard_normal((2, 32, 8), np.float32)
    want = jax.jit(functools.partial(training_step, jax.nn.dot_product_attention))(weights, x)

    grid, line = (
        programs.mesh_of(jax.devices(), "auto", **sizes)
        for sizes in ({"data": 2, "model": 2}, {"sequence": 4})
    )
    for mesh, attend, weight_spec, x_spec in (
        (grid, jax_fmha.attention, jax.P(None, "model"), jax.P("data")),
        (line, functools.partial(in_a_ring, line), jax.P(), jax.P(None, "sequence")),
    ):
        step = jax.jit(
            functools.partial(training_step, attend), out_shardings=jax.NamedSharding(mesh, jax.P())
        )
        got = step(
            jax.device_put(weights, jax.NamedSharding(mesh, weight_spec)),
            jax.device_put(x, jax.NamedSharding(mesh, x_spec)),
        )
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), got, want)
        print("same")


@pytest.mark.slow
def test_sharded_step_and_ring():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # gRPC would send even loopback traffic through a proxy.
    environment = {name: x for name, x in os.environ.items() if "proxy" not in name.lower()} | {
        "JAX_PLATFORMS": "cpu"
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, address, str(i)],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for i in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [output.splitlines().count("same") for output in outputs] == [2, 2]


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]))
