"""Runs the exhaustive host tests of cpp/core and of ranges, under the undefined-behaviour sanitizer."""

import os
import subprocess

import pytest

from tests.support.paths import CPP, ROOT


@pytest.mark.parametrize("source", sorted((ROOT / "tests/cpp").glob("*_test.cc")), ids=lambda path: path.stem)
def test_core(source, tmp_path):
    flags = [
        "-std=c++20",
        "-O1",
        "-Wall",
        "-Werror",
        "-Wno-unknown-pragmas",
        "-fsanitize=undefined",
        "-fsanitize-undefined-trap-on-error",
    ]
    subprocess.run(
        [
            os.environ.get("CXX", "c++"),
            *flags,
            f"-I{ROOT}/tests/standin",
            f"-I{CPP}",
            source,
            "-o",
            tmp_path / "test",
        ],
        check=True,
    )
    result = subprocess.run([tmp_path / "test"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 1000, "the number of checks made"
