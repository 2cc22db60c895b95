"""What gets installed fits the machine's GPUs and its Python."""

import os
import re
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.support.paths import ROOT

QUERY = "--query-gpu=driver_version,compute_cap --format=csv,noheader"


@pytest.mark.parametrize(
    ("answer", "extra"),
    [
        ("610.43.02, 9.0", "cuda13"),
        ("580.65.06, 7.5", "cuda13"),
        ("1000.10, 12.0", "cuda13"),
        ("575.57.08, 9.0", "cuda12"),
        ("580.65.06, 7.0", "cuda12"),
        ("580.65.06, 10.0\n580.65.06, 6.1\n580.65.06, 8.6", "cuda12"),
        ("515.43.04, 8.0", "compile"),
        ('Field "compute_cap" is not a valid field to query.', "compile"),
        (
            "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 580.65",
            "compile",
        ),
        ("No devices were found", "compile"),
    ],
)
def test_make_installs_the_cuda_that_every_card_can_run(answer, extra, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n[ \"$*\" = '{QUERY}' ] && echo '{answer}'\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    commands = subprocess.check_output(
        ["make", "--dry-run", "--always-make", "test"],
        cwd=ROOT,
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        text=True,
    )
    assert re.findall(r"\.\[dev,(\w+)\]", commands) == [extra]
    assert ("cuda13-local" in commands) == (extra == "compile")


@pytest.mark.parametrize(
    ("python", "oldest", "tag"),
    [("3.11", "0.10.2", "cp312"), ("3.14", "0.10.2", "cp312"), ("3.15", "0.11.1", "cp315")],
)
def test_handlers_are_built_on_the_oldest_jaxlib_that_can_run_them(python, oldest, tag):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())

    def jaxlib(lines):
        named = (x for x in map(Requirement, lines) if x.name == "jaxlib")
        return [str(x.specifier) for x in named if x.marker.evaluate({"python_version": python})]

    assert jaxlib(settings["build-system"]["requires"]) == [f"=={oldest}"]
    assert jaxlib(settings["project"]["dependencies"]) == [f">={oldest}"]
    build = settings["tool"]["scikit-build"]
    overrides = [x for x in build["overrides"] if python in SpecifierSet(x["if"]["python-version"])]
    assert [build, *overrides][-1]["wheel"]["py-api"] == tag
