"""A weight's size beside the file's, and the memory that loading it takes."""

import os
import tracemalloc

import numpy as np
import pytest

import jax_fmha
from tests.quantized.checkpoints import writers
from tests.quantized.checkpoints.test_methods import BNB, INT4, NVFP4
from tests.quantized.checkpoints.writers import AWQ, FP8, GPTQ, compressed, named, write_folder

SHAPE = 2056, 2048
LAYERS = {
    "gptq": (GPTQ | {"desc_act": True}, lambda: writers.gptq(*SHAPE[::-1], desc_act=True)),
    "awq": (AWQ, lambda: writers.awq(*SHAPE[::-1])),
    "ct_int4": (compressed(INT4 | {"symmetric": False}), lambda: writers.integers(SHAPE, symmetric=False)),
    "nvfp4": (compressed(NVFP4), lambda: writers.fp4(SHAPE)),
    "fp8": (FP8 | {"weight_block_size": [128, 128]}, lambda: writers.fp8(SHAPE, (128, 128))),
    "bitsandbytes": (BNB, lambda: writers.nf4(*SHAPE)),
}


def traced(function):
    """The result, and the most that Python and NumPy held. XLA's own buffers are not counted."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [*LAYERS, "Q4_0", "Q4_1", "Q4_K", "Q8_0", "IQ4_NL", "MXFP4"])
@pytest.mark.slow_except("gptq", "Q4_K")
def test_size_and_memory(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    if kind in LAYERS:
        settings, write = LAYERS[kind]
        path = write_folder(tmp_path, settings, named("layer", write()[0])) / "model.safetensors"
    else:
        path = writers.write_gguf(
            tmp_path / "a.gguf", {"layer.weight": (kind, writers.gguf_blocks(kind, SHAPE))}
        )
    size = path.stat().st_size
    jax_fmha.load_checkpoint(path)["layer.weight"]  # Imports and compiles.
    checkpoint, opening = traced(lambda: jax_fmha.load_checkpoint(path))
    weight, reading = traced(lambda: checkpoint["layer.weight"])
    assert weight.nbytes <= 1.15 * size
    assert opening < size / 8
    assert reading <= weight.nbytes + size


def test_each_entry_is_read_alone_and_is_not_kept(tmp_path):
    tensors = {str(i): np.zeros(2**20, np.uint8) for i in range(8)}
    checkpoint = jax_fmha.load_checkpoint(write_folder(tmp_path, None, tensors))
    total, peak = traced(lambda: sum(checkpoint[name].nbytes for name in checkpoint))
    assert total == 8 * 2**20
    assert peak < 2.1 * 2**20
