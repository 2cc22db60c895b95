"""Runs the exhaustive unit tests in tests/cpp, under the undefined-behaviour sanitizer."""

import subprocess

import pytest

from tests.support import caches
from tests.support.paths import CPP, ROOT

FLAGS = ["-std=c++20", "-O1", "-Wall", "-Werror", "-Wno-unknown-pragmas"]
FLAGS += ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]


@pytest.mark.parametrize("source", sorted((ROOT / "tests/cpp").glob("*_test.cc")), ids=lambda path: path.stem)
def test_core(source):
    command = [caches.CXX, *FLAGS, "-Istandin", "-Icpp", f"tests/{source.name}", "-otest"]

    def build(folder):
        subprocess.run(command, cwd=folder, check=True)

    sources = {"cpp": CPP, "standin": ROOT / "tests/standin", "tests": source.parent}
    program = caches.folder("cpp-tests", build, command, caches.host_compiler(), **sources) / "test"
    result = subprocess.run([program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 1000, "the number of checks made"
