"""Who may include whom in cpp/."""

import re

import pytest

from tests.support.paths import CPP

MAY_INCLUDE = {
    "core": set(),
    "ptx": {"core"},
    "tile": {"ptx", "core"},
    "attention": {"tile", "core"},
    "gemm": {"tile", "core"},
    "plan": {"core"},
    "runtime": {"core"},
    "ffi": {"plan", "runtime", "core", "xla"},
}
COMPILED_BY_NVRTC = {"core", "ptx", "tile", "attention", "gemm"}
FILES = sorted(str(path.relative_to(CPP)) for path in CPP.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", FILES)
def test_layer_rules(name):
    layer, text = name.split("/")[0], (CPP / name).read_text()
    assert set(re.findall(r'#include "(.*?)[/"]', text)) <= MAY_INCLUDE[layer] | {layer}
    assert layer not in COMPILED_BY_NVRTC or "#include <" not in text, "NVRTC has no standard headers"
    assert layer == "ptx" or not re.search(r"\basm\b", text)
    assert name == "host/module.cc" or "nanobind" not in text
    assert layer != "runtime" or "attention" not in text.lower(), "the runtime knows no operation"
