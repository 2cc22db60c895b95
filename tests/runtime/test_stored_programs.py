"""Programs that an earlier release exported still open, and make the calls that today's handlers expect."""

import re

import jax
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_fmha import DISABLED_EXPORT_CHECKS
from jax_fmha._cli.program_kernels import kernels_of
from tests.support import plans
from tests.support.xla.stored_programs import FOLDER, FOLDERS, FUNCTIONS, arguments, exported_today, jitted

each_file = pytest.mark.parametrize(
    "path", sorted(FOLDERS.glob("*/*.bin")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)


def stored(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def kernel_calls(exported):
    """Each call's target, attributes, operands and results. Types alone would not tell two operands of one
    shape apart, so each also has its origins: the arguments and the earlier results that it is made from."""
    with mlir.make_ir_context():
        module = ir.Module.parse(exported.mlir_module())
        (body,) = ir.SymbolTable(module.operation)["main"].regions[0].blocks
        origins, calls = {x: [f"argument {i}"] for i, x in enumerate(body.arguments)}, []
        for op in body.operations:
            attributes = {name: str(op.attributes[name]) for name in op.attributes}
            if "jax_fmha" not in attributes.get("call_target_name", ""):
                merged = list(dict.fromkeys(origin for x in op.operands for origin in origins[x]))
                origins |= dict.fromkeys(op.results, merged)
                continue
            *results, scratch = op.results
            origins |= {x: [f"result {i} of call {len(calls)}"] for i, x in enumerate(results)}
            config = ir.DictAttr(op.attributes["mhlo.backend_config"])
            calls.append(
                {x.name: str(x.attr) for x in config}
                | {name: attributes[name] for name in ("operand_layouts", "result_layouts")}
                | {
                    "target": attributes["call_target_name"].strip('"'),
                    "operands": [(str(x.type), origins[x]) for x in op.operands],
                    "results": [str(x.type) for x in results],
                    "scratch_bytes": scratch.type.shape[0],
                }
            )
        return calls


@pytest.mark.parametrize("name", FUNCTIONS)
def test_newest_stored_program_makes_the_calls_of_today(name):
    """If this fails, tests/data/README.md says what to do."""
    then, now = stored(FOLDER / f"{name}.bin"), exported_today(name)
    assert (then.platforms, then.in_tree, then.in_avals) == (("cuda",), now.in_tree, now.in_avals)
    for old, new in zip(kernel_calls(then), kernel_calls(now), strict=True):
        # Attention needs enough scratch memory. A product takes any amount.
        assert old.pop("scratch_bytes") >= new.pop("scratch_bytes") * ("attention" in name)
        assert old == new


def test_stored_programs_call_every_handler():
    called = {call["target"] for path in FOLDER.glob("*.bin") for call in kernel_calls(stored(path))}
    assert called == {check.is_custom_call() for check in DISABLED_EXPORT_CHECKS}


@each_file
def test_handlers_plan_every_stored_call(path):
    names = {kernel.name for kernel in kernels_of(stored(path).mlir_module().encode(), plans.H100)}
    for start in (
        ("attention_forward", "attention_backward") if "attention" in path.stem else ("quantized", "dense")
    ):
        assert any(name.startswith(start) for name in names), names


@each_file
def test_stored_program_names_no_source_file(path):
    assert not re.findall(rb"[\w/.-]+\.py\b", path.read_bytes())


@each_file
@pytest.mark.gpu
def test_stored_program_gives_the_values_of_the_portable_path(path):
    name = path.stem
    # On the CPU, because XLA:GPU gets this small int8 product wrong when its tuning is off, as it is here.
    with jax.default_device("cpu"):
        expected = jitted(name, "xla")(*arguments(name))
    results = stored(path).call(*arguments(name)), expected
    for got, want in zip(*map(jax.tree.leaves, results), strict=True):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        np.testing.assert_allclose(got, want, rtol=0, atol=0.01 * abs(want[np.isfinite(want)]).max())
