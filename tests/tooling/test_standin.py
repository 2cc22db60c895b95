"""The host stand-in does what the real instructions do, and notices the faults that a GPU would hide."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import plans
from tests.support.machine import driver
from tests.support.paths import CPP
from tests.support.standin import SOURCES

PROBE = (SOURCES / "probe.h").read_text()
RESULTS = re.findall(r"; +// (.*):$", PROBE, re.MULTILINE)
BLOCKS, THREADS, WORDS = 8, 64, 8
SHARED_BYTES = THREADS * WORDS * 4


def kernel_source(instruction_set, kernel="Probe"):
    return f"""#define FMHA_INSTRUCTION_SET {instruction_set}
        {PROBE.replace("#pragma once", "")}
        using namespace fmha;
        using Kernel = {kernel};
        extern "C" __global__ void probe(const Kernel::Params params) {{ Kernel::run(params); }}
    """


def probe_arrays():
    rng = np.random.default_rng(0)
    shape = (BLOCKS * THREADS, WORDS)

    def small_integers(dtype):
        values = rng.integers(-4, 5, (shape[0], WORDS * 4 // jnp.dtype(dtype).itemsize))
        return np.where(values == 0, 5, values).astype(dtype).view(np.uint32)

    special = (rng.standard_normal(shape) * 2.0 ** rng.integers(-30, 18, shape)).astype(np.float32)
    # Ties of each format, then the ends of their ranges.
    for row, dropped_bits in enumerate((13, 16)):
        special.view(np.uint32)[row::4] >>= dropped_bits - 1
        special.view(np.uint32)[row::4] <<= dropped_bits - 1
    ends = [0.0, 1e-40, 2.0**-25, 2.0**-14, 65519.0, 65520.0, 3.4e38, np.inf]
    special[2], special[3], special[6, 0], special[7, 0] = ends, np.negative(ends), np.nan, -130
    bits = rng.integers(0, 2**32, shape, np.uint32)
    inputs = [bits, *map(small_integers, (np.float16, jnp.bfloat16, np.float32)), special.view(np.uint32)]
    return [np.stack(inputs, axis=1), np.zeros((len(RESULTS), *shape), np.uint32)]


def on_standin(standin, source, arrays):
    inputs, results = arrays[0], arrays[1].copy()
    standin.call(
        "kernel",
        [inputs],
        [results],
        name="probe",
        source=source,
        blocks=BLOCKS,
        threads=THREADS,
        shared_bytes=SHARED_BYTES,
    )
    return inputs, results


def primitives(header):
    return set(re.findall(r"FMHA_DEVICE [\w*]+ (\w+)\(", header.read_text()))


@pytest.mark.parametrize("header", sorted((SOURCES / "ptx").iterdir()), ids=lambda path: path.name)
def test_every_primitive_has_a_standin_and_is_probed(header):
    # The stand-in has one address space.
    assert primitives(header) == primitives(CPP / "ptx" / header.name) - {"shared_address"}
    assert not [name for name in primitives(header) if not re.search(rf"ptx::{name}\b", PROBE)]


def test_probe_gives_each_result(standin):
    _, results = on_standin(standin, kernel_source(90), probe_arrays())
    assert all(result.any() for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize("instruction_set", [50, 90])
def test_standin_equals_the_gpu(instruction_set, standin, tmp_path):
    source, arrays = kernel_source(instruction_set), probe_arrays()
    cubin = plans.compiler(tmp_path).compile(source, "sm_90a").cubin
    _, real = driver.launch(cubin, "probe", arrays, BLOCKS, THREADS, SHARED_BYTES)
    _, imitated = on_standin(standin, source, arrays)
    for name, got, want in zip(RESULTS, imitated, real, strict=True):
        if name.startswith("approximate"):
            # The PTX manual bounds log2's absolute error, and the others' relative error.
            absolute = 2**-22 if "log2" in name else 0
            got, want = got.view(np.float32), want.view(np.float32)
            np.testing.assert_allclose(got, want, rtol=2**-21, atol=absolute, err_msg=name)
        elif name == "rough tanh":
            np.testing.assert_allclose(got.view(np.float32), want.view(np.float32), rtol=2**-11, atol=1e-37)
        else:
            dtype = np.float32 if name.startswith("float") else np.uint32  # All NaNs count as equal.
            np.testing.assert_array_equal(got.view(dtype), want.view(dtype), err_msg=name)


@pytest.mark.parametrize(
    ("body", "report"),
    [
        (f"params.results[{len(RESULTS) * BLOCKS * THREADS}].x[0] = 1;", "heap-buffer-overflow"),
        (f"ptx::dynamic_shared()[{SHARED_BYTES}] = 1;", "heap-buffer-overflow"),
        ("ptx::cp_async<16>(ptx::dynamic_shared(), params.inputs->bits.x + 1, true);", "misaligned"),
        ("ptx::cp_async<16>(ptx::dynamic_shared(), params.inputs, true);", "copy in flight"),
        ("if (ptx::lane() == 3) ptx::sync_block();", "diverged"),
        ("if (ptx::warp_index() == 1) ptx::sync_block();", "some warps exit"),
    ],
)
def test_faulty_kernel_is_stopped(body, report, standin):
    kernel = f"Faulty; struct Faulty : Probe {{ static void run(const Params& params) {{ {body} }} }}"
    with pytest.raises(AssertionError, match=report):
        on_standin(standin, kernel_source(90, f"struct {kernel}"), probe_arrays())
