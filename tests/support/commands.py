"""Checks a documented shell command without its downloads, its GPU or its minutes of work."""

import argparse
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from unittest import mock

import pytest

from tests.support.paths import ROOT

# .ci/run runs these, through `make lint docs`.
_TOOLS = "ruff", "clang-format", "mypy", "mkdocs"


class _Parsed(BaseException):
    """Not an Exception, which a program might catch."""


def _main_file(module):
    """`runpy.run_module` would warn of a module that another test has imported."""
    path = ROOT / module.replace(".", "/")
    return str(path / "__main__.py" if path.is_dir() else path.with_suffix(".py"))


def _check_module(module, arguments):
    """Runs the real program until its parser has taken the arguments."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*args, **kwargs):
        parse(*args, **kwargs)
        raise _Parsed

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.object(sys, "argv", [module, *arguments]),
        mock.patch.dict(os.environ),
        pytest.raises(_Parsed),
    ):
        runpy.run_path(_main_file(module), run_name="__main__")


def _check_make(arguments):
    installs = ".venv/installed", "jax_fmha/_extension.pyi", ".venv/xla-gpu", ".venv-fusion/installed"
    command = ["make", "--dry-run", *(f"--assume-old={x}" for x in installs), *arguments]
    # No MAKEFLAGS or ARGS from a `make` that runs these tests.
    lines = subprocess.check_output(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True)
    for line in lines.splitlines():
        check_command(line)


def _check_extras(requirement):
    known = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert (found := re.fullmatch(r"\.(?:\[(.*)\])?", requirement)), (
        "test_install.py installs only the checkout"
    )
    assert set(found[1].split(",") if found[1] else ()) <= set(known)


def _check_variable(name):
    sources = [path for folder in ("jax_fmha", "tests") for path in (ROOT / folder).rglob("*.py")]
    assert not name.startswith("JAX_FMHA") or any(f'"{name}"' in path.read_text() for path in sources)


def check_command(line):
    words = shlex.split(line, comments=True)
    while words and re.fullmatch(r"export|[A-Z_]+=.*", words[0]):
        _check_variable(words.pop(0).partition("=")[0])
    if not words:
        return
    match [re.sub(r"^\.venv[\w-]*/bin/", "", words[0]), *words[1:]]:
        case ["make", *arguments]:
            _check_make(arguments)
        case ["pip", "install", requirement]:
            _check_extras(requirement)
        case ["pytest", *arguments] | ["python", "-m", "pytest", *arguments]:
            assert all((ROOT / x.partition("::")[0]).exists() for x in arguments if x.startswith("tests"))
        case ["python", "-m", module, *arguments]:
            _check_module(module, arguments)
        case [program, *_]:
            assert program in _TOOLS, f"nothing checks the command {line!r}"
