"""Which kernel the planner gives each dtype and layout, and that those compile cleanly. This needs no GPU."""

import itertools
import random
import re

import pytest

from jax_fmha._core import runtime
from tests.support import plans, ptxas
from tests.support.matrices import FLOAT8, LAYOUTS, result_dtype

E4M3, E5M2 = FLOAT8


def plan(
    a, b=None, layout=(False, True), sizes=(4096,) * 3, device="sm_90", scaled=False, highest=False, forced=""
):
    _, operands, ((shape, _),), attributes = plans.dense(a, layout, sizes, full_precision=highest)
    attributes["forced"] = forced
    operands["b"] = operands["b"][0], b or a
    if scaled:
        row, column = (1, 1, sizes[1]), (1, sizes[0], 1)
        shapes = {"row_scales": column, "column_scales": row, "beta": (1, 1, 1), "c": row}
        operands |= {name: (x, "float32") for name, x in shapes.items()}
    result = shape, "bfloat16" if scaled else result_dtype(a)
    return plans.dry_run(runtime.DENSE_GEMM, operands, [result], attributes, plans.DEVICES[device])


@pytest.mark.parametrize("dtype", ["float32", "int8", *FLOAT8])
def test_hopper_uses_wgmma_in_every_layout(dtype):
    assert {plan(dtype, layout=layout).choice.instruction for layout in LAYOUTS} == {"wgmma"}


@pytest.mark.parametrize(
    ("layout", "sizes"), [(1, (256, 256, 256)), (0, (16384, 32, 4096)), (2, (512, 512, 8192))], ids=str
)
def test_small_products_use_the_warp_kernel_unless_sm90_is_forced_or_they_are_fp8(layout, sizes):
    def family(dtype, forced=""):
        return plan(dtype, layout=LAYOUTS[layout], sizes=sizes, forced=forced).choice.family

    assert [family("float32"), family("int8"), family("int8", "sm90"), family(E4M3)] == ["warp"] * 2 + [
        "sm90"
    ] * 2


@pytest.mark.parametrize(
    ("changes", "atom", "cause"),
    [
        ({"sizes": (64, 64, 72)}, "ampere", "a multiple of 16 values"),
        ({"highest": True}, "ampere", 'only below precision="highest"'),
        ({"device": "sm_89"}, "ampere", "need compute capability 9.0"),
        ({"device": "sm_75"}, "turing", "need compute capability 9.0"),
        ({"device": "sm_70"}, "volta", "need compute capability 9.0"),
        ({"device": "sm_61"}, "fma", "need compute capability 9.0"),
    ],
    ids=str,
)
def test_the_plan_says_why_fp8_runs_in_16_bits(changes, atom, cause):
    choice = plan(E4M3, E5M2, **changes).choice
    assert choice.instruction == atom and cause in choice.reason and "widened to 16 bits" in choice.reason


def test_highest_keeps_float32_off_the_tensor_cores_but_not_int8():
    assert [plan(x, highest=True).choice.instruction for x in ("float32", "int8")] == ["fma", "wgmma"]


@pytest.mark.parametrize(("a", "b"), [(E4M3, "int8"), ("int8", E5M2), ("float16", "bfloat16")])
def test_the_handler_mixes_only_fp8_dtypes(a, b):
    with pytest.raises(ValueError, match="no such dtypes"):
        plan(a, b)


@pytest.mark.parametrize("device", plans.DEVICES)
def test_every_fp8_product_gets_a_kernel_that_fits(device):
    rng = random.Random(0)
    for layout in LAYOUTS * 10:
        sizes = [rng.choice([1, 16, 16]) * rng.randint(1, 2 ** rng.randint(0, 12)) for _ in range(3)]
        (kernel,) = plan(*rng.choices(FLOAT8, k=2), layout, sizes, device).kernels
        assert 0 < kernel.shared_bytes <= plans.DEVICES[device].shared_bytes_per_block


def kernels():
    """tests/tooling/test_kernels_compile.py has the plain ones of the other dtypes."""
    kinds = (FLOAT8, False), ((E4M3, E4M3), True), (("int8", "int8"), True)
    cases = [("sm_90", dtypes, layout, scaled) for layout in LAYOUTS for dtypes, scaled in kinds]
    others = zip(("sm_50", "sm_70", "sm_75", "sm_80", "sm_120"), itertools.cycle(LAYOUTS))
    for device, dtypes, layout, scaled in (*cases, *((x, FLOAT8, layout, False) for x, layout in others)):
        (kernel,) = plan(*dtypes, layout, device=device, scaled=scaled).kernels
        name = f"{device}-{dtypes[1]}-{layout[0]:d}{layout[1]:d}{'-scaled' * scaled}"
        yield pytest.param(kernel, id=name)


@pytest.mark.parametrize("kernel", list(kernels()))
@pytest.mark.slow_except("sm_90-float8_e5m2-10")
def test_8_bit_kernels_keep_their_tiles_in_registers(kernel, tmp_path):
    # Only CUDA 12 still has the targets before Turing.
    is_old = int(re.search(r"\d+", kernel.architecture)[0]) < 75
    log = ptxas.log(kernel, tmp_path, plans.oldest_nvrtc() if is_old else None)
    assert not re.search(r"warning(?!: Architectures prior)|Potential Performance Loss|\(C75\d\d\)", log), log
    assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= (0 if kernel.name.endswith("sm90") else 64)
