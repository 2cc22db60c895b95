"""`python -m jax_fmha doctor` passes on a sound machine, and says what to fix on another."""

import os
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from jax_fmha import _extension
from jax_fmha.__main__ import main
from jax_fmha._cli import doctor, self_check
from jax_fmha._core import runtime
from tests.support.machine import fake_driver
from tests.support.paths import ROOT

CHECK_OPERATIONS = doctor._check_operations


def passes(cache, environment):
    """What it printed."""
    run = subprocess.run(
        [sys.executable, "-m", "jax_fmha", "doctor"],
        cwd=ROOT,
        env=environment | {"JAX_FMHA_CACHE_DIR": str(cache)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0 and "agree with the plain formulas" in run.stdout, run.stdout + run.stderr
    assert not list(cache.iterdir())
    return run.stdout


def test_sound_machine(tmp_path):
    printed = passes(tmp_path / "cache", fake_driver.environment(fake_driver.build(tmp_path), 99010))
    assert (
        "Fake 0 (--gpu sm_90 --multiprocessors 114 --largest-cluster 4)" in printed and "CUDA 99.1" in printed
    )


@pytest.mark.gpu
def test_real_gpu(tmp_path):
    printed = passes(tmp_path, os.environ)
    assert "--gpu sm_90" in printed and "--largest-cluster 8" in printed and "runs on NVIDIA" in printed


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A sound one, for a test to break."""
    monkeypatch.setenv("JAX_FMHA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(_extension, "driver_version", lambda: 99000)
    monkeypatch.setattr(_extension, "device_names", lambda: ["H100"])
    monkeypatch.setattr(_extension, "describe_device", lambda _: _extension.Device(90, 1, 1, 1))
    monkeypatch.setattr(_extension, "largest_cluster", lambda _: 8)
    monkeypatch.setattr(doctor, "_check_operations", lambda _: None)  # It would replace this process's cache.
    return monkeypatch


def faults(capsys):
    status, lines = main(["doctor"]), re.findall("^FAULT +(.*)", capsys.readouterr().out, re.M)
    assert status == bool(lines)
    return "\n".join(lines)


def test_no_driver_is_a_fault_unless_jax_is_to_use_the_cpu(machine, capsys):
    machine.setattr(_extension, "driver_version", mock.Mock(side_effect=RuntimeError("cannot load libcuda")))
    assert not faults(capsys)
    machine.delenv("JAX_PLATFORMS")
    assert "cannot load libcuda; install NVIDIA's driver" in faults(capsys)


@pytest.mark.parametrize(
    ("module", "name", "value", "message"),
    [
        (runtime, "nvrtc_library", "", "install jax_fmha with its cuda13 or cuda12 extra"),
        (_extension, "driver_version", 11080, "too new for the driver"),
        (_extension, "describe_device", _extension.Device(990, 1, 1, 1), "install a newer NVRTC"),
    ],
    ids=["absent", "too-new", "too-old"],
)
def test_unfit_nvrtc(module, name, value, message, machine, capsys):
    machine.setattr(module, name, lambda *_: value)
    assert message in faults(capsys)


@pytest.mark.parametrize("version", ["11.8", "12.6"])
def test_nvrtc_that_is_too_old_for_the_kernels(version, machine, capsys, tmp_path):
    library = fake_driver.build_nvrtc(tmp_path, version)
    machine.setattr(runtime, "nvrtc_library", lambda: str(library))
    assert f"NVRTC {version} at {library} is too old: the kernels need 12.8 or later" in faults(capsys)


def test_jax_without_its_cuda_plugin(machine, capsys):
    cpus = doctor.jax.devices("cpu")
    machine.setattr(doctor.jax, "local_devices", lambda: cpus)
    machine.delenv("JAX_PLATFORMS")
    assert "runs on cpu; install jax_fmha with the extra" in faults(capsys)


def test_jax_with_no_platform_left(machine, capsys):
    machine.setattr(doctor.jax, "local_devices", mock.Mock(side_effect=AssertionError))
    assert "finds no device for JAX_PLATFORMS" in faults(capsys)


def test_no_temporary_folder_is_a_finding(machine, capsys, tmp_path):
    machine.setattr(doctor, "_check_operations", CHECK_OPERATIONS)
    machine.setattr(doctor.tempfile, "tempdir", str(tmp_path / "absent"))
    assert "No such file or directory" in faults(capsys)


def test_unfit_cache(machine, capsys, tmp_path):
    (entry := tmp_path / f"{'0' * 32}.kernel").touch()
    entry.chmod(0o666)
    assert "1 more are ignored, as links or files that another user owns or can write" in faults(capsys)
    machine.setenv("JAX_FMHA_CACHE_DIR", str(entry))
    assert f"{entry} is not a folder" in faults(capsys)
    machine.setenv("JAX_FMHA_CACHE_DIR", str(entry / "cache"))
    assert "Not a directory, so each process compiles again" in faults(capsys)
    machine.setenv("JAX_FMHA_REQUIRE_CACHED", "1")
    assert re.search("with 0 kernels in .*; run precompile", faults(capsys))


@pytest.mark.parametrize("wrong", [1.05, np.nan])
def test_wrong_number_fails_the_check(wrong, monkeypatch):
    monkeypatch.setattr(self_check, "_results", lambda _: {"gemm": (np.full(4, wrong), np.ones(4))})
    with pytest.raises(RuntimeError, match="gemm is off by"):
        self_check.self_check()
