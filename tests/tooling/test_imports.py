"""Who may import whom in jax_fmha/."""

import ast
import graphlib
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "jax_fmha").rglob("*.py"))
}
MODULES = {*FILES, "jax_fmha._extension"}


def imports_of(path):
    """Those inside functions count too. `from a import b` imports `a.b` if that is a module, and else `a`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which these tests cannot follow"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


IMPORTS = {module: set(imports_of(path)) for module, path in FILES.items()}


def is_in(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def imported_by(package):
    modules = [module for module in IMPORTS if is_in(module, package)]
    assert modules, f"{package} does not exist"
    return {(module, name) for module in modules for name in IMPORTS[module]}


@pytest.mark.parametrize("name", ["_core", "_attention", "_attention.mods", "_quantized", "_gemm"])
def test_imports_only_itself_the_core_and_the_extension(name):
    allowed = f"jax_fmha.{name}", "jax_fmha._core", "jax_fmha._extension"
    imports = imported_by(f"jax_fmha.{name}")
    assert not {(a, b) for a, b in imports if is_in(b, "jax_fmha", "flax") and not is_in(b, *allowed)}


def test_override_imports_no_framework():
    forbidden = "flax", "keras", "equinox", "jax_fmha.flax"
    assert not {(a, b) for a, b in imported_by("jax_fmha._override") if is_in(b, *forbidden)}


def test_plain_jax_attention_imports_neither_the_kernels_nor_parallelism():
    forbidden = "jax_fmha._attention.cuda", "jax_fmha._attention.parallel"
    assert not {(a, b) for a, b in imported_by("jax_fmha._attention.xla") if is_in(b, *forbidden)}


def test_package_imports_nothing_that_the_wheel_lacks():
    assert not {(a, b) for a, b in imported_by("jax_fmha") if is_in(b, "bench", "examples", "tests")}


def test_unbuilt_source_says_what_to_do(tmp_path):
    shutil.copytree(
        ROOT / "jax_fmha", tmp_path / "jax_fmha", ignore=shutil.ignore_patterns("*.so", "_kernels")
    )
    command = sys.executable, "-ES", "-c", "import jax_fmha"  # With no installed package in sight.
    error = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert f"unbuilt source in {tmp_path}" in error and "from another folder" in error


def test_no_import_cycle():
    try:
        graphlib.TopologicalSorter(IMPORTS).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))
