"""A thread that keeps XLA recording CUDA graphs, which some calls on other threads would ruin."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha


def _layers(x):
    query = x
    for _ in range(32):
        query = jax_fmha.attention(query, x, x)
    return query


@contextlib.contextmanager
def recording_graphs():
    """On leaving, raises if a recording failed or gave a wrong result. XLA may also crash the process."""
    step, stop = jax.jit(_layers), threading.Event()
    # XLA records again for each new address, and remembers fewer than these.
    copies = [jnp.ones((1, 64, 1, 64), jnp.bfloat16) for _ in range(64)]
    step(copies[0]).block_until_ready()

    def record():
        for x in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(copies)):
            assert np.all(np.asarray(step(x)) == 1)

    with ThreadPoolExecutor(1) as pool:
        recording = pool.submit(record)
        try:
            yield
        finally:
            stop.set()
        recording.result()
