"""Who may include whom in cpp/, and how large a folder may grow."""

import re
from collections import Counter
from pathlib import PurePath

import pytest

from tests.support.paths import CPP, ROOT

FILES = sorted(PurePath(path.relative_to(CPP)) for path in CPP.rglob("*") if path.is_file())
TILE = {"base", "tile", "tile/atoms"}
# For device code, besides its own folder.
MAY_INCLUDE = {
    "base": set(),
    "ptx": {"base"},
    **dict.fromkeys(("tile", "tile/atoms"), frozenset({*TILE, "ptx"})),
    "attention/params": {"base"},
    "attention/mods": TILE,
    "attention/softmax": {*TILE, "attention/params", "attention/mods"},
    **dict.fromkeys(
        ("attention/forward", "attention/tangent"),
        frozenset({*TILE, "attention/params", "attention/softmax"}),
    ),
    **dict.fromkeys(
        ("attention/sm90", "attention/warp", "attention/auxiliary"),
        frozenset({*TILE, "attention/params", "attention/softmax", "attention/forward", "attention/tangent"}),
    ),
    **dict.fromkeys(
        ("attention/sm90/backward", "attention/sm90/wide"),
        frozenset({*TILE, "attention/params", "attention/softmax", "attention/sm90"}),
    ),
    "gemm/params": {"base"},
    **dict.fromkeys(("gemm/auxiliary", "gemm/codecs", "gemm/scheduler"), frozenset({*TILE, "gemm/params"})),
    "gemm/epilogue": {*TILE, "gemm/params", "gemm/codecs"},
    **dict.fromkeys(
        ("gemm/sm90", "gemm/warp"),
        frozenset({*TILE, "gemm/params", "gemm/codecs", "gemm/epilogue", "gemm/scheduler"}),
    ),
}
# What launches kernels, which a planner does not.
IMPURE = "runtime/", "host/launch.h", "host/call.h"

each_file = pytest.mark.parametrize("path", FILES, ids=str)


def includes(path):
    return [PurePath(name) for name in re.findall(r'#include "(.*?)"', (CPP / path).read_text())]


def is_device_code(path):
    return path.suffix == ".h" and not {"host", "runtime"} & set(path.parts)


def may_include(path, other):
    top, folder, other_folder = path.parts[0], str(path.parent), str(other.parent)
    if other_folder in (folder, "base"):
        return is_device_code(other) or not is_device_code(path)
    if is_device_code(path):
        return other_folder in MAY_INCLUDE[folder]
    if top == "runtime":
        return False
    if path.parent == other.parent / "host" and other.name.endswith("config.h"):  # A family's own.
        return True
    if top == "host":  # The Python module exports some of the operations' limits.
        return other.parts[0] in ("runtime", "xla") or (
            path.name == "module.cc" and other.parent.name == "params"
        )
    if "plan" in path.parts and (str(other).startswith(IMPURE) or other_folder == f"{top}/host"):
        return False
    return other_folder in ("host", "runtime", f"{top}/params") or other_folder.startswith(f"{top}/host")


@each_file
def test_include_rules(path):
    assert [other for other in includes(path) if not may_include(path, other)] == []


@each_file
def test_each_dependency_stays_in_its_place(path):
    text = (CPP / path).read_text()
    if is_device_code(path) and path.name != "fields.h":  # That one has a part for the host alone.
        assert "#include <" not in text, "NVRTC has no standard headers"
    assert path.parts[0] == "ptx" or not re.search(r"\basm\b", text)
    assert str(path) == "host/module.cc" or "nanobind" not in text
    assert path.parts[0] != "runtime" or "attention" not in text.lower(), "the runtime knows no operation"


def test_no_folder_of_source_is_crowded():
    patterns = "cpp/**/*.h", "cpp/**/*.cc", "tests/**/*.cc", "tests/**/*.h"
    patterns += tuple(f"{top}/**/*.py" for top in ("jax_fmha", "bench", "examples", "tests"))
    counts = Counter(
        path.parent
        for pattern in patterns
        for path in ROOT.glob(pattern)
        if "_kernels" not in path.parts and path.name != "__init__.py"
    )
    assert {folder: count for folder, count in counts.items() if count > 15} == {}
